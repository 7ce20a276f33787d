"""The table of an experiment's runs."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from support.scans import GRID, X, quick_scan, snapshot

import tpu_magic
from tpu_magic import TpuMagicError, TpuMagicWarning

pytestmark = [pytest.mark.usefixtures("runtime"), pytest.mark.once]
RELEASED = Path(__file__).parents[1] / "identity" / "fixtures" / "released"


def test_each_run_has_its_best_score_and_what_changed(tmp_path):
    first = quick_scan()
    quick_scan(params=GRID | {"b": [20]}, x=X + 1, metric="val_accuracy")
    quick_scan(params=GRID | {"a": [1]}, x=X + 1, fresh=True)
    stored = snapshot(tmp_path)
    table = tpu_magic.runs("quick")
    assert " ".join(table) == "run created trials metric best changed megabytes"
    assert table[["run", "trials", "metric", "best", "changed"]].to_numpy().tolist() == [
        ["run-001", 6, "val_loss", 0.1, ""],
        ["run-002", 3, "val_accuracy", 1 / 1.2, "the data x"],
        ["run-003", 2, "val_loss", 1.1, "nothing"],
    ]
    size = sum(map(len, snapshot(first.path).values()))
    assert table["megabytes"][0] == pytest.approx(size / 1e6, abs=0.001)
    assert (pd.Timestamp.now("UTC") - table["created"]).max() < pd.Timedelta("1h")
    pd.testing.assert_frame_equal(tpu_magic.runs(first.path), table)
    assert snapshot(tmp_path) == stored


def test_an_old_run_is_listed_and_a_damaged_one_hides_no_other():
    shutil.copytree(RELEASED, "quick")
    quick_scan()
    (quick_scan(fresh=True).path / "run.json").write_text("{")
    with pytest.warns(TpuMagicWarning, match="run-003 is damaged"):
        table = tpu_magic.runs("quick")
    assert table["trials"].tolist() == [3, 6, pd.NA]
    assert table["changed"][1].startswith("the version of")


@pytest.mark.parametrize(("path", "words"), [("nowhere", "does not exist"), (3, "`path` is 3")])
def test_a_bad_path(path, words):
    with pytest.raises(TpuMagicError, match=words):
        tpu_magic.runs(path)
