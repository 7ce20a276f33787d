"""A frozen front runs once a row, and never changes a number. Plain Keras is the reference."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops
from support.fitting import assert_close, on, outcome, seeded
from support.frozen import X, Y, base_of, head_on, rows_through_fronts

from tpu_magic.data.subsets import take_rows
from tpu_magic.fitting import device_memory

pytestmark = pytest.mark.jax


@pytest.fixture
def rows(monkeypatch):
    with rows_through_fronts() as counts:
        yield counts
        monkeypatch.undo()  # Later, it would put this block's patches back for good.


def train(model, x=X[:20], y=Y[:20], epochs=2, batch_size=8, **options):
    options.setdefault("validation_data", (X[20:], Y[20:]))
    history = model.fit(x, y, batch_size, epochs, 0, shuffle=False, **options)
    return outcome(model, history)


@functools.cache
def in_keras(run):
    return run()


def on_16_rows():
    return train(head_on(base_of()), X[:16], Y[:16], validation_data=None)


def as_in_keras(run, replicas=1):
    expected = in_keras(run)
    with on(replicas) as context:
        assert_close(run(), expected)
    assert context.ordinary_reason is None


def test_each_row_passes_the_front_once_for_all_heads_and_batch_sizes(several, rows):
    def run():
        model = head_on(base_of(), layers.BatchNormalization())
        return train(model), model.evaluate(X[20:], Y[20:], 8, verbose=0)

    as_in_keras(run, several)
    with on(several):
        train(head_on(base_of(), layers.Dropout(0.5, seed=1), layers.Dense(4)), batch_size=20)
    assert rows == [(20, [(16,)]), (8, [(16,)])]


@pytest.mark.once
def test_all_folds_share_the_features_of_their_source(rows):
    def run(fold):
        inside, outside = (np.flatnonzero((np.arange(28) % 2 == fold) == v) for v in (0, 1))
        validation = take_rows(X, outside), take_rows(Y, outside)
        fold = take_rows(X, inside), take_rows(Y, inside)
        return train(head_on(base_of()), *fold, batch_size=7, validation_data=validation)

    as_in_keras(lambda: [run(0), run(1)])
    assert rows == [(28, [(16,)])]


@pytest.mark.once
def test_the_cut_follows_the_layers_that_are_unfrozen(rows):
    def run():
        base = base_of()
        model = head_on(base)
        train(model, X[:16], Y[:16], validation_data=None)
        base.trainable = True
        for layer in base.layers[:-2]:
            layer.trainable = False
        model.compile("sgd", model.loss)
        return train(model, X[:16], Y[:16], validation_data=None)

    as_in_keras(run)
    assert rows == [(16, [(16,)]), (16, [(6, 6, 16)])]


def to_the_first_row(h):
    from jax import lax

    numbers = lax.ScatterDimensionNumbers((0, 1, 2), (1,), (1,))
    return lax.scatter_add(h, np.zeros(1, "int32"), ops.ones((1, 6, 16)), numbers)


MIXING = {
    "by the largest value": lambda h: h / ops.max(h),
    "with the rows before": lambda h: ops.cumsum(h, axis=0) / 8,
    "in another order": lambda h: h + ops.flip(h, axis=0),
    "by the batch size": lambda h: h * (3 / h.shape[0]),
    "by their places": lambda h: (
        h * ops.arange(ops.shape(h)[0], dtype="float32")[:, None, None, None] / 8
    ),
    "by a change to the first": to_the_first_row,
    "in pairs": lambda h: ops.mean(h[:, None] * h[None], axis=1),
}


@pytest.mark.parametrize("mixing", MIXING)
def test_what_mixes_rows_ends_the_front(mixing, rows):
    def run():
        mixer = layers.Lambda(MIXING[mixing], output_shape=lambda shape: shape)
        count = 20 if mixing == "by the batch size" else 16
        return train(head_on(base_of(mixer)), X[:count], Y[:count], 1, validation_data=None)

    as_in_keras(run)
    assert rows == [(20 if mixing == "by the batch size" else 16, [(6, 6, 16)])]


@pytest.mark.once
def test_a_base_that_must_know_the_batch_size_runs_in_each_step(rows):
    def run():
        scaling = layers.Lambda(lambda h: h * (3 / len(h)), output_shape=lambda shape: shape)
        return train(head_on(base_of(scaling)), validation_data=None)

    as_in_keras(run)
    assert rows == []


def counting_rows(y_true, y_pred):
    """It has no use for the features of a last batch of one row."""
    if len(y_true) == 1:
        return ops.zeros(())
    return ops.sum(ops.square(y_pred[1:] - y_pred[:-1])) / len(y_true)


def over_pairs(y_true, y_pred):
    return ops.diagonal(y_pred @ ops.transpose(y_pred)) / (ops.shape(y_pred)[0] + 1)


@pytest.mark.parametrize(
    ("loss", "count", "is_kept"),
    [(counting_rows, 20, True), (over_pairs, 17, True), (counting_rows, 17, False)],
)
def test_a_loss_or_metric_may_know_the_batch_size(loss, count, is_kept, rows, several):
    def run():
        model = head_on(base_of(), layers.Dense(4, activity_regularizer="l2" if is_kept else None))
        model.compile("sgd", loss, metrics=[loss])
        return train(model, X[:count], Y[:count], class_weight={0: 2.0})

    as_in_keras(run, several if loss is over_pairs else 1)
    assert [each for each, _ in rows] == [count] * is_kept + [8]


@pytest.mark.once
def test_such_a_loss_keeps_its_mask(rows):
    def run():
        base = [layers.Embedding(5, 32, mask_zero=True), layers.Dense(32, "tanh")]
        model = seeded(keras.Sequential([keras.Input((4,), dtype="int32"), *base, layers.Dense(1)]))
        for layer in base:
            layer.trainable = False
        model.compile(
            "sgd", lambda y_true, y_pred: ops.square(y_pred - y_true)[..., 0] / len(y_true)
        )
        tokens = np.arange(80).reshape(20, 4) % 5
        return train(model, tokens, X[:20, 0, :4, :1], validation_data=None)

    as_in_keras(run)
    assert len(rows) == 1


@pytest.mark.once
def test_an_untested_jax_keeps_the_front(rows, monkeypatch):
    monkeypatch.setattr("jax.__version__", "0.99.0")
    as_in_keras(lambda: train(head_on(base_of(), layers.Dense(5))))
    assert rows == [(20, [(16,)]), (8, [(16,)])]


@pytest.mark.once
def test_a_callback_may_change_a_frozen_weight_or_the_data(rows):
    def run():
        base, x = base_of(), X[:16].copy()

        def change(epoch, logs):
            if epoch == 0:
                base.weights[0].assign(base.weights[0] * 0.5)
            if epoch == 2:
                x[3] = 1

        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=change)]
        return train(head_on(base), x, Y[:16], 4, callbacks=callbacks, validation_data=None)

    as_in_keras(run)
    assert len(rows) == 3


@pytest.mark.once
@pytest.mark.parametrize("where", ["before", "inside"])
def test_randomness_ends_the_front_of_training_and_the_cure_is_said(where, rows, said):
    def run():
        if where == "before":
            return train(head_on(base_of(), before=[layers.RandomFlip(seed=1)]), X[:16], Y[:16])
        return train(head_on(base_of(layers.Dropout(0.5, seed=1))), X[:16], Y[:16])

    as_in_keras(run)
    (notice,) = said()
    if where == "before":
        assert "RandomFlip" in notice
        assert "augment the images before" in notice
        assert rows == [(8, [(16,)])]
    else:
        assert "Dropout" in notice
        assert "without dropout" in notice
        assert rows == [(16, [(6, 6, 16)]), (8, [(16,)])]


@pytest.mark.once
def test_a_cheap_front_is_not_kept_and_dropout_in_the_head_is_not_mentioned(rows, said):
    with on(1):
        train(head_on(base_of(), layers.Dropout(0.5, seed=1)), X[:16], Y[:16])
        rows.clear()
        cheap = [layers.GlobalAveragePooling2D(), layers.Dense(4, trainable=False)]
        train(head_on(keras.Sequential(cheap)), X[:16], Y[:16])
    assert (rows, said()) == ([], [])


@pytest.mark.once
@pytest.mark.parametrize(("budget", "is_kept"), [(4000, True), (1000, False)])
def test_only_the_features_must_be_within_the_budget(budget, is_kept, rows, monkeypatch):
    from tpu_magic.fitting.on_jax import on_cpu

    monkeypatch.setattr(on_cpu, "TABLE_BYTES", budget)
    assert X[:16].nbytes > budget
    as_in_keras(on_16_rows)
    assert bool(rows) == is_kept


@pytest.mark.once
@pytest.mark.parametrize("when", ["in the front", "in training"])
def test_running_out_of_memory_falls_back_on_whole_steps(when, rows, monkeypatch):
    from tpu_magic.fitting.on_jax import features, requests

    failures, run = [], requests.Executor._start

    def fail(*_):
        failures.append(when)
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    def fail_on_a_table(self, work):
        return fail() if work.request.table else run(self, work)

    if when == "in the front":
        monkeypatch.setattr(features.Features, "of", fail)
    else:
        monkeypatch.setattr(requests.Executor, "_start", fail_on_a_table)
        monkeypatch.setattr("tpu_magic.fitting.on_jax.frozen.MIN_BYTES", 0)
    as_in_keras(on_16_rows)
    assert failures == [when]
    assert device_memory.drop_tables() == (when == "in the front")


@pytest.mark.once
def test_features_keep_their_type_under_mixed_precision(rows):
    def run():
        keras.config.set_dtype_policy("mixed_float16")
        try:
            base = base_of()
        finally:
            keras.config.set_dtype_policy("float32")
        return train(head_on(base), X[:16], Y[:16], validation_data=None)

    expected = run()
    with on(1):
        assert_close(run(), expected, atol=1e-3)
    assert len(rows) == 1


@pytest.mark.once
def test_named_inputs_of_which_one_passes_the_front_by(rows):
    def run():
        inputs = {"z": keras.Input(X.shape[1:], name="z"), "a": keras.Input((3,), name="a")}
        joined = layers.Concatenate()([base_of()(inputs["z"]), inputs["a"]])
        model = keras.Model(inputs, layers.Dense(3, "softmax", kernel_initializer="zeros")(joined))
        model.compile("sgd", "sparse_categorical_crossentropy")
        x = {"z": X[:17], "a": X[:17, 0, 0]}  # The last batch has one row.
        return train(model, x, Y[:17], validation_data=None, class_weight={0: 2.0})

    as_in_keras(run)
    assert [count for count, _ in rows] == [17]


def test_frozen_weights_are_neither_copied_nor_given_up(monkeypatch):
    monkeypatch.setattr("tpu_magic.fitting.on_jax.frozen.MIN_BYTES", 0)
    monkeypatch.setattr("tpu_magic.fitting.on_jax.programs._DONATE_ABOVE_BYTES", 0)
    model = head_on(base_of(), before=[layers.Dense(3)])
    before = [weight.value for weight in model.non_trainable_weights]
    with on(1):
        train(model, X[:16], Y[:16], validation_data=None)
        train(model, iter([(X[:8], Y[:8])]), None, 1, None, validation_data=None)
        model.predict(X[:8], verbose=0)
    assert all(w.value is old for w, old in zip(model.non_trainable_weights, before, strict=True))
    assert not any(array.is_deleted() for array in before)
