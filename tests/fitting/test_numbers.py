"""The numbers are those of plain Keras on one device."""

import functools

import keras
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.fitting import (
    BACKEND,
    Least,
    assert_close,
    classifier,
    on,
    outcome,
    rows_of,
    seeded,
    steps_taken,
    tally,
    visits,
)

# Reduced to the devices that there are, so that 8 stands for all of them.
REPLICAS = st.sampled_from([1, 2, 3, 8])


def scored_model():
    return classifier(
        metrics=["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(2)],
        weighted_metrics=["accuracy", "sparse_categorical_crossentropy"],
    )


plain_scored_model = functools.cache(scored_model)


@settings(max_examples=4)
@given(st.integers(1, 70), st.integers(1, 40), REPLICAS, st.booleans())
@example(1, 32, 8, True)
@example(45, 32, 8, True)
@example(45, 32, 8, False)
def test_scores_and_predictions_count_each_row_once(several, rows, size, replicas, fast):
    x, y, weights = rows_of(rows)

    def results(model):
        scores = model.evaluate(x, y, size, 0, weights, return_dict=True)
        return scores, model.predict(x, size, verbose=0)

    expected = results(plain_scored_model())
    with on(min(replicas, several), fast):
        assert_close(results(scored_model()), expected, rtol=1e-5, atol=1e-7)


@settings(max_examples=5)
@given(st.integers(1, 70), st.integers(1, 40), REPLICAS, st.integers(1, 30), st.booleans())
@example(46, 24, 8, 5, True)
@example(46, 24, 8, 5, False)
@example(21, 20, 1, 5, True)
def test_training_is_that_of_plain_keras(several, rows, size, replicas, held_out, fast):
    replicas = min(replicas, several)
    x, y, weights = rows_of(rows)
    options = {"sample_weight": weights, "validation_data": rows_of(held_out, seed=1)}

    def train():
        model = classifier(optimizer=keras.optimizers.SGD(0.1, momentum=0.5))
        return outcome(model, model.fit(x, y, size, 3, 0, shuffle=False, **options))

    expected = train()
    with on(replicas, fast):
        trained = train()
    assert_close(trained, expected)
    for name in ("val_loss", "val_accuracy"):
        assert_close(trained["history"][name], expected["history"][name], rtol=1e-5, atol=0)


@settings(max_examples=5)
@given(st.integers(1, 50), st.integers(1, 60), REPLICAS, st.booleans(), st.booleans())
@example(3, 2, 8, True, True)
def test_every_epoch_trains_on_every_row_once(several, rows, size, replicas, shuffle, fast):
    replicas = min(replicas, several)
    counts = [np.zeros(rows, int)]
    with on(replicas, fast):
        model, x, y = tally(rows)
        count = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: counts.append(visits(model)))
        model.fit(x, y, size, 3, 0, [count], shuffle=shuffle)

    assert steps_taken(model) == 3 * -(-rows // size)
    assert (np.diff(counts, axis=0) == 1).all()


def test_replicas_do_not_share_a_dropout_mask(several, fast):
    # One row for each replica. A weight moves only where its row's mask lets it through.
    with on(several, fast):
        layer = keras.layers.Dense(64, use_bias=False, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((several,)), layer, keras.layers.Dropout(0.5)])
        model.compile("sgd", "mse")
        model.fit(np.eye(several), np.zeros((several, 64)), several, verbose=0, shuffle=False)
    masks = layer.get_weights()[0] != 1
    assert len({mask.tobytes() for mask in masks}) == several
    assert 0.3 < masks.mean() < 0.7


RECIPES = {
    "batch normalisation and clipping": lambda: classifier(
        keras.layers.BatchNormalization(momentum=0.5),
        optimizer=keras.optimizers.SGD(0.5, global_clipnorm=0.1),
    ),
    "weight decay, a schedule and an average": lambda: classifier(
        optimizer=keras.optimizers.AdamW(
            keras.optimizers.schedules.ExponentialDecay(0.05, 2, 0.5), 0.1, use_ema=True
        )
    ),
    "gradient accumulation": lambda: classifier(
        optimizer=keras.optimizers.SGD(0.5, gradient_accumulation_steps=2)
    ),
    "loss scaling": lambda: classifier(
        optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.5))
    ),
    "a summed loss": lambda: classifier(
        loss=keras.losses.SparseCategoricalCrossentropy(reduction="sum"),
    ),
    "a weighted mean and several steps in a call": lambda: classifier(
        loss=keras.losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight"),
        steps_per_execution=2,
    ),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_what_couples_the_rows_of_a_batch_sees_the_whole_batch(several, recipe, said):
    x, y, weights = rows_of(55)  # The devices split two batches, and not the third.
    options = {"sample_weight": weights, "validation_data": rows_of(24, 1), "shuffle": False}

    def train():
        model = RECIPES[recipe]()
        return outcome(model, model.fit(x, y, 24, 2, 0, **options))

    expected = train()
    with on(several):
        assert_close(train(), expected)
    assert said() == []


