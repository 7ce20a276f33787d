"""Opening a stored run, and listing an experiment's runs side by side."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from tpu_magic import storage
from tpu_magic.common.arguments import require_switch
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import counted, inform, notify
from tpu_magic.identity.resuming import changes_between
from tpu_magic.scanning.result.scan_result import ScanResult
from tpu_magic.scanning.view import explorer_of
from tpu_magic.search.confirmation import ranking_of
from tpu_magic.storage import Session, StoredRun

_COLUMNS = ["run", "created", "trials", "metric", "best", "changed", "megabytes"]


def load(path: str | os.PathLike[str], *, all_trials: bool = False) -> ScanResult:
    """Open a stored run, or the newest run of an experiment's folder.

    It has the trials of the last scan. `all_trials=True` adds those that that scan's parameters
    left out. It changes nothing, runs no code that a file names, and works during a scan.
    """
    require_switch("all_trials", all_trials)
    run = storage.read_run(storage.find_run(path))
    session = run.session or Session({}, "val_loss", "min", "", "", None, 0)
    hidden = set() if all_trials else run.trials.keys() & session.left_out
    if hidden:
        inform(
            f"The run also holds {counted(len(hidden), 'trial')} that the last scan's parameters "
            "left out. Pass `all_trials=True` to include all."
        )
    trials = [run.trials[number] for number in sorted(run.trials.keys() - hidden)]
    return ScanResult(run, session, trials, explorer_of(run, session, trials))


def runs(path: str | os.PathLike[str]) -> pd.DataFrame:
    """A row for each run of an experiment, oldest first. `path` is its folder, or a run's.

    `best` is the score of the run's winner, and `changed` says how the run differs from the one
    before it. Nothing is written, and no code that a file names is run.
    """
    newest = storage.find_run(path)
    folders = storage.runs_of(newest.parent)[::-1]
    rows, before = [], None
    for folder in folders if newest in folders else [newest]:
        row: dict[str, Any] = {"run": folder.name, "megabytes": _megabytes(folder)}
        try:
            run = storage.read_run(folder)
        except TpuMagicError as error:  # One damaged run should not hide the others.
            notify(str(error))
        else:
            row |= _summary(run) | {"changed": changes_between(before, run) if before else ""}
            before = run
        rows.append(row)
    table = pd.DataFrame(rows, columns=_COLUMNS).astype({"trials": "Int64", "best": float})
    return table.assign(created=pd.to_datetime(table["created"], utc=True, errors="coerce"))


def _summary(run: StoredRun) -> dict[str, Any]:
    trials, ranking = run.shown_trials(), ranking_of(run)
    winners = ranking.contenders(trials)
    return {
        "created": run.header.created,
        "trials": len(trials),
        "metric": ranking.metric if run.session else None,
        "best": ranking.score(winners[0]) if winners else None,
    }


def _megabytes(folder: Path) -> float:
    size = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # A running scan may just have removed it.
            size += path.stat().st_size if path.is_file() else 0
    return round(size / 1e6, 3)
