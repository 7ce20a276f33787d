import json
import math
import shutil
from pathlib import Path

import pytest

from tpu_magic import TpuMagicError
from tpu_magic.storage.checkpoints import CheckpointFolder

pytestmark = pytest.mark.once

FORMAT_1 = Path(__file__).parent / "fixtures" / "checkpoints-format-1"


@pytest.fixture
def folder():
    return CheckpointFolder("deep/run")


def test_a_missing_folder_reads_as_empty_and_stays_missing(folder):
    assert (folder.models(), folder.ended(), folder.settings()) == ({}, None, None)
    assert not folder.path.exists()


def test_a_second_training_finds_the_first_and_clears_its_mark(folder):
    with folder.training({"batch_size": 8}):
        folder.save(1, b"one", {"loss": 2.0})
        folder.save(2, lambda path: path.write_bytes(b"two"), {"loss": math.inf, "val_loss": 3})
    assert (folder.ended(), folder.settings()) == ("finished", {"batch_size": 8})
    with folder.training():
        assert folder.ended() is None
        assert [folder.models()[epoch].read_bytes() for epoch in (1, 2)] == [b"one", b"two"]
        assert (folder.logs(1), folder.logs(2)) == ({"loss": 2}, {"loss": math.inf, "val_loss": 3})


@pytest.mark.parametrize(
    ("error", "mark"), [(OSError, "failed"), (KeyboardInterrupt, "interrupted")]
)
def test_half_a_model_is_never_an_epoch(folder, error, mark):
    def write_half(path):
        path.write_bytes(b"ha")
        assert list(folder.models()) == [1]
        raise error

    def train():
        with folder.training():
            folder.save(1, b"whole", {"loss": 2.0})
            folder.save(2, write_half, {"loss": 1.0})

    with pytest.raises(error):
        train()
    assert [path.name for path in folder.path.rglob("*.keras")] == ["epoch-0001.keras"]
    assert (list(folder.models()), folder.logs(1), folder.ended()) == ([1], {"loss": 2.0}, mark)


def test_epochs_are_ordered_by_number(folder):
    for epoch in (10000, 9999):
        folder.save(epoch, b"", {})
    assert sorted(folder.models()) == [9999, 10000]


def test_old_models_may_be_deleted(folder):
    folder.save(1, b"", {"loss": 2})
    folder.models()[1].unlink()
    folder.save(2, b"", {"loss": 1})
    assert (list(folder.models()), folder.logs(1), folder.logs(2)) == (
        [2],
        {"loss": 2},
        {"loss": 1},
    )


def test_one_training_at_a_time(folder):
    with folder.training():
        with pytest.raises(TpuMagicError, match="Another training"), folder.training():
            pass
        assert folder.ended() is None


def test_a_folder_of_other_models_is_left_alone():
    Path("epoch-0001.keras").write_bytes(b"theirs")
    with pytest.raises(TpuMagicError, match="did not write"), CheckpointFolder(".").training():
        pass
    assert [path.name for path in Path().iterdir()] == ["epoch-0001.keras"]


@pytest.mark.parametrize("path", [None, "", "gs://bucket/run", __file__])
def test_what_is_no_folder_is_refused(path):
    with pytest.raises(TpuMagicError, match="`checkpoints`"):
        CheckpointFolder(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps({"format": 2}), "format 2.*Upgrade"),
        ('{"format": 1', "damaged .checkpoints.json"),
        ("[]", "not a JSON object"),
        ('{"format": 1, "settings": {}}', "ended entry"),
        ('{"format": 1, "settings": {}, "ended": ""}', "ended entry"),
    ],
)
def test_a_bad_header_is_refused_and_kept(content, message):
    Path("checkpoints.json").write_text(content)
    with pytest.raises(TpuMagicError, match=message), CheckpointFolder(".").training():
        pass
    assert Path("checkpoints.json").read_text() == content


def test_format_1_stays_readable():
    folder = CheckpointFolder(shutil.copytree(FORMAT_1, "run"))
    assert folder.models() == {n: folder.path / f"epoch-000{n}.keras" for n in (1, 2)}
    assert (folder.logs(1), folder.logs(2)) == ({"loss": 4.0}, {"loss": 1.0})
    assert folder.ended() == "finished"
