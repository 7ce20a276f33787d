"""An experiment's runs, run-001 and so on: finding one, reading it, and writing to it."""

import errno
import json
import os
import re
import secrets
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.storage import disk, records
from tpu_magic.storage.migration import JournalMigration, migrated_header
from tpu_magic.storage.records import FORMAT, EvaluationRecord, Header, Place, Purpose, Session
from tpu_magic.storage.trials import TrialRecord, sum_up

HEADER = "run.json"
JOURNAL = "journal.jsonl"
MODELS = "models"
_WAY_OUT = "pass `fresh=True` for a separate run"
_RUN_NAME = re.compile(r"run-(\d+)")


@dataclass
class StoredRun:
    """What a run's header and journal add up to."""

    path: Path
    header: Header
    session: Session | None = None
    trials: dict[int, TrialRecord] = field(default_factory=dict)
    finished_in: dict[int, Session] = field(default_factory=dict)  # By trial.
    samples: dict[str, list[int]] = field(default_factory=dict)
    mutated_globals: list[dict[str, str]] = field(default_factory=list)
    files_used: list[records.FilesUsed] = field(default_factory=list)
    started: dict[int, records.TrialStart] = field(default_factory=dict)  # The finished trials too.
    # By the trial's number, the purpose and the place.
    evaluations: dict[tuple[int, Purpose, Place], EvaluationRecord] = field(default_factory=dict)
    confirmation: records.Confirmation | None = None  # The last, which later trials may outdate.
    removed_models: dict[str, int] = field(default_factory=dict)  # With the `keep_models`.
    next_model: int = 0  # No record names a file of this number, or of a higher one.
    packs: dict[str, frozenset[str] | None] = field(default_factory=dict)  # For `frozen_in`.

    def add(self, entry: records.JournalEntry) -> None:
        match entry:
            case Session():
                if self.session and self.session.metric != entry.metric:
                    self.name_bare_numbers(entry.metric)
                self.session = entry
            case records.Sample():
                self.samples[entry.drawn_for] = entry.points
            case records.MutatedGlobals():
                self.mutated_globals.append(entry.identity)
            case records.FilesUsed():
                self.files_used.append(entry)
            case records.TrialStart():
                self.started[entry.number] = entry
            case EvaluationRecord():
                self.evaluations[entry.number, entry.purpose, entry.place] = entry
                if entry.model:
                    self.next_model = max(self.next_model, int(Path(entry.model).stem) + 1)
            case records.TrialEnd():
                if self.session is None:
                    raise ValueError("a trial comes before any session")
                self.trials[entry.number] = self._trial_of(entry)
                self.finished_in[entry.number] = self.session
            case records.Confirmation():
                if not self.trials.keys() >= set(entry.numbers):
                    raise ValueError("a finalist is not among the trials")
                self.confirmation = entry
            case records.ModelsRemoved():
                self.removed_models |= dict.fromkeys(entry.models, entry.keep_models)

    def _trial_of(self, finished: records.TrialEnd) -> TrialRecord:
        number = finished.number
        try:
            counted = [self.evaluations[number, "search", (f, r)] for f, r in finished.evaluations]
            return sum_up(self.started[number], counted, finished)
        except LookupError:
            raise ValueError(f"an earlier record of trial {number} is missing") from None

    def use_params(self, number: int, params: dict[str, Any]) -> None:
        """Give a trial a scan's own values, in place of those that were read from disk."""
        self.started[number] = replace(self.started[number], params=params)
        if number in self.trials:
            self.trials[number] = replace(self.trials[number], params=params)

    def name_bare_numbers(self, metric: str) -> None:
        """A score that the function gave no name is whatever the scan's `metric` calls it."""
        results = (*self.trials.values(), *self.current_evaluations())
        unnamed = [result.metrics for result in results if result.is_unnamed]
        unnamed += [trial.spread for trial in self.trials.values() if trial.is_unnamed]
        for scores in unnamed:
            if len(scores) == 1:
                scores[metric] = scores.popitem()[1]

    def current_evaluations(self) -> list[EvaluationRecord]:
        """The latest, and any older ones that count until their trial has finished again."""
        counted = (each for trial in self.trials.values() for each in trial.evaluations)
        return [*counted, *self.evaluations.values()]

    def model_path(self, result: EvaluationRecord) -> Path | None:
        return None if result.model is None else self.path / MODELS / result.model

    def has_lost_model(self, result: EvaluationRecord) -> bool:
        """A cloud drive uploads files in no fixed order, and may lose or cut the last ones."""
        path = self.model_path(result)
        if path is None or result.status != "completed" or result.model in self.removed_models:
            return False
        own, *packs = result.model_parts or [path.name]
        return not zipfile.is_zipfile(path.with_name(own)) or not all(map(self.frozen_in, packs))

    def misses_model(self, result: EvaluationRecord) -> bool:
        """Whether it had one, that is lost or removed."""
        return result.model in self.removed_models or self.has_lost_model(result)

    def keeps_model(self, result: EvaluationRecord) -> bool:
        """Whether it had one, that `keep_models` has not removed."""
        return result.model is not None and result.model not in self.removed_models

    def frozen_in(self, pack: str) -> frozenset[str] | None:
        """The digests of a file's frozen weights, or None if it is lost. Each is read once."""
        if pack not in self.packs:
            self.packs[pack] = None
            # zipfile has many errors for a file that is cut or spoilt.
            with suppress(Exception), zipfile.ZipFile(self.path / MODELS / pack) as archive:
                if archive.testzip() is None:
                    self.packs[pack] = frozenset(Path(name).stem for name in archive.namelist())
        return self.packs[pack]

    def refit_of(self, trial: TrialRecord) -> EvaluationRecord | None:
        """The trial's latest refit, which may have failed."""
        return self.evaluations.get((trial.number, "refit", (0, 0)))

    def has_any(self, purpose: Purpose) -> bool:
        return any(each.purpose == purpose for each in self.evaluations.values())

    def shown_trials(self) -> list[TrialRecord]:
        """The trials of the last scan, in the order of their rows."""
        left_out = self.session.left_out if self.session else ()
        return [self.trials[number] for number in sorted(self.trials.keys() - left_out)]


