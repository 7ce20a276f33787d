"""Stored experiments with folds, of both formats, and the page that describes their records."""

import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import optuna
import pytest
from support.old_runs import as_format_1
from support.scans import quick_scan

import tpu_magic
from tpu_magic import TpuMagicError, TpuMagicWarning, storage
from tpu_magic.storage.records import KINDS, Header

pytestmark = pytest.mark.once

EXPERIMENT = Path(__file__).parent / "fixtures" / "format-1-folds"
FINISHED, INTERRUPTED = EXPERIMENT / "run-001", EXPERIMENT / "run-002"


def test_every_field_is_in_the_docs():
    page = (Path(__file__).parents[2] / "docs" / "run-format.md").read_text()
    documented = set(re.findall(r"`(\w+)`", page))
    assert KINDS.keys() <= documented
    for record in (Header, *KINDS.values()):
        assert {field.name for field in fields(record)} <= documented


def test_format_2_opens(runtime):
    result = tpu_magic.load(EXPERIMENT.with_name("format-2"))
    assert storage.read_header(result.path).format == 2
    assert result.data["status"].tolist() == ["completed", "failed"]
    assert result.folds["val_loss"][:2].tolist() == pytest.approx([0.184053, 0.228353], 1e-4)
    assert result.data["val_loss"][0] == result.folds["val_loss"][:2].mean()
    np.testing.assert_allclose(result.load_model(0)(np.ones((1, 3))), [[-0.867720]], 1e-4)
    np.testing.assert_allclose(result.best_model()(np.ones((1, 3))), [[-1.262763]], 1e-4)


def test_folds_and_the_confirmation_open(runtime):
    with pytest.warns(TpuMagicWarning, match="also holds 1 trial"):
        result = tpu_magic.load(FINISHED)
    assert result.data["val_loss"].tolist() == pytest.approx([1.380527, 0.071636], 1e-5)
    assert result.data["val_loss_std"].tolist() == pytest.approx([0.693812, 0.050725], 1e-5)
    assert result.data["models"].isna().tolist() == [True, False]
    assert result.folds["val_loss"][2:].tolist() == pytest.approx([0.035768, 0.107504], 1e-4)
    assert result.confirmation[["trial", "evaluations", "tied"]].values.tolist() == [
        [1, 20, True],
        [0, 20, True],  # Stored as worse, by a test that took the splits for independent.
    ]
    assert result.round_times["end"][0] == "2026-12-25T14:09:41+00:00"
    assert result.best_params == {"rate": 0.3, "models": 2}
    np.testing.assert_allclose(result.best_model()(np.ones((1, 2))), [[1.808383]], 1e-5)
    with pytest.raises(TpuMagicError, match="`keep_models=1`"):
        result.ensemble(2)


def test_the_reasons_for_stopping_are_found_in_format_1(runtime):
    def function(*call):
        if call[4]["a"] == 1:
            raise optuna.TrialPruned
        return {"val_loss": 0.5}

    path = quick_scan(function, {"a": [1, 2, 3]}, performance_target=["val_loss", 1, True]).path
    as_format_1(path, "pruned_by", "stopped_by")
    run = storage.read_run(path)
    assert [trial.pruned_by for trial in run.trials.values()] == ["function", None]
    assert run.session.stopped_by == "performance_target"


def test_what_no_table_shows_is_read_too():
    run = storage.read_run(FINISHED)
    assert (run.header.is_resumable, run.session.ignored) == (False, ["note"])
    assert run.header.source.startswith("def model(")
    assert run.session.branches == [{"rate": [0.1]}, {"rate": [0.3], "models": [2]}]
    evaluation = run.trials[2].evaluations[0]
    assert evaluation.reported == [[0, evaluation.metrics["val_loss"]]]
    assert [len(curve["loss"]) for curve in evaluation.curves] == [2, 2]


def test_an_interrupted_trial_has_its_first_fold_and_its_progress():
    run = storage.read_run(INTERRUPTED)
    assert (run.trials, run.started[0].params) == ({}, {"rate": 0.1})
    assert list(run.evaluations) == [(0, "search", (0, 0))]
    (file,) = INTERRUPTED.glob("progress/*/fit-0.npz")
    with np.load(file, allow_pickle=False) as archive:
        assert b"val_loss" in archive["index"].tobytes()
    assert tpu_magic.load(EXPERIMENT).folds.empty
