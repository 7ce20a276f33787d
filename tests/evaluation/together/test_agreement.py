"""Evaluations that train in one call end as they would have alone."""

import copy
import logging
import random
import sys
import time
from contextlib import redirect_stdout

import keras
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.fitting import assert_close
from support.scans import quick_scan
from support.together import RATES, X, Y, assert_agree, fit, network, plain, run, weight_sum
from tqdm.contrib import DummyTqdmFile

from tpu_magic.evaluation.runner import EpochEnded

pytestmark = [pytest.mark.jax, pytest.mark.usefixtures("runtime")]

POINTS = st.fixed_dictionaries(
    {
        "rate": st.sampled_from([0.02, 0.3, 3.0]),
        "dropout": st.sampled_from([0.25, 0.4]),
        "epochs": st.integers(1, 6),
        "patience": st.integers(0, 2),
    }
)


def stopping_early(*arguments):
    *data, params = arguments
    np.random.normal()  # It leaves the second of a pair for later.
    model = network(params)
    callbacks = [
        keras.callbacks.EarlyStopping(patience=params["patience"], restore_best_weights=True),
        keras.callbacks.ReduceLROnPlateau(patience=0, factor=0.5),
    ]
    history = fit(model, data, params["epochs"], callbacks=callbacks).history
    draws = random.random() + np.random.normal() + float(keras.random.uniform(()))
    return history | {"weights": [weight_sum(model)], "draws": [draws]}, model


@pytest.mark.parametrize("on_all_devices", [False, True])
@settings(max_examples=4, phases=[Phase.generate])  # Shrinking would take minutes.
@given(points=st.lists(POINTS, min_size=3, max_size=4))
def test_together_and_alone_agree(runtime, on_all_devices, points):
    ran = run(stopping_early, points, devices=runtime.replicas if on_all_devices else 1)
    assert (ran.together, ran.note) == (len(points), "")
    assert_agree(ran, run(stopping_early, points, 1))


def test_more_evaluations_than_lanes_take_the_lanes_that_fall_free():
    points = [{"rate": 0.05 * (n + 1), "epochs": 1 + n % 3} for n in range(7)]
    ran = run(plain, points, together=4)
    assert ran.together == 4
    assert_agree(ran, run(plain, points, 1))


def test_folds_of_unequal_length_share_their_calls():
    rows = np.arange(44)
    folds = [(rows[:32], rows[32:]), (rows[12:], rows[:12]), (rows[:33], rows[33:])]
    ran = run(plain, folds=folds)
    assert ran.together == 3
    assert_agree(ran, run(plain, together=1, folds=folds))


def test_one_that_fails_diverges_or_is_pruned_leaves_the_others_alone():
    def function(*arguments):
        *data, params = arguments

        def check(epoch, logs):
            if params.get("fails") == epoch:
                raise ValueError("no good")

        model = network(params)
        return fit(model, data, 4, callbacks=[keras.callbacks.LambdaCallback(None, check)]), model

    def prunes(key, event):
        return key == 2 and event.epoch == 1

    points = [{"rate": 0.1, "fails": 1}, {"rate": float("nan")}, {"rate": 0.1}, {"rate": 0.1}]
    ran = run(function, points, listener=prunes)
    assert [result.status for result in ran.results] == [
        "failed",
        "diverged",
        "pruned",
        "completed",
    ]
    assert ran.together == 4
    assert_agree(ran, run(function, points, 1, listener=prunes))


def test_several_fits_with_variables_read_and_set_between_epochs():
    def function(*arguments):
        *data, params = arguments
        model, copies = network(params), []

        def shrink(epoch, logs):
            copies.append(copy.deepcopy(model.weights[0]))
            if params["rate"] < 0.2:
                model.weights[2].assign(model.weights[2] * np.random.uniform())

        fit(model, data, params["first"], callbacks=[keras.callbacks.LambdaCallback(None, shrink)])
        middle = model.evaluate(*data[2:], batch_size=16, verbose=0)
        history = fit(model, data, 2).history
        return history | {"middle": [middle], "copy": [float(np.sum(copies[0]))]}, model

    points = [point | {"first": 3 - place} for place, point in enumerate(RATES)]
    ran = run(function, points)
    assert ran.together == 3
    assert_agree(ran, run(function, points, 1))


