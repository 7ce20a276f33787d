"""An experiment's folder, which holds its runs as run-001, run-002 and so on."""

import json
import os
import re
import secrets
from pathlib import Path, PureWindowsPath

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.storage.drive import refuse_unmounted_drive, remove
from tpu_magic.storage.journal import write_durably
from tpu_magic.storage.records import Header, to_json
from tpu_magic.storage.run_folder import HEADER, JOURNAL, reporting_disk_errors

_RUN_NAME = re.compile(r"run-(\d+)")


def experiment_folder(directory: str | os.PathLike[str], name: str) -> Path:
    """The folder of the experiment `name`, which is always inside `directory`."""
    if not isinstance(directory, str | os.PathLike):
        raise TpuMagicError(f"`directory` is {directory!r}. Pass the path of a folder.")
    # Windows paths know both separators and drives, so one check serves every system.
    parts = PureWindowsPath(name if isinstance(name, str) else "")
    if not parts.parts or parts.anchor or ".." in parts.parts or "\0" in name or not name.strip():
        raise TpuMagicError(
            f"`experiment_name` is {name!r}. Pass a plain folder name, such as 'iris', and "
            "choose its place with `directory=`."
        )
    folder = Path(directory).expanduser().resolve() / name
    refuse_unmounted_drive(folder)
    return folder


def runs_of(experiment: Path) -> list[Path]:
    """The run folders, newest first."""
    if not os.path.isdir(experiment):
        return []
    runs = [path for path in experiment.iterdir() if _RUN_NAME.fullmatch(path.name)]
    return sorted(runs, key=_number, reverse=True)


def find_run(path: str | os.PathLike[str]) -> Path:
    """`path` if it is a run, or the newest run of the experiment that it is."""
    folder = Path(path).expanduser().resolve()
    if (folder / HEADER).exists() or (folder / JOURNAL).exists():
        return folder
    if runs := runs_of(folder):
        return runs[0]
    fault = "holds no run" if folder.exists() else "does not exist"
    raise TpuMagicError(
        f"{folder} {fault}. Pass a run's folder, which has a {HEADER}, or an experiment's "
        "folder, which has run-001 and so on."
    )


def create_run(experiment: Path, header: Header) -> Path:
    """Make the next run folder. It appears whole or not at all."""
    draft = experiment / f".draft-{secrets.token_hex(4)}"
    with reporting_disk_errors(experiment):
        try:
            draft.mkdir(parents=True)
            write_durably(draft / HEADER, json.dumps(to_json(header), indent=2).encode() + b"\n")
            write_durably(draft / JOURNAL, b"")
            while True:
                number = max(map(_number, runs_of(experiment)), default=0) + 1
                path = experiment / f"run-{number:03}"
                try:
                    return draft.rename(path)
                except OSError:
                    if not path.exists():  # Otherwise another scan was quicker.
                        raise
        finally:
            remove(draft)


def _number(run: Path) -> int:
    return int(run.name.removeprefix("run-"))