def test_masked_steps_are_left_out_over_the_whole_batch(several):
    random = np.random.default_rng(0)
    x = random.integers(1, 6, (24, 5)) * (np.arange(5) <= np.arange(24)[:, None] // 5)
    y = random.normal(size=(24, 5, 1))

    def train():
        embedding = keras.layers.Embedding(6, 1, "zeros", mask_zero=True)
        model = seeded(keras.Sequential([keras.Input((5,), dtype="int32"), embedding]))
        model.compile(keras.optimizers.SGD(0.5), "mse")
        model.fit(x, y, 24, 2, 0, shuffle=False)
        return model.get_weights(), model.evaluate(x, y, 24, 0)

    expected = train()
    with on(several):
        assert_close(train(), expected)


def test_metrics_that_are_not_means_are_exact(several, fast):
    x, labels, _ = rows_of(55)
    y = np.eye(3, dtype="float32")[labels]

    def scores():
        kinds = [keras.metrics.AUC, keras.metrics.F1Score, keras.metrics.R2Score]
        return classifier(loss="mse", metrics=[kind() for kind in kinds]).evaluate(x, y, 24, 0)

    expected = scores()
    with on(several, fast):
        assert_close(scores(), expected, rtol=1e-5, atol=1e-6)


def test_a_layer_a_loss_and_a_metric_that_mix_rows_see_the_whole_batch(several, fast):
    x, labels, _ = rows_of(48)
    y = np.eye(3, dtype="float32")[labels]

    def results():
        centring = keras.layers.Lambda(lambda rows: rows - keras.ops.mean(rows, axis=0))
        model = classifier(centring, loss="dice", metrics=[least := Least()])
        history = model.fit(x, y, 24, 2, 0, shuffle=False, validation_data=(x[:24], y[:24]))
        read_afterwards = float(keras.ops.convert_to_numpy(least.least))
        return outcome(model, history), model.predict(x, 24, 0), read_afterwards

    expected = results()
    with on(several, fast):
        assert_close(results(), expected)


class OwnStep(keras.Model):
    """Computes and logs its loss by hand, as Keras's guide to custom steps does."""

    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)
        self.dense.build((None, 4))
        self.tracker = keras.metrics.Mean(name="error")

    def call(self, x):
        return self.dense(x)

    @property
    def metrics(self):
        return [self.tracker]

    def train_step(self, *arguments):
        return getattr(self, f"_step_on_{BACKEND}")(*arguments)

    def _step_on_tensorflow(self, batch):
        import tensorflow as tf

        with tf.GradientTape() as tape:
            error = tf.reduce_mean((self(batch[0]) - batch[1]) ** 2)
        self.optimizer.apply(tape.gradient(error, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(error)
        return {"error": self.tracker.result()}

    def _step_on_jax(self, state, batch):
        import jax

        weights, fixed, slots, metrics = state

        def error_of(weights):
            return ((self.stateless_call(weights, fixed, batch[0])[0] - batch[1]) ** 2).mean()

        error, gradients = jax.value_and_grad(error_of)(weights)
        weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
        metrics = self.tracker.stateless_update_state(metrics, error)
        return {"error": self.tracker.stateless_result(metrics)}, (weights, fixed, slots, metrics)


def test_a_model_with_its_own_train_step(several, fast):
    x, _, y = rows_of(48)

    def train():
        model = seeded(OwnStep())
        model.compile(keras.optimizers.SGD(0.1))
        return outcome(model, model.fit(x, y[:, None], 24, 2, 0, shuffle=False))

    expected = train()
    with on(several, fast):
        assert_close(train(), expected)


@pytest.mark.tensorflow
def test_a_step_that_divides_by_the_replicas_or_by_the_batch_size_is_right_as_it_is(several):
    import tensorflow as tf

    class Averaging(OwnStep):
        def train_step(self, batch):
            with tf.GradientTape() as tape:
                errors = (self(batch[0]) - batch[1])[:, 0] ** 2
                error = tf.nn.compute_average_loss(errors, global_batch_size=24)
                error += tf.nn.compute_average_loss(errors)
                error += tf.reduce_mean(errors) / self.distribute_strategy.num_replicas_in_sync
            weights = self.trainable_weights
            self.optimizer.apply(tape.gradient(error, weights), weights)
            return {"error": error}

    def train():
        x, _, y = rows_of(48)
        model = seeded(Averaging())
        model.compile(keras.optimizers.SGD(0.05))
        return outcome(model, model.fit(x, y[:, None], 24, 1, 0, shuffle=False))

    expected = train()
    with on(several):
        assert_close(train(), expected)


@pytest.mark.tensorflow
def test_an_overflow_on_one_replica_makes_all_skip_the_step(several):
    x, y = np.ones((24, 4), "float32"), np.zeros((24, 1), "float32")
    y[-1] = 1e38
    with on(several):
        model = seeded(keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]))
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), "mse")
        before = model.get_weights()
        model.fit(x, y, 24, verbose=0, shuffle=False)
    assert_close(model.get_weights(), before, rtol=0, atol=0)