def read_header(path: Path) -> Header:
    with disk.reporting_damage(path / HEADER, _WAY_OUT):
        stored = disk.read_object(path / HEADER)
        is_current = disk.checked_format(path, stored, FORMAT, _WAY_OUT) == FORMAT
        return records.from_json(Header, stored if is_current else migrated_header(stored))


def read_run(path: Path) -> StoredRun:
    """Read a run without changing it. A scan may be writing to it."""
    run = StoredRun(path, read_header(path))
    migration = JournalMigration(run.header.identity) if run.header.format < FORMAT else None
    with disk.reporting_damage(path / JOURNAL, _WAY_OUT):
        for number, line in disk.read_journal(path / JOURNAL):
            try:
                if line.keys() == {"format"}:  # The run went on here, under a later release.
                    disk.checked_format(path, line, FORMAT, _WAY_OUT)
                    migration = None
                    continue
                for content in migration.records_of(line) if migration else [line]:
                    if (kind := records.KINDS.get(str(content.get("kind")))) is None:
                        raise ValueError(f"`kind` is {content.get('kind')!r:.60}")
                    run.add(records.from_json(kind, content))
            except ValueError as error:
                raise ValueError(f"in line {number}, {error}") from None
    return run


@dataclass
class RunWriter:
    """Adds to a run. Whatever a method adds is on disk when it returns."""

    run: StoredRun
    check_lock: Callable[[], None]

    def add(self, *entries: records.JournalEntry) -> None:
        self.check_lock()
        with reporting_disk_errors(self.run.path):
            disk.append_to_journal(self.run.path / JOURNAL, *map(records.to_json, entries))
        for entry in entries:
            self.run.add(entry)

    def write_model_file(self, name: str, content: bytes | Callable[[Path], object]) -> None:
        """A file in models/ that is whole if it is there. `content` may write to a given path."""
        self.check_lock()
        folder = self.run.path / MODELS
        with reporting_disk_errors(self.run.path):
            folder.mkdir(exist_ok=True)
            disk.replace_durably(folder / name, content, folder / f".{name}.partial")


@contextmanager
def writing(path: Path) -> Iterator[RunWriter]:
    """Be the run's only writer for a block."""
    with ExitStack() as stack:
        with reporting_disk_errors(path):
            check_lock = stack.enter_context(disk.locked(path, "scan", _WAY_OUT))
            run = read_run(path)
            disk.mend_journal(path / JOURNAL)
            if run.header.format < FORMAT:
                disk.append_to_journal(path / JOURNAL, {"format": FORMAT})
        yield RunWriter(run, check_lock)


@contextmanager
def reporting_disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise disk_error(path, error) from error


def disk_error(path: Path, error: OSError) -> TpuMagicError:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    cure = "Free some space" if is_full else "Fix that, or pass another `directory=`,"
    return TpuMagicError(
        f"The scan in {path} cannot write to disk: {error.strerror or error}. Finished trials "
        f"are kept. {cure} and run the cell again to go on."
    )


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
    disk.refuse_unmounted_drive(folder)
    return folder


def runs_of(experiment: Path) -> list[Path]:
    """The run folders, newest first."""
    if not os.path.isdir(experiment):
        return []
    runs = [path for path in experiment.iterdir() if _RUN_NAME.fullmatch(path.name)]
    return sorted(runs, key=_number, reverse=True)


def find_run(path: str | os.PathLike[str]) -> Path:
    """`path` if it is a run, or the newest run of the experiment that it is."""
    if not isinstance(path, str | os.PathLike):
        raise TpuMagicError(f"`path` is {path!r:.60}. Pass a folder, such as 'scans/digits'.")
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
            disk.write_durably(
                draft / HEADER, json.dumps(records.to_json(header), indent=2).encode() + b"\n"
            )
            disk.write_durably(draft / JOURNAL, b"")
            while True:
                number = max(map(_number, runs_of(experiment)), default=0) + 1
                path = experiment / f"run-{number:03}"
                try:
                    return draft.rename(path)
                except OSError:
                    if not path.exists():  # Otherwise another scan was quicker.
                        raise
        finally:
            disk.remove(draft)


def _number(run: Path) -> int:
    return int(run.name.removeprefix("run-"))
