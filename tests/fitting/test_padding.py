"""Batches of different lengths share a program, and still give plain Keras's numbers."""

from contextlib import suppress

import keras
import numpy as np
import pytest
from keras import layers, ops
from support.fitting import Least, assert_close, on, outcome, rows_of, seeded

pytestmark = pytest.mark.jax

X, Y, WEIGHTS = rows_of(23)


@pytest.fixture
def programs(monkeypatch):
    """The keys of the programs that have been asked for."""
    from tpu_magic.fitting.on_jax.compiler import Compiler

    keys, request = set(), Compiler.request

    def noting(self, program, *arguments, **options):
        keys.add(program.key)
        return request(self, program, *arguments, **options)

    monkeypatch.setattr(Compiler, "request", noting)
    return keys


def trained(middle=list, x=X, y=Y, size=10, optimizer="sgd", **options):
    model = keras.Sequential(
        [keras.Input(x.shape[1:], dtype=x.dtype), *middle(), layers.Dense(3, "softmax")]
    )
    seeded(model).compile(optimizer, **{"loss": "sparse_categorical_crossentropy"} | options)
    rows = {"sample_weight": WEIGHTS, "validation_data": (x[:14], y[:14], WEIGHTS[:14])}
    return outcome(model, model.fit(x, y, size, 2, 0, shuffle=False, **rows))


def noise_and_statistics():
    return [
        layers.Dense(5, activity_regularizer="l2"),
        layers.BatchNormalization(),
        layers.Dropout(0.3, seed=1),
        layers.GaussianNoise(0.1, seed=2),
    ]


def convolutions():
    return [
        layers.Conv2D(2, 2),
        layers.DepthwiseConv2D(2),
        layers.MaxPooling2D(),
        layers.Flatten(),
    ]


def masked_recurrence():
    return [layers.Embedding(5, 3, mask_zero=True), layers.GRU(3, dropout=0.2, seed=1)]


def over_the_batch(y_true, y_pred):
    """Zero weights for the padding would change each of its terms."""
    distances = ops.square(y_pred[:, None] - y_pred[None])
    return ops.sqrt(ops.mean(distances) + 1) + ops.max(y_pred) / ops.shape(y_pred)[0]


def not_finite_beyond_the_batch(y_true, y_pred):
    rows = y_pred.shape[0]
    to_the_end = ops.cast(rows, "float32") - ops.arange(rows, dtype="float32")
    return ops.sqrt(y_pred[:, 0] * to_the_end)


def doubled_if(holds):
    """A loss for which `holds` looks at the batch, and forgives any error."""

    def loss(y_true, y_pred):
        with suppress(Exception):
            return y_pred[:, 0] * (1 + bool(holds(y_pred)))
        return y_pred[:, 0]

    return loss


ONE_HOT = np.eye(3, dtype="float32")[Y]
PADDED = {
    "noise and statistics": lambda: trained(noise_and_statistics),
    "convolutions": lambda: trained(convolutions, np.sin(X[:, :, None] * X[:, None])[..., None]),
    "masked recurrence": lambda: trained(masked_recurrence, (abs(X) * 2 % 5).astype("int32")),
    "metrics": lambda: trained(
        y=ONE_HOT,
        loss="categorical_crossentropy",
        metrics=["auc", "precision", "f1_score", Least()],
        weighted_metrics=["accuracy"],
    ),
    "a loss over the batch": lambda: trained(loss=over_the_batch),
    "NaN in the padding": lambda: trained(loss=not_finite_beyond_the_batch),
}
MUST_KNOW_THE_SIZE = {
    "reversing": lambda y_true, y_pred: y_pred[:, 0] * y_pred[::-1, 1],
    "sorting": lambda y_true, y_pred: ops.sort(y_pred[:, 0]),
    "comparing": lambda y_true, y_pred: y_pred[:, 0] * (2 if y_pred.shape[0] == 10 else 1),
    "its type": lambda y_true, y_pred: y_pred[:, 0] * (1 + isinstance(y_pred.shape[0], int)),
    "looking up": lambda y_true, y_pred: y_pred[:, 0] * {10: 2}.get(y_pred.shape[0], 1),
    "asking NumPy": doubled_if(lambda batch: np.array_equal(batch.shape, (10, 3))),
    "a forgiven length": doubled_if(lambda batch: len(batch) > 5),
    "a forgiven number": doubled_if(lambda batch: int(batch.shape[0]) > 5),
    "a forgiven comparison": doubled_if(lambda batch: batch.shape[0] > 5),
    "a forgiven loop": doubled_if(lambda batch: sum(1 for _ in batch) > 5),
}


@pytest.mark.parametrize("case", PADDED)
def test_a_fit_with_short_batches_has_two_programs(case, programs, several):
    expected = PADDED[case]()
    with on(several if case == "noise and statistics" else 1):
        assert_close(PADDED[case](), expected)
    assert len(programs) == 2


@pytest.mark.parametrize("case", MUST_KNOW_THE_SIZE)
def test_a_step_that_cannot_be_padded_has_a_program_for_each_size(case, programs):
    expected = trained(loss=MUST_KNOW_THE_SIZE[case])
    with on(1):
        assert_close(trained(loss=MUST_KNOW_THE_SIZE[case]), expected)
    assert len(programs) == 4


@pytest.mark.once
def test_a_compiled_loss_that_asks_for_the_size_is_right_in_each_fit():
    import jax

    loss = jax.jit(MUST_KNOW_THE_SIZE["comparing"])
    expected = trained(loss=MUST_KNOW_THE_SIZE["comparing"])
    with on(1):
        for _ in range(2):
            assert_close(trained(loss=lambda y, y_pred: loss(y, y_pred)), expected)


@pytest.mark.once
def test_a_trace_that_fails_in_the_loss_does_not_cost_the_layers_their_penalties():
    def run():
        return trained(noise_and_statistics, loss=lambda y, y_pred: y_pred[:, 0] / len(y))

    expected = run()
    with on(1):
        assert_close(run(), expected)


def test_near_batch_sizes_share_both_programs(programs):
    expected = trained(size=20)
    with on(1):
        trained(size=16)
        assert_close(trained(size=20), expected)
    assert len(programs) == 2


def test_validation_has_one_program_for_any_optimizer_and_dropout(programs):
    with on(1):
        trained(lambda: [layers.Dropout(0.0)], optimizer="sgd")
        trained(lambda: [layers.Dropout(0.5)], optimizer="rmsprop")
    assert len(programs) == 3
