"""A run's models/ folder: each frozen weight once, and no file that nothing needs."""

import hashlib
import re
import zipfile
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial

from tpu_magic.storage.drive import remove
from tpu_magic.storage.model_parts import Frozen, write_pack, write_plain
from tpu_magic.storage.records import MODEL_PART, EvaluationRecord, ModelsRemoved
from tpu_magic.storage.run_folder import MODELS, RunWriter, reporting_disk_errors

_OURS = re.compile(rf"\d+\.keras|{MODEL_PART}|\..*\.partial")


class ModelStore:
    def __init__(self, writer: RunWriter) -> None:
        self._writer, self._run = writer, writer.run
        self._folder = writer.run.path / MODELS
        self._last_frozen: Frozen = {}  # While these live, `content_of` need not fetch them again.
        self.recurring_bytes = 0  # Written, but for the first frozen weights, which others share.

    def write(
        self, record: EvaluationRecord, content: bytes, frozen: Frozen | None
    ) -> EvaluationRecord:
        """The record with its model's files, which are on disk before the journal names them."""
        self.recurring_bytes += len(content)
        number = self._run.next_model
        self._run.next_model += 1
        if frozen is None:
            parts, own = [], f"{number}.keras"
        else:
            own, self._last_frozen = f"{number}.trained.zip", frozen
            parts = [own, *self._write_frozen(frozen)]
        self._writer.write_model_file(own, content)
        return replace(record, model=f"{number}.keras", model_parts=parts)

    def join(self, record: EvaluationRecord) -> None:
        """Write a model that is stored in parts as a plain file too, under its name."""
        path = self._folder / str(record.model)
        if record.model_parts and self._run.keeps_model(record) and not zipfile.is_zipfile(path):
            own, *packs = (self._folder / name for name in record.model_parts)
            self._writer.write_model_file(path.name, partial(write_plain, own, packs))

    def remove(self, trials: Collection[int], keep_models: int) -> None:
        """Remove all models of those trials, and the frozen weights that no other has."""
        records = [each for each in self._kept() if each.number in trials]
        if records:  # It is noted first, so that a missing file is never taken for a lost one.
            self._writer.add(ModelsRemoved(sorted({str(e.model) for e in records}), keep_models))
            self._delete(_files_of(records) - _files_of(self._kept()))

    def tidy(self, joined: Collection[EvaluationRecord] | None = None) -> None:
        """Remove what a kill left between a file and its record, and what was trained again.

        With `joined`, only those of the models in parts keep a plain file.
        """
        if not self._folder.is_dir():
            return
        needed = _files_of(self._kept())
        if joined is not None:
            in_parts = {each.model for each in self._kept() if each.model_parts}
            needed -= in_parts - {each.model for each in joined}
        with reporting_disk_errors(self._run.path):
            names = {path.name for path in self._folder.iterdir() if _OURS.fullmatch(path.name)}
        self._delete(names - needed)

    def _write_frozen(self, frozen: Frozen) -> list[str]:
        """Write the weights that the run lacks, and return the files that hold them all."""
        packs = sorted(path.name for path in self._folder.glob("frozen-*.npz"))
        homes = {digest: pack for pack in packs for digest in self._run.frozen_in(pack) or ()}
        if new := {digest: array for digest, array in frozen.items() if digest not in homes}:
            self.recurring_bytes += sum(array.nbytes for array in new.values()) if homes else 0
            pack = f"frozen-{hashlib.sha256(' '.join(sorted(new)).encode()).hexdigest()[:16]}.npz"
            self._writer.write_model_file(pack, partial(write_pack, new))
            self._run.packs[pack] = frozenset(new)
            homes.update(dict.fromkeys(new, pack))
        return sorted({homes[digest] for digest in frozen})

    def _kept(self) -> list[EvaluationRecord]:
        """A trial that runs again keeps its old models until it has finished."""
        run = self._run
        counted = (each for trial in run.trials.values() for each in trial.evaluations)
        return list(filter(run.keeps_model, (*counted, *run.evaluations.values())))

    def _delete(self, names: Iterable[str]) -> None:
        with reporting_disk_errors(self._run.path):
            for name in names:
                remove(self._folder / name)


def _files_of(records: Iterable[EvaluationRecord]) -> set[str]:
    return {name for each in records for name in (str(each.model), *each.model_parts)}
