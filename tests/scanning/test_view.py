"""What the explorer is told of real scans, as they run and after `load`."""

import json
import re

import pytest
from optuna.distributions import FloatDistribution
from support.scans import Calls, formula, quick_scan

import tpu_magic

pytestmark = pytest.mark.once


def page_of(result, folder):
    result.to_html(folder / "scan.html")
    text = (folder / "scan.html").read_text(encoding="utf-8")
    return json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])


def test_a_loaded_run_says_that_it_was_interrupted():
    calls = Calls()
    calls.faults[3] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        quick_scan(calls, together=1)
    assert "Unfinished, with 4 trials not run" in repr(tpu_magic.load("quick"))
    quick_scan(calls, together=1)
    assert "not run" not in repr(tpu_magic.load("quick"))


def test_a_scan_that_an_error_ended_says_so_after_load_too_until_it_goes_on(capsys):
    calls = Calls()
    calls.faults = dict.fromkeys(range(1, 7), KeyError("units"))
    with pytest.raises(KeyError):
        quick_scan(calls, {"a": range(6)}, together=1, disable_progress_bar=False)
    for text in capsys.readouterr().out, repr(tpu_magic.load("quick")):
        said = [line for line in text.splitlines() if "not run" in line]
        assert said == ["An error (KeyError) stopped the scan, with 3 trials not run."]
    calls.faults.clear()
    assert "not run" not in repr(quick_scan(calls, {"a": range(6)}, together=1))


def test_folds_source_and_a_confirmation_by_row_reach_the_page_after_load_too(tmp_path):
    quick_scan(cv=2)
    result = quick_scan(params={"a": [2, 3], "b": [10, 20]}, cv=2, confirm=2)  # Rows move up.
    for each in (result, tpu_magic.load(result.path)):
        page = page_of(each, tmp_path)
        finalists = page["about"]["confirmation"]["finalists"]
        assert [line["number"] for line in finalists] == each.confirmation["trial"].tolist()
        assert f"Trial {each.data.val_loss.idxmin()} wins" in repr(each)
        assert [len(row["folds"]) for row in page["rows"]] == [2] * 4
        assert formula.__doc__ in page["about"]["source"]


def test_the_space_and_next_params_survive_storage(tmp_path):
    params = {"a": FloatDistribution(0.5, 3, log=True), "b": (0, 40, 4), "c": range(2)}
    result = tpu_magic.load(quick_scan(params=params, search="random", round_limit=3).path)
    about = page_of(result, tmp_path)["about"]
    (space,) = map(dict, about["space"])
    assert (space["a"]["low"], space["a"]["high"], space["a"]["log"]) == (0.5, 3, True)
    assert [number for _, _, number in space["b"]["levels"]] == [0, 10, 20, 30]
    assert eval(about["advice"]["next"]["text"], {}) == result.next_params == params


def test_a_healthy_scan_prints_its_summary_once_and_nothing_on_stderr(capsys):
    quick_scan(cv=2, confirm=2, disable_progress_bar=False)
    printed = capsys.readouterr()
    assert printed.out.count("wins with") == printed.out.count("saved in") == 1
    assert printed.err == ""
