"""A run that the released version stored goes on where it stopped."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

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
