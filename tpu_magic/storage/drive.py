"""The disks of hosted machines: Colab's and Kaggle's, which are erased, and Google Drive."""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.process import notify_once_per_process

_MOUNTS = Path("/proc/mounts")
_USUAL_MOUNT_POINTS = (Path("/content/drive"), Path("/content/gdrive"))
_DRIVE_FOLDERS = ("MyDrive", "My Drive", "Shareddrives", "Shared drives")


def refuse_unmounted_drive(folder: Path) -> None:
    """A folder made in Drive's place would hide the stored runs, and then block the mount."""
    if not _is_colab() or _is_remote(folder):
        return
    for place in reversed([folder, *folder.parents]):
        mount_point = place.parent if place.name in _DRIVE_FOLDERS else place
        if mount_point != place or place in _USUAL_MOUNT_POINTS:
            if mount_point != mount_point.parent and os.path.ismount(mount_point):
                return
            raise TpuMagicError(
                f"{folder} is on Google Drive, which is not mounted at {mount_point}. Nothing was "
                "created. Run `from google.colab import drive; "
                f"drive.mount({str(mount_point)!r})`, and then this cell again."
            )


def warn_if_ephemeral(run: Path) -> None:
    if _is_remote(run):
        return
    if _is_colab():
        notify_once_per_process(
            "This run is stored on a disk that Colab erases with the machine. To resume on a new "
            "one, mount Google Drive and pass `directory='/content/drive/MyDrive/scans'`."
        )
    elif os.environ.get("KAGGLE_KERNEL_RUN_TYPE") == "Interactive":  # A saved version keeps files.
        notify_once_per_process(
            "This run is stored on a disk that Kaggle erases with the session. To resume in a new "
            "one, keep it under /kaggle/working, and turn on Persistence for files in the "
            "notebook's session options."
        )


def remove(path: Path) -> None:
    """Remove a file, or as much of a folder as can be, and free its space. It may be missing.

    Drive moves a deleted file to the trash, where it still takes room unless it is empty.
    """
    if not os.path.lexists(path):
        return
    is_folder = path.is_dir() and not path.is_symlink()
    if _is_on(("fuse",), path.parent.resolve()):
        inside = (Path(top, name) for top, _, names in os.walk(path) for name in names)
        for file in inside if is_folder else [path]:
            with suppress(OSError):
                # Through a link, this would empty a file that stays.
                if not file.is_symlink() and file.stat().st_nlink <= 1:
                    os.truncate(file, 0)
    if is_folder:
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _is_colab() -> bool:
    # Kaggle's images are built on Colab's, and inherit its variable.
    is_kaggle = any(name in os.environ for name in ("KAGGLE_KERNEL_RUN_TYPE", "KAGGLE_URL_BASE"))
    return not is_kaggle and ("COLAB_RELEASE_TAG" in os.environ or "google.colab" in sys.modules)


def _is_remote(folder: Path) -> bool:
    return _is_on(("fuse", "nfs", "cifs"), folder)


def _is_on(file_systems: tuple[str, ...], folder: Path) -> bool:
    with suppress(OSError):
        mounts = [line.split()[1:3] for line in _MOUNTS.read_text().splitlines()]
        return any(
            kind.startswith(file_systems) and folder.is_relative_to(place.replace(r"\040", " "))
            for place, kind in mounts
        )
    return False
