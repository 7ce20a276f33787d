"""The run folder under kills, edits, damage and rivals."""

import codecs
import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.scans import disk_that_holds, snapshot

import tpu_magic
from tpu_magic import TpuMagicError, storage
from tpu_magic.evaluation.runner import Outcome
from tpu_magic.identity.fingerprint import digest_of
from tpu_magic.scanning.keeping import ModelKeeper
from tpu_magic.storage import disk

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"
END = b'{"kind": "finished", "number": 0, "evaluations": []}\n'


def trial(number=9, model=None):
    """The records of a finished trial."""
    return (
        storage.TrialStart(number, {}, {}),
        storage.EvaluationRecord(number=number, metrics={"val_loss": 0.5}, model=model),
        storage.TrialEnd(number=number, evaluations=[[0, 0]]),
    )


def written(writer):
    """The name of a new model's file."""
    record, keeper = storage.EvaluationRecord(number=9), ModelKeeper(writer, writer.run.session)
    return keeper.store(record, Outcome(record, b"model")).model


@pytest.fixture
def run(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "lines" / "run-001"))


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def numbers(run):
    return list(storage.read_run(run).trials)


def test_format_1_opens_for_ever(runtime):
    import keras

    result = tpu_magic.load(FORMAT_1)
    assert result.data["status"].tolist() == ["completed", "completed", "failed", "diverged"]
    assert result.data["error"][2] == "ValueError: a negative rate"
    assert result.best_params == {
        "rate": 0.1,
        "optimizer": keras.optimizers.SGD,
        "shape": (1, 2),
        "penalty": None,
    }
    assert (result.metric, result.direction, result.details["seed"]) == ("val_loss", "min", 1)
    x = np.linspace(-1, 1, 8, dtype="float32")[:, None]
    loss = np.mean((keras.ops.convert_to_numpy(result.best_model()(x)) - 2 * x) ** 2)
    assert loss == pytest.approx(result.data["val_loss"][1], 1e-4)
    assert result.round_history[1]["val_loss"][-1] == result.data["val_loss"][1]


def test_format_1_digests_stay_the_same():
    """Otherwise an upgrade would run a stored scan's trials again."""
    import keras

    stored = storage.read_run(FORMAT_1)
    params = {"rate": 0.1, "optimizer": keras.optimizers.SGD, "shape": (1, 2), "penalty": None}
    assert {name: digest_of(value) for name, value in params.items()} == stored.trials[1].keys
    x = np.linspace(-1, 1, 8, dtype="float32")[:, None]
    assert digest_of(x) == stored.header.identity["data:x"]


