"""The tuner's own state: its oracle as it was before any trial, and its folder.

The folder is written so that KerasTuner alone can open it and name the winner.
"""

import inspect
import json
import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from keras_tuner import HyperModel, HyperParameters, Oracle, Tuner
from keras_tuner.engine.trial import Trial, TrialStatus

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.search.confirmation import ranking_of
from tpu_magic.storage import EvaluationRecord, Ranking, StoredRun
from tpu_magic.storage.disk import remove, replace_durably
from tpu_magic.storage.model_parts import CONFIG, WEIGHTS, write_joined
from tpu_magic.storage.run_folder import MODELS, reporting_disk_errors
from tpu_magic.upstream import tuner_internals

_as_written: WeakKeyDictionary[Oracle, dict[str, Any]] = WeakKeyDictionary()


def noting_arguments(constructor: Callable[..., None]) -> Callable[..., None]:
    """A tuner that reloads its project replaces them by the stored ones, and so loses an edit."""

    @wraps(constructor)
    def construct(oracle: Oracle, *args: Any, **kwargs: Any) -> None:
        constructor(oracle, *args, **kwargs)
        noted = _as_written[oracle] = _arguments_of(oracle)
        if not inspect.signature(constructor).bind(oracle, *args, **kwargs).arguments.get("seed"):
            del noted["seed"]  # It is a random one, and the project's own must stay.

    return construct


class Project:
    """A note in the folder says that a scan wrote it. `overwrite=True` erases that with the rest.

    The runs are beside the folder, where they are spared.
    """

    def __init__(self, tuner: Tuner) -> None:
        if "://" in str(tuner.directory):
            raise TpuMagicError(
                f"The tuner's `directory` is {tuner.directory!r}, and a scan needs a folder on "
                "this machine. Mount it, or pass another."
            )
        self._tuner, self._folder = tuner, Path(tuner.project_dir)
        self._path = self._folder / "tpu_magic.json"
        self.experiment = self._folder.resolve().with_name(f"{self._folder.resolve().name}-scan")
        self.is_new = not self._path.exists()
        note = {} if self.is_new else json.loads(self._path.read_bytes())
        self._given = note.get("given")  # The `hyperparameters` that the tuner was given.
        self._trials = note.get("trials", 0)
        if len(self._trial_files()) > self._trials:
            raise TpuMagicError(
                f"{self._folder} has trials that KerasTuner ran itself, which a scan would "
                "replace. Give the tuner another `project_name`, or `overwrite=True`."
            )

    def new_oracle(self) -> Oracle:
        """One like the tuner's, with no trials and only the hyperparameters that it was given."""
        old = self._tuner.oracle
        arguments = _arguments_of(old)
        if self._given:
            arguments["hyperparameters"] = HyperParameters.from_config(self._given)
        arguments |= _as_written.get(old, {})
        # The scan has its own rules for failures.
        arguments |= {"max_trials": old.max_trials, "max_consecutive_failed_trials": None}
        arguments = {name: arguments[name] for name in inspect.signature(type(old)).parameters}
        given = _without_declared(type(old), arguments, self._tuner.hypermodel)
        self._given = given.get_config()
        oracle = type(old)(**arguments | {"hyperparameters": given.copy()})
        oracle.verbose = 0  # Its display would clear the cell.
        return oracle

    def claim(self) -> None:
        """From here on, a new tuner gets this one's seed, and so goes on with its run."""
        with reporting_disk_errors(self._folder):
            if self.is_new:
                self._tuner.save()
            self._write_note()

    def write(self, oracle: Oracle, trials: Mapping[int, Trial], run: StoredRun) -> None:
        """Replace the tuner's trials, on disk and in memory."""
        tuner, ranking = self._tuner, ranking_of(run)
        _rank(trials, run, ranking)
        for trial in trials.values():
            if trial.status == TrialStatus.RUNNING:  # KerasTuner would run it again.
                oracle.ongoing_trials[trial.trial_id] = trial
                oracle.end_order.remove(trial.trial_id)
        with reporting_disk_errors(self._folder):
            for old in self._trial_files():  # Any other file there is the user's.
                trial_id = old.parent.name.removeprefix("trial_")
                for path in (old, *tuner_internals.model_files(tuner, trial_id)):
                    remove(path)
                with suppress(OSError):
                    old.parent.rmdir()
            self._trials = len(trials)
            self._write_note()
            for number, trial in trials.items():
                if record := _model_of(run, number, ranking):
                    weights, build_config = tuner_internals.model_files(tuner, trial.trial_id)
                    build_config.write_text(json.dumps(write_weights(run, record, weights)))
            oracle.verbose = tuner.oracle.verbose
            tuner_internals.save_oracle(oracle, tuner.directory, tuner.project_name)
        tuner.oracle.trials.clear()
        tuner.oracle.reload()

    def _trial_files(self) -> list[Path]:
        return list(self._folder.glob("trial_*/trial.json"))

    def _write_note(self) -> None:
        note = {"given": self._given, "trials": self._trials}
        replace_durably(self._path, json.dumps(note).encode(), self._path.with_suffix(".partial"))


