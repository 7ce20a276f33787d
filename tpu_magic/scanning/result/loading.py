"""Opening a stored run."""

import os

from tpu_magic import storage
from tpu_magic.common.notices import inform
from tpu_magic.common.words import counted
from tpu_magic.scanning.options import require_switches
from tpu_magic.scanning.result.live import LiveParts
from tpu_magic.scanning.result.scan_result import ScanResult
from tpu_magic.scanning.view import explorer_of
from tpu_magic.storage import Session


def load(path: str | os.PathLike[str], *, all_trials: bool = False) -> ScanResult:
    """Open a stored run, or the newest run of an experiment's folder.

    It has the trials of the last scan. `all_trials=True` adds those that that scan's parameters
    left out. It changes nothing, runs no code that a file names, and works during a scan.
    """
    require_switches(all_trials=all_trials)
    run = storage.read_run(storage.find_run(path))
    session = run.session or Session({}, "val_loss", "min", "", "", None, 0)
    hidden = set() if all_trials else run.trials.keys() & session.left_out
    if hidden:
        inform(
            f"The run also holds {counted(len(hidden), 'trial')} that the last scan's parameters "
            "left out. Pass `all_trials=True` to include all."
        )
    trials = [run.trials[number] for number in sorted(run.trials.keys() - hidden)]
    return ScanResult(run, session, trials, explorer_of(run, session, trials), LiveParts())
