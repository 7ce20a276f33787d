"""Generators, PyDatasets and tf.data sets stay streams, and give the numbers of arrays."""

import importlib.util
import itertools

import keras
import numpy as np
import pytest
from support.fitting import (
    assert_close,
    classifier,
    on,
    outcome,
    rows_of,
    steps_taken,
    tally,
    visits,
)

from tpu_magic import TpuMagicError

X, Y, WEIGHTS = rows_of(48)
HELD_X, HELD_Y, _ = rows_of(45, seed=1)

needs_tf_data = pytest.mark.skipif(
    not importlib.util.find_spec("tensorflow"), reason="TensorFlow is not installed"
)


class Batches(keras.utils.PyDataset):
    def __init__(self, arrays, size, **options):
        super().__init__(**options)
        self.arrays, self.size = arrays, size
        self.epochs_ended = 0

    def __len__(self):
        return -(-len(self.arrays[0]) // self.size)

    def __getitem__(self, number):
        return tuple(array[number * self.size : (number + 1) * self.size] for array in self.arrays)

    def on_epoch_end(self):
        self.epochs_ended += 1


def looping(arrays, size):
    source = Batches(arrays, size)
    return (source[number] for number in itertools.cycle(range(len(source))))


def rows(arrays):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(tuple(arrays))


# Each makes a stream of the arrays, and says whether it needs a step count.
KINDS = [
    pytest.param(Batches, False, id="PyDataset"),
    pytest.param(lambda a, n: Batches(a, n, workers=2), False, id="PyDataset with workers"),
    pytest.param(looping, True, id="generator"),
    pytest.param(lambda a, n: rows(a).batch(n), False, id="tf.data", marks=needs_tf_data),
    pytest.param(lambda a, n: rows(a).batch(n).repeat(), True, id="repeated", marks=needs_tf_data),
    pytest.param(
        lambda a, n: rows(a).filter(lambda *_: True).batch(n),
        False,
        id="unknown length",
        marks=needs_tf_data,
    ),
]


@pytest.fixture(scope="module")
def expected(runtime):
    model = classifier()
    options = {"validation_data": (HELD_X, HELD_Y), "class_weight": {1: 2.0}, "shuffle": False}
    return outcome(model, model.fit(X, Y, 24, 2, 0, **options)), model.predict(HELD_X, verbose=0)


@pytest.mark.parametrize(("stream", "endless"), KINDS)
def test_a_stream_gives_the_numbers_of_arrays(stream, endless, several, expected):
    steps = 2 if endless else None
    with on(several):
        model = classifier()
        history = model.fit(
            stream((X, Y), 24),
            epochs=2,
            verbose=0,
            validation_data=stream((HELD_X, HELD_Y), 24),
            class_weight={1: 2.0},
            shuffle=False,
            steps_per_epoch=steps,
            validation_steps=steps,
        )
        predicted = model.predict(stream((HELD_X,), 24), verbose=0, steps=steps)
    assert_close((outcome(model, history), predicted), expected)


@pytest.mark.parametrize(("stream", "endless"), KINDS[::2])
def test_a_stream_keeps_its_own_batches(stream, endless, several):
    def train():
        model = classifier()
        options = {"verbose": 0, "shuffle": False, "steps_per_epoch": 3 if endless else None}
        return outcome(model, model.fit(stream((X, Y), 23), epochs=2, **options))

    expected = train()
    with on(several):
        assert_close(train(), expected)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_finite_stream_with_a_step_count_never_runs_dry(steps, fast):
    with on(1, fast):
        model, x, y = tally(48)
        model.fit(Batches((x, y), 24), epochs=4, verbose=0, steps_per_epoch=steps, shuffle=False)
    assert steps_taken(model) == 4 * steps
    assert set(visits(model)) == {2 * steps}


def test_a_generator_is_read_only_as_far_as_needed_and_may_reuse_its_buffer(several):
    with on(several):
        model, x, y = tally(48)
        buffer, read = np.empty_like(x[:24]), []

        def generator():
            for start in itertools.cycle((0, 24)):
                buffer[:] = x[start : start + 24]
                read.append(start)
                yield buffer, y[:24]

        model.fit(generator(), epochs=2, verbose=0, steps_per_epoch=2)
    assert read == [0, 24, 0, 24]
    assert set(visits(model)) == {2}


def test_a_generator_that_runs_out_is_an_error_and_not_a_short_epoch():
    with on(1), pytest.raises(TpuMagicError, match=r"`x` ran out of batches.*loop for ever"):
        classifier().fit(iter([(X[:24], Y[:24])] * 3), epochs=2, verbose=0, steps_per_epoch=2)


def test_a_py_dataset_is_told_of_each_epoch():
    source = Batches((X, Y), 24)
    with on(1):
        classifier().fit(source, epochs=3, verbose=0)
    assert source.epochs_ended == 3


@pytest.fixture(scope="module")
def scores(runtime):
    return classifier().evaluate(HELD_X, HELD_Y, verbose=0)


@needs_tf_data
class TestOldAdvice:
    @pytest.mark.parametrize(
        ("ending", "steps"),
        [
            (lambda data: data.batch(48, drop_remainder=True), None),
            (lambda data: data.batch(24, True).map(lambda x, y: (x + 0, y)).prefetch(1), None),
            (lambda data: data.cache().repeat().batch(24, drop_remainder=True), 45 // 24),
            (lambda data: data.batch(24, drop_remainder=True).cache().repeat(), 45 // 24),
        ],
        ids=["no batch", "then mapped", "repeated first", "repeated last"],
    )
    def test_a_dropped_remainder_is_scored(self, ending, steps, several, scores, said):
        with on(several):
            model = classifier(optimizer=keras.optimizers.SGD(0.0))
            data = ending(rows((HELD_X, HELD_Y)))
            history = model.fit(X, Y, 24, 2, 0, validation_data=data, validation_steps=steps)
        assert history.history["val_loss"] == pytest.approx([scores[0]] * 2, rel=1e-5)
        assert sum("drop_remainder=True" in notice for notice in said()) == 1

    def test_fewer_steps_still_ask_for_fewer_rows(self, said):
        data = rows((HELD_X, HELD_Y)).batch(8, drop_remainder=True)
        with on(1):
            model = classifier()
            scores = model.evaluate(data, steps=2, verbose=0)
            assert_close(scores, model.evaluate(HELD_X[:16], HELD_Y[:16], 8, 0))
        assert said() == []

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            (lambda data: {"x": data.batch(8).repeat()}, "`x` never ends. Pass `steps_per_epoch`"),
            (lambda data: {"x": data}, r"`x` yields single values.*batch\("),
            (lambda data: {"x": data.batch(48, True)}, "`x` yields no batch.*drop_remainder"),
            (
                lambda data: {"x": X, "y": Y, "validation_data": data.take(0).batch(8)},
                "`validation_data` yields no batch",
            ),
        ],
    )
    def test_refusal(self, arguments, message):
        with on(1), pytest.raises(TpuMagicError, match=message):
            classifier().fit(**arguments(rows((HELD_X, HELD_Y))))


@pytest.mark.tensorflow
def test_a_dataset_that_the_user_distributed(several, expected):
    import tensorflow as tf

    with on(several):
        data = tf.distribute.get_strategy().experimental_distribute_dataset(rows((X, Y)).batch(24))
        model = classifier()
        model.fit(data, epochs=2, verbose=0, class_weight={1: 2.0})
    assert_close(model.get_weights(), expected[0]["weights"])
