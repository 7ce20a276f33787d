"""Runs that the released versions stored go on where they stopped."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.identities import cell, header_of, identity_of

import tpu_magic
from tpu_magic import storage
from tpu_magic.common.notices import recording
from tpu_magic.identity.fingerprint import digest_of

FIXTURES = Path(__file__).parent / "fixtures"
pytestmark = [
    pytest.mark.usefixtures("runtime"),
    pytest.mark.skipif(sys.version_info[:2] != (3, 13), reason="Code is compared as bytecode."),
]


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURES / "released", tmp_path / "released") / "run-001"


def run_all(*edit):
    source = (FIXTURES / "notebook.py").read_text()
    namespace = {"__name__": "__main__"}
    exec(source.replace(*edit) if edit else source, namespace)
    with recording() as notices:
        return namespace["scan"]("."), "\n".join(notices)


def test_every_trial_is_reused_and_the_blind_spot_is_named(run):
    header = (run / "run.json").read_bytes()
    result, said = run_all()
    assert (result.path, result.details["reused"], len(result.data)) == (run, 3, 3)
    assert "did not look into `base`" in said
    assert (run / "run.json").read_bytes() == header
    assert len(storage.read_run(run).samples) == 1  # A new one would mean that a key has changed.


@pytest.mark.once
def test_a_lost_trial_gets_the_seed_and_the_rows_that_it_had(run):
    lines = (run / "journal.jsonl").read_text().splitlines(keepends=True)
    last = max(i for i, line in enumerate(lines) if json.loads(line)["kind"] == "trial")
    (run / "journal.jsonl").write_text("".join(lines[:last]))
    result, _ = run_all()
    assert result.details["reused"] == 2
    for name in ("draw", "rows"):
        assert result.data[name].iloc[-1] == json.loads(lines[last])["metrics"][name]


@pytest.mark.once
def test_once_it_is_resumed_an_edit_in_its_blind_spot_is_noticed(run):
    run_all()
    result, said = run_all("Dense(2, trainable", "Dense(2, 'relu', trainable")
    assert (result.path.name, result.details["reused"]) == ("run-002", 0)
    assert "`base` changed" in said


def test_the_keys_of_values_are_those_that_it_stored():
    import keras

    values = [0.1, "relu", [64, (1, None)], {"a": {2}}, np.arange(6.0).reshape(2, 3).T]
    values += [np.array(["a"], dtype=object), pd.DataFrame({"a": [1]}), keras.optimizers.Adam]
    values += [keras.layers.LeakyReLU(0.1), keras.callbacks.EarlyStopping(min_delta=0.1)]
    values += [keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]), np.zeros((0, 2))]
    assert " ".join(digest_of(value)[:6] for value in values) == (
        "c7b6e1 559131 2c3b11 3d19fb 46120e bfbd4c f7ee12 cb9115 8de4e4 cc6729 0ddd7e 044372"
    )


def test_every_kind_of_value_has_the_digests_that_the_releases_stored():
    stored = json.loads((FIXTURES / "many_kinds.json").read_text())
    names = cell((FIXTURES / "many_kinds.py").read_text())
    identity = identity_of(names)
    assert identity.parts() == stored["rules 2"]
    first = identity.parts(replace(header_of(identity), rules=1))
    assert {name: first.get(name) for name in stored["rules 1"]} == stored["rules 1"]
    assert [digest_of(value) for value in names["params"]["value"]] == stored["keys"]


def copy_of(name, folder):
    """A stored run, and the function of its notebook that scans into it."""
    run = shutil.copytree(FIXTURES / name, folder / name) / "run-001"
    return run, cell((FIXTURES / f"notebook_{name}.py").read_text())["scan"]


@pytest.fixture
def with_folds(tmp_path):
    """Of the second release."""
    return copy_of("with_folds", tmp_path)


def test_folds_and_a_confirmation_open_and_are_reused(with_folds):
    run, scan = with_folds
    stored = storage.read_run(run).evaluations
    assert len(tpu_magic.load(run).folds) == 4
    result = scan(".", [0.05, 0.2], confirm=2)
    assert (result.path, result.details["reused"], result.best_params) == (run, 2, {"rate": 0.2})
    assert result.data["val_loss"].tolist() == pytest.approx([0.367192, 0.025092], 1e-4)
    assert result.confirmation["mean"].tolist() == pytest.approx([0.016784, 0.326979], 1e-4)
    assert storage.read_run(run).evaluations == stored
    assert result.best_model()(np.ones((1, 3))).shape == (1, 1)


@pytest.mark.once
def test_an_interrupted_fold_goes_on_to_the_scores_that_the_release_would_have_had(with_folds):
    run, scan = with_folds
    with recording() as notices:
        result = scan(".", [0.05, 0.2, 0.5])
    assert (result.path, result.details["reused"]) == (run, 2)
    assert "Trial 2 goes on after epoch 2." in notices
    # Its function loads a checkpoint that was written before the interrupt.
    last = result.folds.iloc[-1]
    assert (last["loss"], last["val_loss"]) == pytest.approx((0.010204, 0.000361), abs=1e-6)


@pytest.fixture
def with_refit(tmp_path):
    """Of the third release."""
    return copy_of("with_refit", tmp_path)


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