@pytest.mark.once
class TestJournal:
    def test_a_cut_at_any_byte_loses_only_the_last_record(self, run):
        journal = run / "journal.jsonl"
        whole = journal.read_bytes()
        for size in [*range(0, len(whole), 37), len(whole) - 2, len(whole) - 1]:
            journal.write_bytes(whole[:size])
            finished = whole[: size + 1].split(b"\n")[:-1]
            expected = list(range(sum(b'"kind": "trial"' in line for line in finished)))
            assert numbers(run) == expected
            with storage.writing(run) as writer:
                writer.add(storage.read_run(FORMAT_1).session)
                writer.add(*trial())
            assert numbers(run) == [*expected, 9]

    def test_a_cut_anywhere_in_the_change_of_format_loses_no_earlier_trial(self, run):
        journal, header = run / "journal.jsonl", (run / "run.json").read_bytes()
        old = journal.read_bytes()
        with storage.writing(run) as writer:
            writer.add(*trial(8))
        whole = journal.read_bytes()
        assert whole.startswith(old + b'{"format": 2}\n')
        for size in [*range(len(old), len(old) + 16), *range(len(old), len(whole) - 1, 97)]:
            journal.write_bytes(whole[:size])
            with storage.writing(run) as writer:
                writer.add(*trial())
            assert numbers(run) == [0, 1, 2, 3, 9]
        assert (run / "run.json").read_bytes() == header

    @pytest.mark.parametrize(
        "change",
        [
            lambda text: text.replace(b"\n", b"\r\n"),
            lambda text: codecs.BOM_UTF8 + text,
            lambda text: text.replace(b"\n", b"\n\n"),
            lambda text: text + b"\0" * 300,
            lambda text: text.rstrip() + b"\0" * 300,
            lambda text: text + b"\0" * 300 + b'"pruner_notes": {}}\n',
            lambda text: text + b'{"kind": "tri\n',
            lambda text: text.replace(b'"epochs"', b'"later_field": 1, "epochs"'),
        ],
    )
    def test_harmless_changes(self, run, change):
        edit(run / "journal.jsonl", change)
        with storage.writing(run) as writer:
            writer.add(*trial())
        assert numbers(run) == [0, 1, 2, 3, 9]

    @pytest.mark.parametrize(
        ("name", "change", "message"),
        [
            ("run.json", lambda text: text[:50], "damaged .run.json"),
            ("run.json", lambda text: b"[]", "not a JSON object"),
            ("run.json", lambda text: text.replace(b'"format": 1', b'"format": 3'), "Upgrade"),
            ("journal.jsonl", lambda text: text + b'{"format": 3}\n', "Upgrade"),
            ("journal.jsonl", lambda text: text + b'{"kind": "other"}\n', "`kind` is 'other'"),
            ("journal.jsonl", lambda text: text.replace(b'"status"', b'"state"'), "line 2.*status"),
            ("run.json", lambda text: text.replace(b'"seed"', b'"sead"'), "`seed` is missing"),
            ("journal.jsonl", lambda text: text[5:], "line 1 is not JSON"),
            ("journal.jsonl", lambda text: text.rstrip() + b",\n", "line 5 is not JSON"),
            ("journal.jsonl", lambda text: text.replace(b'"diverged"', b"done"), "line 5 is not"),
            ("journal.jsonl", lambda text: text + b"[]\n", "line 6 is not JSON"),
            ("journal.jsonl", lambda text: text + b'{"format": 2}\n' + END, "line 7.*trial 0"),
            ("journal.jsonl", lambda text: b"garbage", "line 1 is not JSON"),
            ("journal.jsonl", lambda text: text.replace(b"\n", b""), "line 1 is not JSON"),
            ("journal.jsonl", lambda text: text.decode().encode("utf-16"), "UTF-8"),
            ("journal.jsonl", lambda text: text.replace(b'"failed"', b'"gone"'), "is 'gone'"),
            ("journal.jsonl", lambda text: text.replace(b'"epochs": 0', b'"epochs": "0"'), "line"),
            ("journal.jsonl", lambda text: text.replace(b"0.keras", b"../../x.keras"), "`model`"),
        ],
    )
    def test_damage_is_named_and_left_as_it_is(self, run, name, change, message):
        edit(run / name, change)
        before = snapshot(run)
        with pytest.raises(TpuMagicError, match=message):
            tpu_magic.load(run.parent)
        with pytest.raises(TpuMagicError, match=message), storage.writing(run):
            pass
        assert snapshot(run) == before

    def test_a_model_that_does_not_fit_on_the_disk_leaves_nothing(self, run, monkeypatch):
        def full(descriptor):
            raise OSError(errno.ENOSPC, "No space left on device")

        before = snapshot(run)
        monkeypatch.setattr(os, "fsync", full)
        with pytest.raises(TpuMagicError, match="Free some space"), storage.writing(run) as writer:
            writer.add(*trial(model=written(writer)))
        assert snapshot(run) == before

    def test_a_record_after_a_failed_write_has_a_line_of_its_own(self, run):
        with storage.writing(run) as writer:
            room = (run / "journal.jsonl").stat().st_size + 40
            with pytest.raises(TpuMagicError, match="cannot write"), disk_that_holds(room):
                writer.add(*trial(number=8))
            writer.add(*trial())
        assert numbers(run) == [0, 1, 2, 3, 9]

    def test_a_replaced_trial_does_not_overwrite_its_model(self, run):
        before = snapshot(run / "models")
        with storage.writing(run) as writer:
            writer.add(*trial(number=0, model=written(writer)))
        assert before.items() < snapshot(run / "models").items()

    def test_load_names_a_wrong_path(self, tmp_path):
        with pytest.raises(TpuMagicError, match="does not exist"):
            tpu_magic.load("nowhere")
        with pytest.raises(TpuMagicError, match="holds no run"):
            tpu_magic.load(tmp_path)

    def test_the_newest_run_is_found_by_number(self, run):
        run.rename(run.with_name("run-999"))
        newest = storage.create_run(run.parent, storage.read_header(FORMAT_1))
        result = tpu_magic.load(run.parent)
        assert (result.path, newest.name, len(result.data)) == (newest, "run-1000", 0)


