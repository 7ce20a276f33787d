"""Under "auto", a model function ends as it would have one at a time, whatever its habits."""

import contextlib
import datetime
import os
import random
import sys
import tempfile
import time
import timeit
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import h5py
import jax
import keras
import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import habits
from support.habits import HARMLESS, SHARING, Habit, function_with
from support.scans import quick_scan
from support.together import RATES, X, Y, assert_agree, fit, network, run

import tpu_magic
from tpu_magic.backends.settings import Settings
from tpu_magic.evaluation.progress import saving
from tpu_magic.evaluation.snapshots import Weight
from tpu_magic.evaluation.together import guards
from tpu_magic.evaluation.together.guards import hazard_in

pytestmark = [pytest.mark.jax, pytest.mark.once, pytest.mark.usefixtures("runtime")]

# The later ones end first.
POINTS = [point | {"epochs": 4 - place} for place, point in enumerate(RATES)]


def files_left():
    """Each file, with its text if it has one. The names of runs and temporary files vary."""
    return sorted(
        (
            path.parts[1:] if path.parts[0].startswith(("run-", "tmp")) else path.parts,
            path.read_text() if path.suffix == ".txt" else "",
        )
        for path in Path().rglob("*")
        if path.is_file()
    )


def process_settings():
    return {
        "jax": jax.config.values,
        "keras": Settings.current(),
        "environment": dict(os.environ),
        "pandas": pd.get_option("display.max_rows"),
        "process": (sys.stdout, warnings.showwarning, h5py.File.__init__, random.getstate()),
    }


def from_a_clean_start(makers, points, together):
    """How a run ended, and the files and settings that it left."""
    with contextlib.chdir(tempfile.mkdtemp(dir=".")), mock.patch.dict(os.environ):
        function = function_with(*(make() for make in makers))
        random.seed(0)
        try:
            return run(function, points, together), files_left(), process_settings()
        finally:
            jax.config.update("jax_numpy_rank_promotion", "allow")


def compared(makers, points=POINTS):
    alone, *expected = from_a_clean_start(makers, points, 1)
    ran, *left = from_a_clean_start(makers, points, "auto")
    assert_agree(ran, alone)
    assert left == expected
    return ran


@pytest.mark.parametrize("make", SHARING, ids=lambda make: make.__name__)
def test_what_is_shared_changes_no_result_and_is_named(make):
    ran = compared([make])
    assert {result.status for result in ran.results} == {"completed"}
    assert "one at a time" in ran.note
    assert SHARING[make] in ran.note


@pytest.mark.parametrize("make", HARMLESS, ids=lambda make: make.__name__)
def test_what_is_not_shared_keeps_them_together(make):
    ran = compared([make])
    assert {result.status for result in ran.results} == {"completed"}
    assert (ran.together, ran.note) == (3, "")


@settings(max_examples=int(os.environ.get("TEST_EXAMPLES", 10)), phases=[Phase.generate])
@given(st.randoms(use_true_random=True))
def test_any_habits_give_the_rows_files_and_settings_of_one_at_a_time(chance):
    makers = chance.sample(HARMLESS, 2) + chance.sample(list(SHARING), chance.randint(0, 2))
    chance.shuffle(makers)
    points = [point | {"epochs": chance.randint(1, 3)} for point in chance.sample(RATES, 3)]
    print([make.__name__ for make in makers], points)
    compared(makers, points)


def test_large_arrays_are_compared_before_the_oldest_goes_on(monkeypatch):
    monkeypatch.setattr(guards, "_SMALL_TOTAL_BYTES", 0)
    monkeypatch.setattr(guards, "_SMALL_VALUE_BYTES", 0)
    assert "`x_train`" in compared([habits.data_changed_by_some]).note


def test_figures_are_drawn_in_the_order_of_their_trials(monkeypatch):
    drawn = []
    pyplot = SimpleNamespace(figure=drawn.append, gcf=print, new_figure_manager=print)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", pyplot)

    def draw(params, model):
        sys.modules["matplotlib.pyplot"].figure(params["epochs"])

    assert "pyplot" in run(function_with(Habit(after=draw)), POINTS).note
    assert drawn == [4, 3, 2]


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="It needs that folder.")
def test_a_file_in_shared_memory_is_shared_and_a_device_is_not():
    def writing_to(path):
        return function_with(Habit(lambda params, data: Path(path).write_text("1")))

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert "rate.txt" in run(writing_to(f"{folder}/rate.txt"), POINTS).note
    assert run(writing_to(os.devnull), POINTS).note == ""


