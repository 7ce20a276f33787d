"""Colab's disk, and a Drive that is not mounted."""

import pytest
from support.scans import noticing, quick_scan

from tpu_magic import TpuMagicError
from tpu_magic.common.process import process_state
from tpu_magic.storage import drive, experiment_folder

pytestmark = [pytest.mark.usefixtures("runtime"), pytest.mark.once]


@pytest.fixture
def mounts(monkeypatch, tmp_path):
    """The mount table of a machine in Colab."""
    monkeypatch.setitem(process_state(), "said", set())
    monkeypatch.setenv("COLAB_RELEASE_TAG", "release")
    monkeypatch.setattr(drive, "_MOUNTS", table := tmp_path / "mounts")
    table.write_text("overlay / overlay rw 0 0\n")
    return table


def test_a_drive_must_be_mounted_first(mounts, tmp_path):
    with pytest.raises(TpuMagicError, match=rf"not mounted.*drive.mount\('{tmp_path}/drive'\)"):
        quick_scan(directory="drive/MyDrive/scans")
    assert not (tmp_path / "drive").exists()
    with pytest.raises(TpuMagicError, match="not mounted at /content/drive"):
        experiment_folder("/content/drive/scans", "digits")

    mounts.write_text(f"drive {tmp_path}/drive fuse.drive rw 0 0\n")
    result, said = noticing(directory="drive/MyDrive/scans")
    assert len(result.data) == 6
    assert "Drive" not in said


def test_kaggle_is_not_told_to_mount_drive(mounts, monkeypatch):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    assert "Drive" not in noticing()[1]
