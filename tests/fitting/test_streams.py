"""Every kind of stream gives a model exactly its batches, as in plain Keras."""

import functools
import itertools
import threading
import weakref

import keras
import numpy as np
import pytest
from scipy.sparse import csr_matrix
from support.fitting import (
    BACKEND,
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
from support.sources import KINDS, Listed, in_batches, needs, tf_data

from tpu_magic import TpuMagicError
from tpu_magic.fitting.stream_batches import StreamBatches

X, Y, _ = rows_of(48)
HELD_X, HELD_Y, _ = rows_of(45, seed=1)


def rows(arrays):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(tuple(arrays))


def sequences(shapes):
    """A batch for each pair of its number of rows and their length."""
    random = np.random.default_rng(0)
    made = (random.normal(size=(*shape, 4)).astype("float32") for shape in shapes)
    return [(x, random.integers(0, 3, len(x))) for x in made]


def pooling():
    layers = [keras.layers.Dense(3, "softmax"), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input((None, 4)), *layers])
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return seeded(model)


CASES = {
    "even": sequences([(12, 2)] * 9 + [(5, 2)]),
    "changing": sequences([(5, 2), (12, 2), (5, 2), (12, 3), (12, 3), (12, 2), (5, 3)]),
}


def trained(stream, inputs, steps):
    model = pooling()
    history = model.fit(
        stream(),
        epochs=2,
        verbose=0,
        validation_data=stream(),
        class_weight={0: 1.0, 1: 2.0, 2: 1.0},
        shuffle=False,
        steps_per_epoch=steps,
        validation_steps=steps,
    )
    return outcome(model, history), model.predict(inputs, verbose=0, steps=steps)


@functools.cache
def by_plain_keras(case):
    batches = CASES[case]
    if BACKEND == "tensorflow":  # It takes a generator's shapes from the first two batches.
        return trained(lambda: tf_data(batches), tf_data([b[:1] for b in batches]), None)
    return trained(lambda: Listed(batches), Listed([b[:1] for b in batches]), None)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_gives_plain_keras_s_numbers_in_the_device_loop(kind, case, replicas):
    batches = CASES[case]
    with on(replicas) as context:
        inputs = kind.make([batch[:1] for batch in batches])
        found = trained(lambda: kind.make(batches), inputs, kind.steps(batches))
    assert context.ordinary_reason is None
    assert_close(found, by_plain_keras(case))


@pytest.mark.parametrize("kind", KINDS)
def test_an_epoch_goes_on_where_the_last_one_stopped(kind, fast):
    with on(1, fast):
        model, x, y = tally(14)
        model.fit(
            kind.make(in_batches((x, y), 2)), None, None, 3, 0, shuffle=False, steps_per_epoch=3
        )
    assert visits(model).tolist() == [2] * 4 + [1] * 10


@pytest.mark.jax
def test_a_large_chunk_reaches_the_devices_in_parts(several, monkeypatch):
    monkeypatch.setattr("tpu_magic.fitting.on_jax.state._MOST_BYTES_SENT_TO_EACH", 0)
    batches = CASES["even"]
    with on(several):
        found = trained(lambda: Listed(batches), Listed([b[:1] for b in batches]), None)
    assert_close(found, by_plain_keras("even"))


def bcoo(array):
    from jax.experimental.sparse import BCOO

    return BCOO.fromdense(array)


def sparse_tensor(array):
    import tensorflow as tf

    return tf.sparse.from_dense(array)


@pytest.mark.parametrize(
    "sparse",
    [
        csr_matrix,
        pytest.param(bcoo, marks=pytest.mark.jax),
        pytest.param(sparse_tensor, marks=needs("tensorflow")),
    ],
)
def test_sparse_batches_train_as_dense_ones(sparse):
    with on(1):
        model, x, y = tally(12)
        model.fit(((sparse(a), b) for a, b in in_batches((x, y), 5)), verbose=0)
    assert set(visits(model)) == {1}


def test_reading_ahead_is_bounded_in_bytes_and_ends_with_an_error(monkeypatch):
    monkeypatch.setattr("tpu_magic.data.batches.CHUNK_BYTES", 3 * 8 * 4 * 4)  # Two batches.
    alive, most = weakref.WeakSet(), []
    gather = StreamBatches.chunks

    def counted(feed):
        for chunk in gather(feed):
            alive.add(chunk)
            most.append(sum(each.table.rows for each in alive))
            yield chunk

    def generator():
        yield from [(X[:8], Y[:8])] * 100
        raise OSError("a torn file")

    monkeypatch.setattr(StreamBatches, "chunks", counted)
    threads = set(threading.enumerate())
    with on(1), pytest.raises(OSError, match="a torn file"):
        classifier().fit(generator(), verbose=0)
    assert (len(most), max(most) <= 3 * 2 * 8) == (50, True)
    assert all("compile" in thread.name for thread in set(threading.enumerate()) - threads)


@needs("tensorflow")
def test_a_pipeline_that_a_callback_changes_is_not_read_a_chunk_ahead():
    import tensorflow as tf

    weight = tf.Variable(0.0)
    switch = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: weight.assign(epoch))
    with on(1):
        model, x, y = tally(1024)
        data = rows((x, y)).batch(16).repeat().map(lambda x, y: (x * weight, y))
        data = data.with_options(without_prefetching())
        model.fit(data, epochs=2, verbose=0, steps_per_epoch=64, callbacks=[switch])
    assert set(visits(model)) == {1}


def without_prefetching():
    import tensorflow as tf

    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return options


@pytest.mark.parametrize("steps", [1, 3])
def test_a_finite_stream_with_a_step_count_never_runs_dry(steps, fast):
    with on(1, fast):
        model, x, y = tally(48)
        model.fit(
            Listed(in_batches((x, y), 24)),
            epochs=4,
            verbose=0,
            steps_per_epoch=steps,
            shuffle=False,
        )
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
    source, ended = Listed(in_batches((X, Y), 24)), []
    source.on_epoch_end = lambda: ended.append(True)
    with on(1):
        classifier().fit(source, epochs=3, verbose=0)
    assert len(ended) == 3


@pytest.fixture(scope="module")
def scores(runtime):
    return classifier().evaluate(HELD_X, HELD_Y, verbose=0)


@needs("tensorflow")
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
def test_a_dataset_that_the_user_distributed(several):
    import tensorflow as tf

    plain = classifier()
    plain.fit(X, Y, 24, 2, 0, class_weight={1: 2.0}, shuffle=False)
    with on(several):
        data = tf.distribute.get_strategy().experimental_distribute_dataset(rows((X, Y)).batch(24))
        model = classifier()
        model.fit(data, epochs=2, verbose=0, class_weight={1: 2.0})
    assert_close(model.get_weights(), plain.get_weights())
