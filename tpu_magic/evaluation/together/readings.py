"""One reading of a stream for all evaluations that are about to make the same pass over it."""

import itertools
from collections import defaultdict
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data.batches import Batches, Source
from tpu_magic.evaluation.together.tasks import Task
from tpu_magic.fitting.on_jax.requests import Request


@dataclass(eq=False)
class _Link:
    """A place in a pass. It lives, with its chunk, until the last reader has gone by."""

    number: int = 0  # In the order in which all chunks of the scan were read.
    chunk: Any = None  # None at the end of the pass.
    error: Exception | None = None
    following: "_Link | None" = None  # None until it has been read.


@dataclass(eq=False)
class _Reading:
    chunks: Iterator[Any]
    readers: dict[int, Batches]  # By their tasks' numbers. The first one's stream is read.
    start: _Link | None  # None once the second chunk has been asked for: it is too late to join.


class Readings:
    def __init__(self) -> None:
        self.readers: dict[int, WeakSet[Task]] = defaultdict(WeakSet)  # By the id of the stream.
        self._open: dict[Source, _Reading] = {}
        self._numbers = itertools.count()

    def can_join(self, task: Task, source: Source | None) -> bool:
        """A task joins only an older one's reading, because it may outlive a younger one."""
        reader, reading = task.number, self._open.get(source) if source else None
        return bool(reading and reader > min(reading.readers) and reader not in reading.readers)

    def chunks(
        self, task: Task, request: Request, source: Source
    ) -> Generator[tuple[int, Any], None, None]:
        """The pass's chunks with their numbers. Whoever needs one first reads it."""
        if not self.can_join(task, source):
            self._open[source] = _Reading(iter(request.chunks), {}, _Link())
        reading = self._open[source]
        reading.readers[task.number] = request.batches
        link = reading.start
        assert link is not None
        try:
            while (following := link.following or self._read(reading, link)) and link.chunk:
                yield link.number, link.chunk
                link = following
                self._close(source, reading)
            if link.error:
                raise link.error
        finally:
            self._close(source, reading)
            if task.number == min(reading.readers):
                reading.chunks = _cut_short()

    def _read(self, reading: _Reading, link: _Link) -> _Link:
        try:
            link.number, link.chunk = next(self._numbers), next(reading.chunks, None)
        except Exception as error:
            link.error = error
        if link.chunk is None and link.error is None:
            leader, *followers = reading.readers.values()
            for follower in followers:
                follower.follow(leader)
        link.following = _Link()
        return link.following

    def _close(self, source: Source, reading: _Reading) -> None:
        reading.start = None
        if self._open.get(source) is reading:
            del self._open[source]


def _cut_short() -> Iterator[Any]:
    raise TpuMagicError(
        "The evaluation that read this stream for the others has failed. Pass `together=1`."
    )
    yield
