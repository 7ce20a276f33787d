"""What a model function returns or raises, and what it can ask of `trial()`."""

import errno
import gc
import json
import pickle
import signal
import time
from contextlib import suppress

import numpy as np
import optuna
import pytest
from support.scans import formula, noticing, quick_scan

import tpu_magic
from tpu_magic import TpuMagicError, storage

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("runtime")]
THREE = {"a": [1, 2, 3]}


def records(result):
    return list(storage.read_run(result.path).trials.values())


@pytest.mark.parametrize("wrap", [float, np.float32, np.array, lambda score: (score, None)])
def test_a_bare_number_is_the_scans_metric(wrap):
    result, said = noticing(lambda *call: wrap(call[-1]["a"] / 4), THREE, metric="auc")
    assert result.data["auc"].tolist() == [0.25, 0.5, 0.75]
    assert (result.best_params, said) == ({"a": 3}, "")


@pytest.mark.parametrize(
    "returned",
    [
        ({"val_loss": [1.0], "f1": [np.array([0.25, 0.75])]}, None),
        {"history": {"val_loss": [1.0], "f1": [np.array([0.25, 0.75])]}},
        {"val_loss": 1.0, "f1": np.array([0.25, 0.75]), "predictions": np.ones(3)},
        {"metrics": {"val_loss": 1.0, "f1": np.array([0.25, 0.75])}},
    ],
)
def test_a_score_for_each_class_gives_their_mean_and_a_column_each(returned):
    (trial,) = records(quick_scan(lambda *call: returned, {"a": [1]}))
    assert trial.metrics == {"val_loss": 1, "f1": 0.5, "f1_0": 0.25, "f1_1": 0.75}


def test_the_columns_of_classes_give_way_to_a_metric_of_that_name():
    returned = {"val_loss": [1.0], "f1": [np.array([0.25, 0.75])], "f1_1": [0.1]}, None
    (trial,) = records(quick_scan(lambda *call: returned, {"a": [1]}))
    by_class = {"f1_class_0": 0.25, "f1_class_1": 0.75}
    assert trial.metrics == {"val_loss": 1, "f1": 0.5, "f1_1": 0.1, **by_class}


@pytest.mark.parametrize(
    ("read", "unread"),
    [
        (lambda params: params["a"] + len(params), ["b"]),
        (lambda params: params.get("b") + ("a" in params), ["a"]),
        (lambda params: (lambda a, b: a)(**params), []),
        (lambda params: params.copy()["a"], []),
        (lambda params: ({"c": 1} | params)["a"], []),
        (lambda params: len(json.dumps(params)), []),
        (lambda params: pickle.loads(pickle.dumps(params))["a"], []),
    ],
)
def test_a_parameter_is_unread_only_if_the_function_cannot_have_seen_it(read, unread):
    (trial,) = records(quick_scan(lambda *call: {"val_loss": read(call[-1])}, {"a": [1], "b": [2]}))
    assert trial.unread == unread


def test_optunas_exception_prunes_the_trial_for_good():
    def model(*call):
        if call[-1]["a"] == 2:
            raise optuna.TrialPruned("too slow")
        return formula(*call)

    assert quick_scan(model, THREE).data["status"].tolist() == ["completed", "pruned", "completed"]
    again = quick_scan(model, THREE, retry=True)
    assert again.details["reused"] == 3
    assert "too slow" in records(again)[1].error


@pytest.mark.parametrize("shows_the_cause", [True, False])
def test_a_full_disk_under_the_users_checkpoint_is_no_failed_trial(shows_the_cause):
    def model(*call):
        if call[-1]["a"] == 2 and shows_the_cause:
            raise ValueError("cannot close") from OSError(errno.ENOSPC, "No space left on device")
        if call[-1]["a"] == 2:  # As HDF5 words it.
            raise RuntimeError("Can't decrement id ref count (file write failed: errno = 28, ...)")
        return formula(*call)

    with pytest.raises(TpuMagicError, match="Free some space"):
        quick_scan(model, THREE)
    assert tpu_magic.load("quick").data["status"].tolist() == ["completed"]


def test_each_trial_has_its_number_and_a_folder_inside_the_run():
    def model(*call):
        trial = tpu_magic.trial()
        (trial.folder / "note").write_text(f"{call[-1]['a']}")
        return {"val_loss": 1, "place": 100 * trial.number + 10 * trial.fold + trial.repeat}

    result = quick_scan(model, THREE)
    assert result.data["place"].tolist() == [0, 100, 200]
    assert sorted(path.read_text() for path in result.path.rglob("note")) == ["1", "2", "3"]


def test_outside_a_scan_the_trial_is_a_harmless_stand_in(tmp_path):
    trial = tpu_magic.trial()
    trial.report(0.5, step=1)
    (trial.folder / "note").write_text("by hand")
    assert (trial.number, trial.fold, trial.repeat) == (0, 0, 0)
    assert (tpu_magic.trial().folder / "note").read_text() == "by hand"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("value", "step"), [("high", 1), ([1, 2], 1), (0.5, -1), (0.5, 1.5)])
def test_a_bad_report_shows_a_good_one(value, step):
    with pytest.raises(TpuMagicError, match=r"report\(0.93, step=4\)"):
        tpu_magic.trial().report(value, step)


def test_a_reported_score_prunes_the_function_where_it_stands():
    def model(*call):
        for step in range(5):
            tpu_magic.trial().report(call[-1]["a"] * step, step)
        return {"val_loss": 4 * call[-1]["a"]}

    result = quick_scan(model, THREE, prune=optuna.pruners.ThresholdPruner(upper=5))
    assert result.data["status"].tolist() == ["completed", "pruned", "pruned"]
    assert result.data["val_loss"].tolist() == [4, 6, 6]
    assert records(result)[2].reported == [[0, 0], [1, 3], [2, 6]]


def interrupt_the_collector():
    gc.callbacks.append(lambda phase, _: phase == "stop" and signal.raise_signal(signal.SIGINT))
    try:
        gc.collect(0)
    finally:
        gc.callbacks.pop()


def interrupt_the_collector_and_work_on():
    interrupt_the_collector()
    for _ in range(6000):
        time.sleep(0.01)
    pytest.fail("The interrupt did not come again.")


def interrupt_and_catch_it():
    with suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    "lose", [interrupt_the_collector, interrupt_the_collector_and_work_on, interrupt_and_catch_it]
)
def test_a_lost_interrupt_still_ends_the_scan(lose, capsys):
    def model(*call):
        if call[-1]["a"] == 2:
            lose()
        return formula(*call)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            quick_scan(model, THREE)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(tpu_magic.load("quick").data) == 1
    assert "Exception ignored" not in capsys.readouterr().err
    assert len(quick_scan(name="next").data) == 6
