"""Running a scan again does only what is missing, and never mixes the results of different code."""

import errno
import random
import shutil

import numpy as np
import pytest
from support.scans import (
    GRID,
    Calls,
    X,
    Y,
    disk_that_holds,
    formula,
    noticing,
    points,
    quick_scan,
    snapshot,
)

import tpu_magic
from tpu_magic import TpuMagicError
from tpu_magic.common.notices import recording
from tpu_magic.common.process import process_state
from tpu_magic.storage import disk

pytestmark = [pytest.mark.usefixtures("runtime"), pytest.mark.once]
WIDE = {"a": list(range(10)), "b": list(range(10))}
CELL = """
SCALE = 2
seen, count = [], 0
def helper(a):
    return a * SCALE
def model(x_train, y_train, x_val, y_val, params):
    global count
    count += 1
    seen.append(len(seen))
    return {"val_loss": helper(params["a"])}
"""


def cell(source=CELL):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace


def interrupted(calls, at, **options):
    calls.faults[at] = KeyboardInterrupt()
    with recording() as notices, pytest.raises(KeyboardInterrupt):
        quick_scan(calls, **options)
    return "\n".join(notices)


@pytest.mark.parametrize("method", ["uniform_mersenne", "uniform_crypto"])
def test_without_a_seed_the_split_and_the_sample_stay(method):
    calls, options = Calls(), {"params": WIDE, "round_limit": 6, "random_method": method}
    said = interrupted(calls, at=4, **options)
    assert "3 finished trials kept. Run the cell again" in said
    assert "tpu_magic.load(" in said
    assert len(tpu_magic.load("quick").data) == 3

    result, said = noticing(calls, **options)
    assert "Reusing 3 finished trials" in said
    assert calls.params[4] == calls.params[3]
    assert len(calls.params) == 7
    assert len(set(points(result))) == 6
    np.testing.assert_equal(calls.data[-1], calls.data[0])


def test_scores_do_not_depend_on_interruptions_or_order():
    def noisy(*call):
        return {"val_loss": random.random() + np.random.rand()}

    whole = quick_scan(noisy, seed=1, name="whole").data
    quick_scan(noisy, {"a": [3], "b": [20]}, seed=1)
    pieced = quick_scan(noisy, seed=1).data.sort_values(["a", "b"])
    assert pieced["val_loss"].tolist() == whole["val_loss"].tolist()
    assert whole["val_loss"].nunique() == 6


def test_the_users_random_state_is_left_alone():
    before = random.getstate(), np.random.get_state()[1].tolist()
    quick_scan(lambda *call: {"val_loss": random.random() + np.random.rand()})
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_added_values_and_higher_limits_run_only_what_is_new():
    calls = Calls()
    quick_scan(calls, round_limit=2)
    assert len(quick_scan(calls, round_limit=5).data) == len(calls.params) == 5
    result = quick_scan(calls, {"b": [20, 10], "a": [0, 1, 2, 3]})
    assert len(set(points(result))) == len(result.data) == len(calls.params) == 8


def test_a_limit_counts_the_stored_trials():
    calls = Calls()
    quick_scan(calls, WIDE, round_limit=5)
    result, said = noticing(calls, WIDE | {"a": list(range(20))}, round_limit=5)
    assert len(result.data) == len(calls.params) == 5
    assert "Raise the limit" in said


def test_removed_values_leave_the_result_but_not_the_disk():
    calls = Calls()
    quick_scan(calls)
    result, said = noticing(calls, {"a": [3, 4], "b": [10]})
    assert points(result) == points(tpu_magic.load("quick")) == [(3, 10), (4, 10)]
    assert "leaves out 5 stored trials" in said
    assert len(quick_scan(calls).data) == 6
    assert len(calls.params) == 7


def test_an_edited_function_among_the_values_is_a_new_value():
    def scan_with(body):
        params = {"f": [abs, cell(f"f = lambda a: {body}")["f"]]}
        return quick_scan(lambda *call: {"val_loss": call[4]["f"](-1)}, params)

    assert scan_with("a + 5").data["val_loss"].tolist() == [1, 4]
    assert scan_with("a + 5").details["reused"] == 2
    assert scan_with("a + 6").data["val_loss"].tolist() == [1, 5]


def test_comments_and_what_the_trials_themselves_change_do_not_count():
    notebook = cell()
    for _ in range(2):
        quick_scan(notebook["model"])
    assert notebook["count"] == 6
    commented = cell(CELL.replace("    count += 1", "    # One more.\n\n    count += 1"))
    assert quick_scan(commented["model"]).details["reused"] == 6


@pytest.mark.parametrize(
    ("edit", "options", "change"),
    [
        (('params["a"]', 'params["b"]'), {}, "the model function"),
        (("a * SCALE", "a + SCALE"), {}, "`helper`"),
        (("SCALE = 2", "SCALE = 3"), {}, "`SCALE`"),
        ((), {"x": X + 1, "y": -Y}, "the data x and the data y"),
        ((), {"val_split": 0.5}, "the option val_split"),
        ((), {"seed": 3}, "the seed"),
        ((), {"keep": "best"}, "the epoch to keep"),
        ((), {"params": GRID | {"c": [1]}}, "the parameters' names"),
    ],
)
def test_a_change_starts_a_run_beside_the_old_one(edit, options, change):
    old = quick_scan(cell()["model"])
    stored = snapshot(old.path)
    new, said = noticing(cell(CELL.replace(*edit) if edit else CELL)["model"], **options)
    assert f": {change} changed." in said
    assert (new.path.name, new.details["reused"]) == ("run-002", 0)
    assert snapshot(old.path) == stored
    assert tpu_magic.load("quick").path == new.path
    assert quick_scan(cell()["model"]).path == old.path


