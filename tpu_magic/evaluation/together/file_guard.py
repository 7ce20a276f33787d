"""Keeping evaluations' use of files, and their other effects outside, in their own order."""

import os
import shutil
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tpu_magic.common.notices import notify
from tpu_magic.evaluation.together.effects import Access, observing
from tpu_magic.evaluation.together.files import Files, library_folders, patterns_of
from tpu_magic.evaluation.together.flight import Flight
from tpu_magic.evaluation.together.task import Task


class FileGuard:
    def __init__(self, flight: Flight) -> None:
        self._flight = flight
        self._files: dict[Task, Files] = {}  # Of those that are or were in flight side by side.
        self._ignored = library_folders()
        flight.on_restart = self._undo

    @contextmanager
    def watching(self) -> Iterator[None]:
        with observing(self) as self.take_in_imports:
            yield

    def start(self, task: Task) -> None:
        oldest = self._flight.tasks[0].number
        self._files = {t: files for t, files in self._files.items() if t.last_beside >= oldest}
        if not self._flight.shared:
            self._files[task] = Files.of(task.evaluation)

    def claim(self, task: Task, callbacks: Sequence[Any]) -> None:
        """Checkpoints under a name that is an evaluation's own need not wait for its turn."""
        if (files := self._files.get(task)) is None:
            return
        for given, pattern in patterns_of(callbacks):
            if files.is_own(pattern, "write") or pattern in files.claimed:
                continue
            if any(theirs.overlaps(pattern) for _, theirs in self._others(task)):
                self._share(task, given)
            files.claimed.append(pattern)

    def file(self, path: Any, access: Access) -> None:
        task = self._flight.current()
        if task not in self._files or not isinstance(path, str | bytes | os.PathLike):
            return
        given, files = os.fsdecode(path), self._files[task]
        if given.startswith(self._ignored) or given in (":memory:", "") or "\0" in given:
            return
        with self._flight.running(None):
            real = os.path.realpath(given)
            is_directory, exists = os.path.isdir(real), os.path.exists(real)
        if access == "own":
            files.own.append(real)
        if real.startswith(self._ignored) or files.is_own(real, access) or _is_importing():
            return
        if access in ("read", "make") and (is_directory or files.needs_directory(real)):
            return
        if access in ("read", "list"):
            self._read(task, given, real, access)
        elif access != "create" or not is_directory:  # `tempfile` "opens" its directory.
            self._write(task, given, real, exists)

    def other(self, what: str, *, is_visible: bool) -> None:
        task = self._flight.current()
        if task not in self._files or _is_importing():
            return
        self._flight.wait_for_turn(task, what)
        if is_visible and any(other.number > task.number for other, _ in self._others(task)):
            self._flight.separate(f"they share {what}", restart=True)

    def _read(self, task: Task, given: str, real: str, access: Access) -> None:
        files = self._files[task]
        if any(theirs.changes(real, access) for _, theirs in self._others(task)):
            younger = [theirs for other, theirs in self._others(task) if other.number > task.number]
            self._share(task, given)
            if any(real in theirs.written - theirs.created for theirs in younger):
                notify(
                    f"Trial {task.evaluation.trial} read {given!r} after a later trial had "
                    "overwritten it. If that matters, scan with `together=1, fresh=True`."
                )
        (files.listed if access == "list" else files.read).add(real)

    def _write(self, task: Task, given: str, real: str, exists: bool) -> None:
        files = self._files[task]
        if task.ending or not files.has_claimed(real):
            self._flight.wait_for_turn(task, f"the file {given!r}")
            for other, theirs in self._others(task):
                if theirs.depends_on(real):
                    is_younger = other.number > task.number
                    self._flight.separate(f"they share the file {given!r}", restart=is_younger)
        elif not exists:
            files.created.add(real)
        files.written.add(real)

    def _share(self, task: Task, given: str) -> None:
        """The task goes on alone, and those after it start again."""
        self._flight.separate(f"they share the file {given!r}")
        self._flight.wait_for_turn(task)
        if any(other.number > task.number for other, _ in self._others(task)):
            self._flight.separate(f"they share the file {given!r}", restart=True)

    def _undo(self, task: Task) -> None:
        """Remove what a task that starts again has made. It may rest on a wrong view."""
        files, evaluation = self._files[task], task.evaluation
        with self._flight.running(None):
            for path in files.created:
                with suppress(OSError):
                    os.remove(path)
            for folder in {evaluation.folder, evaluation.progress_folder} - files.found:
                shutil.rmtree(folder, ignore_errors=True)

    def _others(self, task: Task) -> list[tuple[Task, Files]]:
        return [
            (other, files)
            for other, files in self._files.items()
            if other is not task and other.last_beside >= task.number and not other.ending
        ]


def _is_importing() -> bool:
    """A pause in an import would let other evaluations see a module that is half made."""
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame, _ in frames)
