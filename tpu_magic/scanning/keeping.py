"""Which models stay on disk, and whether they will fit."""

import math
import shutil
from collections.abc import Iterable
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.evaluation.runner import Outcome
from tpu_magic.search.confirmation import ranking_of
from tpu_magic.storage import EvaluationRecord, Ranking, RunWriter, Session, StoredRun, TrialRecord
from tpu_magic.storage.model_store import ModelStore


def has_models(run: StoredRun, trial: TrialRecord) -> bool:
    return all(map(run.keeps_model, trial.evaluations))


def spared_by(session: Session, run: StoredRun) -> list[int]:
    """The trials that earlier rankings kept. Only a lower `keep_models` removes their models."""
    before = run.session
    keep = before and (before.keep_models or next(reversed(run.removed_models.values()), None))
    if not before or not keep or (session.keep_models or keep) < keep:
        return []
    old, new = ((Ranking.of(each), each.left_out, each.confirm) for each in (before, session))
    if old == new:
        return before.spared
    ranking = ranking_of(run)
    ranked = ranking.order(filter(ranking.ranks, run.shown_trials()))
    kept = [trial.number for trial in ranked if has_models(run, trial)]
    return sorted({*before.spared, *kept[:keep]})


class ModelKeeper:
    """Writes each evaluation's model, and removes those that `keep_models` does not keep."""

    def __init__(self, writer: RunWriter, session: Session) -> None:
        # For each file that this process wrote, the user's classes and functions that it names.
        self.custom_objects: dict[str, dict[str, Any]] = {}
        self._run, self._store, self._keep = writer.run, ModelStore(writer), session.keep_models
        self._spared, self._stored = set(session.spared), set(writer.run.trials)
        # Any finalist may win, also of an earlier confirmation, so all keep theirs until one has.
        earlier = writer.run.confirmation.numbers if writer.run.confirmation else []
        self._keep_for_now = self._keep and max(self._keep, session.confirm, len(earlier))
        self._holders: dict[int, TrialRecord] = {}
        self._check_at: float = 1  # Files written.
        self._store.tidy()

    def store(self, record: EvaluationRecord, outcome: Outcome) -> EvaluationRecord:
        """Write the evaluation's model. Returns its record with the files' names."""
        if outcome.model is not None:
            record = self._store.write(record, outcome.model, outcome.frozen)
            self.custom_objects[str(record.model)] = outcome.custom_objects
        return record

    def add(self, trials: Iterable[TrialRecord], ranking: Ranking) -> None:
        """Take in stored trials, and remove the models that they have put out of the running."""
        self._holders |= {trial.number: trial for trial in trials}
        if self._keep_for_now:
            self._trim(self._keep_for_now, ranking)

    def conclude(self, ranking: Ranking) -> None:
        """Leave only what is to be kept, and the winner's models as plain files."""
        if self._keep:
            self._trim(self._keep, ranking)
        winners = ranking.contenders(self._holders.values())[:1]
        models = [each for trial in winners for each in trial.evaluations]
        models += filter(None, map(self._run.refit_of, winners))
        self._store.tidy(joined=models)
        try:
            for record in models:
                self._store.join(record)
        except TpuMagicError as error:
            notify(f"The winner has no plain `.keras` file. {error}")

    def check_room(self, trials_left: int, evaluations_each: int) -> None:
        """Warn of a disk that will fill. It looks as the models double, since a drive is slow."""
        files = len(self.custom_objects)
        if files < self._check_at:
            return
        self._check_at = 2 * files
        if self._keep_for_now:
            trials_left = min(trials_left, self._keep_for_now + 1 - len(self._holders))
        needed = trials_left * evaluations_each * self._store.recurring_bytes / files
        free = shutil.disk_usage(self._run.path).free
        if needed > free:
            self._check_at = math.inf
            cure = "a smaller `keep_models`" if self._keep else "`keep_models=3`"
            notify(
                f"The models still to come need about {needed / 1e6:,.0f} MB, and the disk has "
                f"{free / 1e6:,.0f} MB free. Make room, or run the cell again with {cure}."
            )

    def _trim(self, keep: int, ranking: Ranking) -> None:
        run, whole, doomed = self._run, 0, set()
        holders = self._holders.values()
        if not any(map(ranking.ranks, holders)):
            return
        spared = self._spared if any(map(ranking.can_win, holders)) else self._spared | self._stored
        for trial in ranking.order(holders):
            # Only a better trial that has all of its own models takes another's away.
            if whole < keep:
                whole += has_models(run, trial)
            elif trial.number not in spared:
                doomed.add(self._holders.pop(trial.number).number)
        if doomed and self._keep:
            self._store.remove(doomed, self._keep)