def test_a_width_is_the_user_s_word_that_nothing_is_shared():
    ran = run(function_with(habits.counter()), POINTS, together=3)
    assert (ran.together, ran.note) == (3, "")
    assert [result.metrics["seen 0"] for result in ran.results] == [3, 3, 3]


@pytest.mark.parametrize("changing", [[0.02], [0.1], [0.02, 0.1, 0.3]])
def test_data_that_is_changed_in_place_trains_like_a_changed_copy(changing):
    def in_place(params, data):
        if params["rate"] in changing:
            data[0] *= 2

    def copied(params, data):
        data[0] = data[0] * (2 if params["rate"] in changing else 1)

    expected = run(function_with(Habit(copied)), POINTS, together=1)
    assert_agree(run(function_with(Habit(in_place)), POINTS), expected)


def test_a_global_callback_ends_as_the_last_trial_left_it_and_serves_the_next_scan():
    stopper = keras.callbacks.EarlyStopping(patience=9)
    function = function_with(Habit(callbacks=lambda params: [stopper]))
    for _ in range(2):
        ran = run(function, POINTS)
        assert (ran.together, ran.note) == (3, "")
        assert stopper.best == min(ran.results[-1].history["val_loss"])


def test_a_frozen_base_is_copied_to_the_host_once_a_scan(monkeypatch):
    function = function_with(habits.frozen_base_with_dropout())
    with mock.patch.object(Weight, "_take", autospec=True, side_effect=Weight._take) as take:
        assert run(function, POINTS).together == 3
    assert take.call_count == len({id(call.args[0].value) for call in take.call_args_list}) == 7


@pytest.mark.parametrize("now", [time.perf_counter, lambda: time.time()])
def test_a_function_that_times_itself_runs_alone(now):
    ran = run(function_with(Habit(after=lambda params, model: now())), POINTS[1:])
    assert ran.together == 1
    assert "clock" in ran.note


def test_code_shows_a_clock_or_a_change_before_anything_trains():
    scores = []

    def importing():
        from time import perf_counter as now

        return now()

    clocks = [importing, lambda: timeit.default_timer(), lambda: datetime.datetime.now().second]
    assert all("clock" in hazard_in(function) for function in clocks)
    assert "`scores`" in hazard_in(lambda: scores.append(1))
    assert not hazard_in(lambda own: (time.sleep(1), own.append(1), np.append(scores, 1)))


def test_one_that_fails_after_a_change_is_not_run_again():
    scores = []

    def note(params, model, into=scores):
        if params["rate"] == 0.3:
            into.append(params["rate"])
            raise ValueError("no good")

    points = [point | {"epochs": 1 + place} for place, point in enumerate(RATES)]
    ran = run(function_with(Habit(after=note)), points)
    assert [result.status for result in ran.results] == ["completed", "completed", "failed"]
    assert scores == [0.3]


def test_trials_that_cannot_be_saved_go_on_one_by_one(monkeypatch):
    class Counting(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.batches = (number for number in range(9))

    monkeypatch.setattr(saving, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(saving, "LARGEST_SHARE_OF_TIME", np.inf)
    function = function_with(Habit(callbacks=lambda params: [Counting()]))
    ran = run(function, POINTS)
    assert "an interrupt would lose" in ran.note
    assert [key for key, _ in ran.events] == [0, 0, 0, 0, 1, 1, 1, 2, 2]
    assert_agree(ran, run(function, POINTS, 1))


def test_a_notice_of_an_evaluation_that_starts_again_is_shown_once(capsys):
    def function(x_train, y_train, x_val, y_val, params):
        if params["rate"] == 0.1:
            x_train *= 2
        model = network(params)
        return fit(model, (x_train, y_train, x_val, y_val)), model

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *place: print(message)
        quick_scan(function, {"rate": [0.02, 0.1]}, X, Y)
    assert capsys.readouterr().out.count("Each call gets the original values") == 1


def test_nothing_that_an_abandoned_evaluation_has_kept_acts_after_the_scan(capsys):
    def keep(params, data):
        if params["rate"] == 0.1 and not hasattr(tpu_magic, "kept"):
            setattr(tpu_magic, "kept", (sys.stdout, h5py.File.__init__))  # noqa: B010
            print("dropped")
            Path("effect.txt").write_text("")

    with mock.patch.dict(vars(tpu_magic)):
        run(function_with(Habit(keep)), POINTS)
        stream, open_file = tpu_magic.kept
    stream.write("shown")
    open_file(h5py.File.__new__(h5py.File), "later.h5", "w")
    assert Path("later.h5").exists()
    assert capsys.readouterr().out == "shown"