def test_each_keeps_its_own_settings_and_layer_names():
    def function(*arguments):
        *data, params = arguments
        keras.config.set_epsilon(params["rate"] / 1000)
        model = network(params)
        keras.config.set_epsilon(1e-7)
        keras.config.set_dtype_policy("mixed_bfloat16" if params["rate"] == 0.1 else "float32")
        history = fit(model, data).history
        layer = keras.layers.Dense(1)
        return history | {f"{layer.name} {layer.compute_dtype}": [0]}, model

    ran = run(function)
    assert ran.together == 3
    assert ["dense_2 bfloat16" in result.metrics for result in ran.results] == [False, True, False]
    assert keras.config.dtype_policy().name == "float32"


def test_what_they_print_and_log_is_not_mixed_up(capsys):
    logger = logging.Logger("own")

    def function(*arguments):
        *data, params = arguments
        print("start", params["rate"])

        def say(epoch, logs):
            print("epoch", epoch)
            logger.warning("logged %s", epoch)

        model = network(params)
        history = fit(
            model, data, params["epochs"], callbacks=[keras.callbacks.LambdaCallback(None, say)]
        )
        print("end", params["rate"])
        return history, model

    logger.addHandler(logging.StreamHandler(sys.stdout))
    points = [point | {"epochs": 3 - place} for place, point in enumerate(RATES)]
    run(function, points, 1)
    expected = capsys.readouterr().out
    assert run(function, points).together == 3
    assert capsys.readouterr().out == expected
    assert expected.count("\n") == 18


def test_output_stays_in_order_on_a_stream_that_is_only_a_wrapper(capsys):
    def function(*arguments):
        print("start", arguments[-1]["rate"])
        returned = plain(*arguments)
        sys.stdout.writelines(["end", "\n"])
        return returned

    with redirect_stdout(DummyTqdmFile(sys.stdout)):
        assert run(function).together == 3
    assert capsys.readouterr().out == "start 0.02\nend\nstart 0.1\nend\nstart 0.3\nend\n"


def test_epochs_are_heard_as_they_end_and_durations_are_shares():
    started = time.perf_counter()
    ran = run(plain)
    seconds = time.perf_counter() - started
    heard = [(event.epoch, key) for key, event in ran.events if isinstance(event, EpochEnded)]
    assert heard == [(epoch, key) for epoch in range(3) for key in range(3)]
    assert sum(result.duration for result in ran.results) <= seconds
    for result in ran.results:
        assert 0 < result.train_seconds < result.duration - result.compile_seconds


def test_an_interrupt_unwinds_them_all_and_leaves_the_process_as_it_was(capsys):
    def function(*arguments):
        try:
            return plain(*arguments)
        finally:
            print("left", arguments[-1]["rate"])

    def interrupt(key, event):
        if (key, event.epoch) == (1, 1):
            raise KeyboardInterrupt

    before = random.getstate()
    with pytest.raises(KeyboardInterrupt):
        run(function, listener=interrupt)
    assert capsys.readouterr().out == "left 0.02\nleft 0.1\nleft 0.3\n"
    assert random.getstate() == before


def test_a_scan_trains_together_by_default_and_keeps_its_rows_in_order():
    def scan(name, **options):
        params = {"rate": [0.02, 0.1], "epochs": [3, 1]}
        return quick_scan(plain, params, X, Y, name, seed=0, val_split=0.27, **options)

    together, alone = scan("together"), scan("alone", together=1)
    assert (together.details["together"], alone.details["together"]) == (4, 1)
    columns = ["rate", "epochs", "round_epochs", "loss", "val_loss"]
    assert_close(together.data[columns].to_numpy(float), alone.data[columns].to_numpy(float))
    assert_close(together.best_model().get_weights(), alone.best_model().get_weights())


def test_each_has_its_own_seed_of_tensorflow():
    tf = pytest.importorskip("tensorflow")

    def function(*arguments):
        history, model = plain(*arguments)
        order = list(tf.data.Dataset.range(9).shuffle(9).as_numpy_iterator())
        return history.history | {"order": [float(np.dot(order, range(9)))]}, model

    ran = run(function)
    assert ran.together == 3
    assert_agree(ran, run(function, together=1))
