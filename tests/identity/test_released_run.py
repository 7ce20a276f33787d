"""Runs of every release open whole. The last one's go on, and older ones get a new run."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.identities import cell
from support.scans import snapshot

import tpu_magic
from tpu_magic import storage
from tpu_magic.common.notices import recording
from tpu_magic.identity.fingerprint import digest_of

FIXTURES = Path(__file__).parent / "fixtures"
ONES = np.ones((1, 3), "float32")
pytestmark = [
    pytest.mark.usefixtures("runtime"),
    pytest.mark.skipif(sys.version_info[:2] != (3, 13), reason="Code is compared as bytecode."),
]


def copy_of(name, folder):
    """A stored run, and the names of the notebook that scans into it."""
    run = shutil.copytree(FIXTURES / name, folder / name) / "run-001"
    notebook = "notebook.py" if name == "released" else f"notebook_{name}.py"
    return run, cell((FIXTURES / notebook).read_text())


def test_the_keys_of_values_are_those_that_it_stored():
    import keras

    values = [0.1, "relu", [64, (1, None)], {"a": {2}}, np.arange(6.0).reshape(2, 3).T]
    values += [np.array(["a"], dtype=object), pd.DataFrame({"a": [1]}), keras.optimizers.Adam]
    values += [keras.layers.LeakyReLU(0.1), keras.callbacks.EarlyStopping(min_delta=0.1)]
    values += [np.zeros((0, 2))]
    assert " ".join(digest_of(value)[:6] for value in values) == (
        "c7b6e1 559131 2c3b11 3d19fb 46120e bfbd4c f7ee12 cb9115 8de4e4 cc6729 044372"
    )


def test_closures_and_objects_have_the_keys_that_the_releases_stored():
    """The other values are streams, models and the like, whose keys now cover more."""
    stored = json.loads((FIXTURES / "many_kinds.json").read_text())
    names = cell((FIXTURES / "many_kinds.py").read_text())
    assert [digest_of(value) for value in names["params"]["value"][:4]] == stored["keys"][:4]


def test_a_run_of_the_first_release_opens(tmp_path):
    run, names = copy_of("released", tmp_path)
    result = tpu_magic.load(run)
    lines = map(json.loads, (run / "journal.jsonl").read_text().splitlines())
    stored = [line for line in lines if line["kind"] == "trial"]
    assert result.data["val_loss"].tolist() == [trial["metrics"]["val_loss"] for trial in stored]
    assert result.round_history == [trial["history"] for trial in stored]
    rows = np.random.default_rng(result.details["seed"]).permutation(32)[22:]
    errors = np.ravel(result.load_model(0)(names["x"].to_numpy()[rows])) - names["y"][rows]
    assert np.mean(errors**2) == pytest.approx(result.data["val_loss"][0], 1e-4)


def test_a_run_of_the_second_release_opens():
    result = tpu_magic.load(FIXTURES / "with_folds")
    assert (len(result.folds), result.best_params) == (4, {"rate": 0.2})
    assert result.data["val_loss"].tolist() == pytest.approx([0.367192, 0.025092], 1e-4)
    assert result.confirmation["mean"].tolist() == pytest.approx([0.016784, 0.326979], 1e-4)
    assert [len(history["val_loss"]) for history in result.round_history] == [4, 4]
    np.testing.assert_allclose(result.best_model()(ONES), [[-1.406636]], 1e-4)


@pytest.mark.once
def test_a_run_of_the_second_release_gets_a_new_one_beside_it(tmp_path):
    run, names = copy_of("with_folds", tmp_path)
    before = snapshot(run)
    with recording() as notices:
        result = names["scan"](".", [0.05], ignore_changes=True)
    assert (result.path.name, result.details["reused"]) == ("run-002", 0)
    assert "cannot go on" in " ".join(notices)
    assert snapshot(run) == before


def test_an_unfinished_run_of_the_last_release_ends_as_that_release_ended_it(tmp_path):
    run, names = copy_of("unfinished", tmp_path)
    rates, journal = [0.05, -1, 0.2, 0.1], (run / "journal.jsonl").read_bytes()
    assert tpu_magic.load(run).data["status"].tolist() == ["completed", "failed", "completed"]
    with recording() as notices:
        assert names["scan"](".", [0.05]).path.name == "run-002"
    assert "`ignore_changes=True`" in " ".join(notices)
    shutil.rmtree(run.with_name("run-002"))

    resumed = names["scan"](".", rates, ignore_changes=True, refit=True)
    assert (resumed.path, resumed.details["reused"]) == (run, 3)
    assert (run / "journal.jsonl").read_bytes().startswith(journal)
    for result in resumed, tpu_magic.load(run), names["scan"](".", rates, refit=True):
        assert (result.path, result.best_params) == (run, {"rate": 0.2})
        assert result.data["draw"][3] == 0.8436670024766695  # The new trial's seed.
        assert result.data["val_loss"][3] == pytest.approx(0.01243706, 1e-3)
        np.testing.assert_allclose(result.load_model(0)(ONES), [[-0.9788033]], 1e-4)
        np.testing.assert_allclose(result.best_model()(ONES), [[-1.5622171]], 1e-3)


@pytest.fixture
def with_refit(tmp_path):
    run, names = copy_of("with_refit", tmp_path)
    return run, partial(names["scan"], ignore_changes=True)


def test_a_refit_and_models_in_parts_open_and_are_reused(with_refit):
    run, scan = with_refit
    stored = storage.read_run(run)
    for result in (tpu_magic.load(run), scan(".", [0.02, 0.1, 0.3])):
        assert (result.path, result.best_params) == (run, {"rate": 0.02})
        assert result.data["val_loss"].tolist() == pytest.approx([1.05023, 1.10362, 1.11993], 1e-4)
        assert result.data["weight_count"].tolist() == [26] * 3
        assert result.confirmation["high"].tolist() == pytest.approx([1.337189, 1.371269], 1e-4)
        np.testing.assert_allclose(result.best_model()(np.ones((1, 3))), [[-0.419464]], 1e-4)
    again = storage.read_run(run)
    assert again.evaluations == stored.evaluations


@pytest.mark.once
def test_a_new_trial_shares_the_frozen_weights_that_the_release_stored(with_refit):
    run, scan = with_refit
    packs = list(run.glob("models/frozen-*"))
    result = scan(".", [0.02, 0.1, 0.3, 0.5], confirm=None, refit=False)
    assert (result.details["reused"], set(result.data["status"])) == (3, {"completed"})
    assert list(run.glob("models/frozen-*")) == packs
