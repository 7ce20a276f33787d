"""A run's models/ folder: each frozen weight once, and only the models that are to stay."""

import hashlib
import math
import re
import shutil
import zipfile
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.evaluation.runner import Outcome
from tpu_magic.search.confirmation import ranking_of
from tpu_magic.storage import EvaluationRecord, Ranking, RunWriter, Session, StoredRun, TrialRecord
from tpu_magic.storage.disk import remove
from tpu_magic.storage.model_parts import Frozen, write_joined, write_pack
from tpu_magic.storage.records import MODEL_PART, ModelsRemoved
from tpu_magic.storage.run_folder import MODELS, reporting_disk_errors

_OURS = re.compile(rf"\d+\.keras|{MODEL_PART}|\..*\.partial")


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
        self._writer, self._run, self._folder = writer, writer.run, writer.run.path / MODELS
        self._keep = session.keep_models
        self._spared, self._stored = set(session.spared), set(writer.run.trials)
        # Any finalist may win, also of an earlier confirmation, so all keep theirs until one has.
        earlier = writer.run.confirmation.numbers if writer.run.confirmation else []
        self._keep_for_now = self._keep and max(self._keep, session.confirm, len(earlier))
        self._holders: dict[int, TrialRecord] = {}
        self._last_frozen: Frozen = {}  # While these live, `content_of` need not fetch them again.
        self._recurring_bytes = 0  # Written, but for the first frozen weights, which others share.
        self._check_at: float = 1  # Files written.
        self._tidy()

    def store(self, record: EvaluationRecord, outcome: Outcome) -> EvaluationRecord:
        """Write the evaluation's model. Returns its record with the files' names."""
        if outcome.model is None:
            return record
        number = self._run.next_model
        self._run.next_model += 1
        name, parts = f"{number}.keras", []
        if outcome.frozen is not None:
            parts = [f"{number}.trained.zip", *self._write_frozen(outcome.frozen)]
        self._writer.write_model_file(parts[0] if parts else name, outcome.model)
        self._recurring_bytes += len(outcome.model)
        self.custom_objects[name] = outcome.custom_objects
        return replace(record, model=name, model_parts=parts)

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
        self._tidy(joined=models)
        try:
            for record in filter(self._run.keeps_model, models):
                parts = [self._folder / name for name in record.model_parts]
                if parts and not zipfile.is_zipfile(self._folder / str(record.model)):
                    self._writer.write_model_file(str(record.model), partial(write_joined, parts))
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
        needed = trials_left * evaluations_each * self._recurring_bytes / files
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
        records = [each for each in self._kept() if each.number in doomed] if doomed else []
        if records and self._keep:
            # It is noted first, so that a missing file is never taken for a lost one.
            self._writer.add(ModelsRemoved(sorted({str(e.model) for e in records}), self._keep))
            self._tidy()

    def _tidy(self, joined: Collection[EvaluationRecord] | None = None) -> None:
        """Remove the files of ours that no record needs, such as those that a kill left.

        With `joined`, only those of the models in parts keep a plain file.
        """
        self._writer.check_lock()  # Another writer's models would seem to have no record.
        kept = self._kept()
        needed = {name for each in kept for name in each.model_parts or [str(each.model)]}
        needed |= {str(each.model) for each in (kept if joined is None else joined)}
        with reporting_disk_errors(self._run.path):
            for path in list(self._folder.glob("*")):
                if _OURS.fullmatch(path.name) and path.name not in needed:
                    remove(path)

    def _kept(self) -> list[EvaluationRecord]:
        return list(filter(self._run.keeps_model, self._run.current_evaluations()))

    def _write_frozen(self, frozen: Frozen) -> list[str]:
        """Write the weights that the run lacks, and return the files that hold them all."""
        self._last_frozen = frozen
        packs = sorted(path.name for path in self._folder.glob("frozen-*.npz"))
        homes = {digest: pack for pack in packs for digest in self._run.frozen_in(pack) or ()}
        if new := {digest: array for digest, array in frozen.items() if digest not in homes}:
            self._recurring_bytes += sum(array.nbytes for array in new.values()) if homes else 0
            pack = f"frozen-{hashlib.sha256(' '.join(sorted(new)).encode()).hexdigest()[:16]}.npz"
            self._writer.write_model_file(pack, partial(write_pack, new))
            self._run.packs[pack] = frozenset(new)
            homes.update(dict.fromkeys(new, pack))
        return sorted({homes[digest] for digest in frozen})