def _arguments_of(oracle: Oracle) -> dict[str, Any]:
    names = inspect.signature(type(oracle)).parameters
    return {name: getattr(oracle, name) for name in names} | {"hyperparameters": oracle.get_space()}


def _without_declared(
    kind: type[Oracle], arguments: dict[str, Any], hypermodel: HyperModel
) -> HyperParameters:
    """A tuner adds the hypermodel's names to those it was given. They must not outlive an edit."""
    known = arguments["hyperparameters"].get_config()
    if known["space"]:
        only_values = HyperParameters.from_config(known | {"space": []})
        probe = kind(**arguments | {"hyperparameters": only_values})
        with suppress(Exception):  # It may depend on a name that was given.
            tuner_internals.explore_space(probe, hypermodel)
        declared = probe.get_space().get_config()["space"]
        while known["space"] and known["space"][-1] in declared:
            known["space"].pop()
    names = {entry["config"]["name"] for entry in known["space"]}
    known["values"] = {name: value for name, value in known["values"].items() if name in names}
    return HyperParameters.from_config(known)


def write_weights(run: StoredRun, record: EvaluationRecord, target: Path) -> Any:
    """Write what `save_weights` would have, and return the model's build configuration."""
    with tempfile.TemporaryDirectory(prefix="tpu_magic-") as folder:
        path = run.path / MODELS / str(record.model)
        if record.model_parts:
            parts = list(map(path.with_name, record.model_parts))
            write_joined(parts, path := Path(folder, path.name))
        with zipfile.ZipFile(path) as archive:
            with archive.open(WEIGHTS) as weights, target.open("wb") as copy:
                shutil.copyfileobj(weights, copy)
            return json.loads(archive.read(CONFIG)).get("build_config")


def _model_of(run: StoredRun, number: int, ranking: Ranking) -> EvaluationRecord | None:
    """Its refit, or else its best evaluation: an average would not load into `build(hp)`."""
    if (trial := run.trials.get(number)) is None:
        return None
    records = filter(None, [run.refit_of(trial), *sorted(trial.evaluations, key=ranking.badness)])
    kept = (each for each in records if run.keeps_model(each) and not run.has_lost_model(each))
    return next(kept, None)


def _rank(trials: Mapping[int, Trial], run: StoredRun, ranking: Ranking) -> None:
    """KerasTuner sorts the completed trials by `score` alone, which must give the scan's order."""
    table, sign, ahead = ranking.confirmation, ranking.sign, -math.inf
    confirmed = dict(zip(table.numbers, table.mean, strict=True)) if table else {}
    for record in ranking.order(run.trials.values()):
        if (trial := trials.get(record.number)) is None or trial.status != TrialStatus.COMPLETED:
            continue
        if not ranking.can_win(record):
            broken = ", ".join(map(str, ranking.broken(record))) or "a finite score"
            trial.status, trial.message = TrialStatus.INVALID, f"It cannot win without {broken}."
            continue
        own = confirmed.get(record.number, math.nan)
        own = own if math.isfinite(own) else float(trial.score)
        ahead = max(sign * own, math.nextafter(ahead, math.inf))
        trial.score = sign * ahead
        if not math.isclose(trial.score, own, abs_tol=1e-300):
            trial.message = f"It scored {own}, and ranks behind the finalists of the confirmation."