WRITER = """
import itertools, pathlib, sys
from tpu_magic import storage
with storage.writing(pathlib.Path(sys.argv[1])) as writer:
    for number in itertools.count(max(writer.run.trials) + 1):
        writer.write_model_file(name := f"{number}.keras", b"m" * 50_000)
        history = {"loss": [0.5] * 3000}
        evaluation = storage.EvaluationRecord(number=number, history=history, model=name)
        writer.add(storage.TrialStart(number, {}, {}), evaluation)
        writer.add(storage.TrialEnd(number=number, evaluations=[[0, 0]]))
        print(number, flush=True)
"""


@pytest.mark.once
class TestWriters:
    def test_a_live_writer_is_refused_and_a_killed_one_loses_nothing_finished(self, run):
        # Without Keras's classes in the journal, the writers start in a fraction of the time.
        edit(run / "journal.jsonl", lambda text: text.replace(b'"keras.', b'"other.'))
        for pause in (0, 0.003, 0.011):
            command = [sys.executable, "-c", WRITER, run]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                try:
                    first = process.stdout.readline()
                    with pytest.raises(TpuMagicError, match=f"process {process.pid}"):
                        storage.writing(run).__enter__()
                    time.sleep(pause)
                finally:
                    process.kill()
                finished = int((first + process.stdout.read()).split()[-1])
            stored = storage.read_run(run)
            assert set(range(finished + 1)) <= stored.trials.keys()
            (last,) = stored.trials[max(stored.trials)].evaluations
            assert stored.model_path(last).stat().st_size == 50_000

    def test_a_writer_on_another_machine_is_alive_until_it_falls_silent(self, run):
        other = run / "writer-0123456789ab-7-99-abcd.lock"
        other.touch()
        with pytest.raises(TpuMagicError, match=r"another machine.*try again in \d+ s"):
            storage.writing(run).__enter__()
        os.utime(other, (0, time.time() - disk.SILENCE_SECONDS - 1))
        with storage.writing(run):
            assert not other.exists()

    def test_a_writer_keeps_its_file_fresh(self, run, monkeypatch):
        monkeypatch.setattr(disk, "HEARTBEAT_SECONDS", 0.01)
        with storage.writing(run):
            (own,) = run.glob("writer-*")
            os.utime(own, (0, 0))
            deadline = time.monotonic() + 60
            while own.stat().st_mtime == 0:
                assert time.monotonic() < deadline
        assert not own.exists()

    def test_a_writer_that_was_replaced_stops(self, run):
        with storage.writing(run) as writer:
            next(run.glob("writer-*")).unlink()
            with pytest.raises(TpuMagicError, match="took it over"):
                writer.add(*trial(model=written(writer)))
        assert numbers(run) == [0, 1, 2, 3]

    def test_a_writer_that_was_replaced_removes_no_model_of_the_next(self, run):
        with storage.writing(run) as first:
            keeper = ModelKeeper(first, first.run.session)
            next(run.glob("writer-*")).unlink()
            with storage.writing(run) as second:
                second.add(*trial(model=(name := written(second))))
            with pytest.raises(TpuMagicError, match="took it over"):
                keeper.conclude(storage.Ranking())
        assert (run / "models" / name).exists()
