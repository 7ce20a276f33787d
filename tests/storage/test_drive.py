"""The disks of Colab and Kaggle, and Google Drive."""

import os

import pytest
from support.scans import linear_model, noticing, quick_scan

from tpu_magic import TpuMagicError
from tpu_magic.common.process import process_state
from tpu_magic.storage import disk, experiment_folder
from tpu_magic.storage.checkpoints import CheckpointFolder

pytestmark = [pytest.mark.usefixtures("runtime"), pytest.mark.once]


@pytest.fixture
def mounts(monkeypatch, tmp_path):
    """The mount table of a machine in Colab."""
    monkeypatch.setitem(process_state(), "said", set())
    monkeypatch.setenv("COLAB_RELEASE_TAG", "release")
    monkeypatch.setattr(disk, "_MOUNTS", table := tmp_path / "mounts")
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


@pytest.mark.parametrize(("session", "warnings"), [("Interactive", 1), ("Batch", 0)])
def test_kaggle_is_told_of_persistence_and_not_of_drive(mounts, monkeypatch, session, warnings):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", session)
    said = noticing()[1] + noticing(name="second")[1]
    assert said.count("Persistence") == warnings
    assert "Drive" not in said


@pytest.fixture
def trash(mounts, monkeypatch, tmp_path):
    """Puts the test's folder on Drive, and lists the size of each file as it is deleted."""
    mounts.write_text(f"drive {tmp_path} fuse.drive rw 0 0\n")
    sizes, unlink = [], os.unlink

    def noting(path, *, dir_fd=None):
        sizes.append(os.stat(path, dir_fd=dir_fd).st_size)
        unlink(path, dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", noting)
    return sizes


def test_removed_models_take_no_room_in_the_trash(trash):
    def function(*call):
        return {"val_loss": [call[4]["a"]]}, linear_model()

    result = quick_scan(function, {"a": [1, 2, 3]})
    trash.clear()
    quick_scan(function, {"a": [1, 2, 3]}, keep_models=1)
    assert [path.name for path in result.path.glob("models/*")] == ["0.keras"]
    assert trash == [0, 0, 0]  # The third is the lock.


def test_unfinished_checkpoints_take_no_room_in_the_trash(trash, tmp_path):
    def fail_halfway(path):
        path.write_bytes(b"half a model")
        raise KeyboardInterrupt

    (tmp_path / "kept/.partial").mkdir(parents=True)
    (tmp_path / "kept/.partial/epoch-0001.keras").write_bytes(b"from before a kill")
    folder = CheckpointFolder("kept")
    with pytest.raises(KeyboardInterrupt), folder.training():
        folder.save(1, fail_halfway, {})
    assert trash == [0, 0, 0]  # The third is the lock.


def test_removing_a_link_leaves_its_file_whole(trash, tmp_path):
    (original := tmp_path / "mine/data").parent.mkdir()
    original.write_text("mine")
    (folder := tmp_path / "folder").mkdir()
    (folder / "soft").symlink_to(original)
    (folder / "hard").hardlink_to(original)
    (folder / "all").symlink_to(original.parent)
    (tmp_path / "alias").symlink_to(original.parent)
    for path in (folder, tmp_path / "alias", tmp_path / "missing"):
        disk.remove(path)
        assert not os.path.lexists(path)
    assert original.read_text() == "mine"
