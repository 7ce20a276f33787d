"""Which models stay on disk, and whether they will fit."""

import math
import shutil
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tpu_magic.common.notices import notify
from tpu_magic.evaluation.runner import Outcome
from tpu_magic.storage import EvaluationRecord, Ranking, RunWriter, TrialRecord


class ModelKeeper:
    def __init__(self, writer: RunWriter, keep: int | None, finalists: int) -> None:
        # For each file that this process wrote, the user's classes and functions that it names.
        self.custom_objects: dict[str, dict[str, Any]] = {}
        self._writer, self._keep = writer, keep
        # Any finalist may win, so all keep their models until one has.
        self._keep_for_now = keep and max(keep, finalists)
        self._holders: dict[int, TrialRecord] = {}
        self._written: dict[int, list[str]] = {}  # Also evaluations that came too late to count.
        self._bytes_written = 0
        self._check_at: float = 1  # Files written.

    def store(self, record: EvaluationRecord, outcome: Outcome) -> EvaluationRecord:
        """Write the evaluation's model. Returns its record with the file's name."""
        if outcome.model is None:
            return record
        file = self._writer.write_model(outcome.model)
        self.custom_objects[file] = outcome.custom_objects
        self._bytes_written += len(outcome.model)
        self._written.setdefault(record.number, []).append(file)
        return replace(record, model=file)

    def add(self, trials: Iterable[TrialRecord], ranking: Ranking) -> None:
        """Take in stored trials, and remove the models that they have put out of the running."""
        if self._keep_for_now:
            self._holders |= {trial.number: trial for trial in trials if self._files_of(trial)}
            self._trim(self._keep_for_now, ranking)

    def conclude(self, ranking: Ranking) -> None:
        if self._keep:
            self._trim(self._keep, ranking)

    def check_room(self, trials_left: int, evaluations_each: int) -> None:
        """Whenever the models have doubled in number, as asking a mounted drive can be slow."""
        files = len(self.custom_objects)
        if files < self._check_at:
            return
        self._check_at = 2 * files
        if self._keep_for_now:
            trials_left = min(trials_left, self._keep_for_now + 1 - len(self._holders))
        needed = trials_left * evaluations_each * self._bytes_written / files
        free = shutil.disk_usage(self._writer.run.path).free
        if needed > free:
            self._check_at = math.inf
            cure = "a smaller `keep_models`" if self._keep else "`keep_models=3`"
            notify(
                f"The models still to come need about {needed / 1e6:,.0f} MB, and the disk has "
                f"{free / 1e6:,.0f} MB free. Make room, or run the cell again with {cure}."
            )

    def _trim(self, keep: int, ranking: Ranking) -> None:
        run, whole, doomed = self._writer.run, 0, []
        for trial in ranking.order(self._holders.values()):
            if whole >= keep:
                doomed += self._files_of(self._holders.pop(trial.number))
            else:  # Only a better trial that has all of its own models takes another's away.
                models = [each.model for each in run.evaluations_of(trial)]
                whole += all(model and model not in run.removed_models for model in models)
        if doomed and self._keep:
            self._writer.remove_models(doomed, self._keep)

    def _files_of(self, trial: TrialRecord) -> list[str]:
        paths = map(self._writer.run.model_path, self._writer.run.evaluations_of(trial))
        files = [path.name for path in paths if path is not None and path.exists()]
        return list(dict.fromkeys([*files, *self._written.get(trial.number, ())]))
