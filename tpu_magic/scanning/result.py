"""The result of a scan, and opening a stored one."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from tpu_magic import storage
from tpu_magic.backends import choose_backend
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.explorer import Explorer
from tpu_magic.scanning.data import Splits
from tpu_magic.scanning.search.objective import Objective, infer_direction, require_metric
from tpu_magic.scanning.table import make_table, metric_names, parameter_columns
from tpu_magic.scanning.view import heading_of, row_of
from tpu_magic.storage import Session, StoredRun, TrialRecord


@dataclass(frozen=True)
class LiveParts:
    """What only the process that ran the scan has."""

    x: Any = None
    y: Any = None
    # The user's classes and functions: those that the model function reads, and those in each
    # model that this process wrote, by its file's name.
    definitions: Mapping[str, Any] = field(default_factory=dict)
    written: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    splits: Splits | None = None


class ScanResult:
    """The trials of a run. `scan` and `load` return it, and it displays as the explorer.

    `data` has a row for each trial, and `round_history` the epochs of each. `metric` and
    `direction` ("min" or "max") decide `best_params` and `best_model()`. `path` is the run's
    folder. Talos's `Analyze`, `Predict`, `Evaluate` and `Deploy` accept it.
    """

    def __init__(
        self,
        run: StoredRun,
        session: Session,
        trials: Sequence[TrialRecord],
        explorer: Explorer,
        live: LiveParts,
    ) -> None:
        self._run, self._trials, self._explorer, self._live = run, trials, explorer, live
        self.path: Path = run.path
        self.params = session.params
        self.metric = session.metric
        self.direction = session.direction
        self.data = make_table(trials, session.params)
        self.round_history = [trial.history for trial in trials]
        self.details = pd.Series(
            {
                "experiment_name": run.header.experiment_name,
                "experiment_id": run.path.name,
                "rounds": len(trials),
                "grid_size": session.grid_size,
                "seed": run.header.seed,
                "device": session.device,
                "backend": session.backend,
                "compile_seconds": sum(trial.compile_seconds for trial in trials),
                "train_seconds": sum(trial.train_seconds for trial in trials),
                **session.details,
            },
            dtype=object,
        )
        # Talos's commands read these.
        self.x, self.y = live.x, live.y
        self.parameter_columns = parameter_columns(trials, session.params)
        self.models = _Models(self)
        self.artifacts = [
            (path := run.model_path(trial)) and {"backend": "keras", "path": str(path)}
            for trial in trials
        ]

    @property
    def best_params(self) -> dict[str, Any]:
        """The parameters of the best completed trial."""
        return dict(self._best(self.metric, self.direction).params)

    def best_model(
        self,
        metric: str | None = None,
        asc: bool | None = None,
        saved: bool = False,
        custom_objects: Mapping[str, Any] | None = None,
    ) -> Any:
        """Load the model of the best completed trial. The arguments are those of Talos.

        `metric` and `asc` (lower is better) rank by something else. `saved` changes nothing,
        because models always come from disk. After `load`, pass your own layers and functions
        as `custom_objects`.
        """
        metric = metric or self.metric
        if asc is not None:
            direction: str | None = "min" if asc else "max"
        else:
            direction = self.direction if metric == self.metric else infer_direction(metric)
        return self._load(self._best(metric, direction), custom_objects or {})

    @property
    def selection(self) -> pd.DataFrame:
        """The rows of `data` that are selected in the explorer, or all if nothing is selected."""
        positions = self._explorer.selected()
        return (
            self.data.copy()
            if positions is None
            else self.data.loc[self.data.index.isin(positions)]
        )

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the explorer as one file that needs no kernel and no network."""
        self._explorer.to_html(path)

    def _best(self, metric: str, direction: str | None) -> TrialRecord:
        if reported := metric_names(self._trials):
            require_metric("metric", metric, reported)
        if direction is None:
            raise TpuMagicError(
                f"The direction of {metric!r} is unknown. Pass `direction=` to `scan`, or to "
                "`best_model` pass `asc=True` if lower is better and `asc=False` if higher is."
            )
        best = Objective(metric, direction).best(self._trials)
        if best is None:
            raise TpuMagicError(
                f"No trial in {self.path} has completed with a finite {metric!r}. "
                "See the `status` and `error` columns of `data`."
            )
        return best

    def _load(self, trial: TrialRecord, custom_objects: Mapping[str, Any]) -> Any:
        path = self._run.model_path(trial)
        if path is None:
            raise TpuMagicError(
                "This trial's model was not saved. Scan with `save_weights=True`, and return "
                f"`history, model` from the model function. {' '.join(trial.notices)}".strip()
            )
        choose_backend()
        from tpu_magic.storage.model_files import load_model

        written = self._live.written
        known = {**self._live.definitions, **written.get(path.name, {}), **custom_objects}
        return load_model(path, known, trusted=path.name in written)

    def _ipython_display_(self) -> None:
        self._explorer.show()

    def __repr__(self) -> str:
        return self._explorer.mimebundle()["text/plain"]


class _Models:
    """Where Talos looks for a model first. Given None, it loads the file with its own arguments."""

    def __init__(self, result: ScanResult) -> None:
        self._result = result

    def __getitem__(self, position: int) -> Any:
        with suppress(TpuMagicError):
            return self._result._load(self._result._trials[position], {})
        return None


def load(path: str | os.PathLike[str]) -> ScanResult:
    """Open a stored run, or the newest run of an experiment's folder.

    It changes nothing, runs no code that a file names, and works while a scan is running.
    """
    run = storage.read_run(storage.find_run(path))
    session = run.session or Session({}, "val_loss", "min", "", "", None, 0)
    numbers = sorted(run.trials.keys() - session.left_out)
    trials = [run.trials[number] for number in numbers]
    rows = [row_of(position, trial) for position, trial in enumerate(trials)]
    explorer = Explorer(heading_of(run, session), rows)
    explorer.finish()
    return ScanResult(run, session, trials, explorer, LiveParts())