def test_fresh_forces_a_new_run_which_is_then_resumed():
    paths = [quick_scan(fresh=fresh).path.name for fresh in (False, True, False)]
    assert paths == ["run-001", "run-002", "run-002"]


def test_a_run_moves_to_another_folder(tmp_path):
    quick_scan(round_limit=2, directory="old")
    shutil.move("old", "My Drive")
    result = quick_scan(directory=tmp_path / "My Drive")
    assert result.details["reused"] == 2
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


def test_a_second_writer_is_refused_while_a_reader_is_not():
    def model(*arguments):
        with pytest.raises(TpuMagicError, match="Another scan"):
            quick_scan(model, {"a": [1, 2]})
        return {"val_loss": len(tpu_magic.load("quick").data)}

    assert quick_scan(model, {"a": [1, 2]}).data["val_loss"].tolist() == [0, 1]


@pytest.mark.parametrize("size", [100, 1500, 2000, 2700])
def test_a_full_disk_loses_only_the_trial_in_flight(size):
    calls = Calls()
    with pytest.raises(TpuMagicError, match="cannot write to disk"), disk_that_holds(size):
        quick_scan(calls)
    result = quick_scan(calls)
    assert points(result) == points(tpu_magic.load("quick")) == points(quick_scan(name="whole"))
    assert len(calls.params) <= 7


def test_a_counter_that_a_full_disk_could_not_record_starts_no_new_run():
    notebook = cell()
    quick_scan(notebook["model"], round_limit=1)
    room = (tpu_magic.load("quick").path / "journal.jsonl").stat().st_size + 1500
    with pytest.raises(TpuMagicError, match="disk"), disk_that_holds(room):
        quick_scan(notebook["model"])
    assert notebook["count"] > 1
    assert quick_scan(notebook["model"]).path.name == "run-001"


def test_a_full_disk_in_the_model_function_is_not_the_trials_fault():
    calls = Calls()
    calls.faults[2] = OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(TpuMagicError, match=r"No space left on device.*Free some space"):
        quick_scan(calls)
    assert set(quick_scan(calls).data["status"]) == {"completed"}


def test_colab_says_once_that_its_disk_dies(monkeypatch, tmp_path):
    monkeypatch.setitem(process_state(), "said", set())
    assert "Colab erases" not in noticing()[1]
    monkeypatch.setenv("COLAB_RELEASE_TAG", "release")
    mounts = tmp_path / "mounts"
    mounts.write_text(
        f"overlay / overlay rw 0 0\ndrive {tmp_path}/my\\040drive fuse.drive rw 0 0\n"
    )
    monkeypatch.setattr(disk, "_MOUNTS", mounts)
    assert "Colab erases" not in noticing(directory="my drive/scans")[1]
    assert "Colab erases" in noticing()[1]
    assert "Colab erases" not in noticing()[1]


def test_a_failure_is_a_row_and_the_others_run():
    calls = Calls()
    calls.faults = {1: ValueError("bad shape"), 3: MemoryError("RESOURCE_EXHAUSTED")}
    result, said = noticing(calls)
    assert result.data["status"].tolist() == ["failed", "completed"] * 2 + ["completed"] * 2
    assert result.data["error"].tolist()[:2] == ["ValueError: bad shape", None]
    assert "raise fault" in (result.path / "journal.jsonl").read_text()
    assert result.best_params == {"a": 2, "b": 20}
    assert "2 of 6 trials failed" in said

    quick_scan(calls)
    assert len(calls.params) == 6
    for result in quick_scan(calls, retry=True), tpu_magic.load("quick"):
        assert points(result) == [(a, b) for a in GRID["a"] for b in GRID["b"]]
        assert set(result.data["status"]) == {"completed"}
    assert len(calls.params) == 8


@pytest.mark.parametrize("limit", [1, 2, 6])
def test_if_the_first_trials_all_fail_the_original_error_is_raised(limit):
    calls = Calls()
    first = calls.faults[1] = ImportError("No module named 'tensorflow'")
    calls.faults |= {number: ValueError() for number in range(2, min(limit, 3) + 1)}
    unlike = {"a": list(range(6))}  # After failures that share a value, a scan looks further.
    with pytest.raises(ImportError) as raised:
        quick_scan(calls, unlike, round_limit=limit)
    assert raised.value is first
    assert len(calls.params) == min(limit, 3)
    # With the cause gone, the same cell needs no `retry`.
    statuses = quick_scan(calls, unlike, round_limit=limit).data["status"]
    assert statuses.tolist() == ["completed"] * limit


@pytest.mark.parametrize("returned", [None, ({}, None), ("model", "history")])
def test_a_wrong_return_says_what_to_return(returned):
    with pytest.raises(TpuMagicError, match="The model function returned"):
        quick_scan(lambda *call: returned)


def test_a_function_that_changes_its_params_changes_no_record():
    def model(*arguments):
        returned = formula(*arguments)
        arguments[4].pop("a")
        arguments[4]["layers"].append(1)
        return returned

    result = quick_scan(model, {"a": [1, 2], "layers": [[8]]})
    assert points(result, ["a", "layers"]) == [(1, [8]), (2, [8])]
