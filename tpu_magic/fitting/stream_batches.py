"""Batches from a stream: a generator, PyDataset, tf.data set or another loader."""

import itertools
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import numpy as np

from tpu_magic.common.activity import Activity, doing
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data.arrays import leaves, map_leaves, named_leaves, nested_like, rows_of
from tpu_magic.data.batches import Batches, Block, Chunk, Source, steps_in_a_chunk
from tpu_magic.data.streams import Stream
from tpu_magic.data.table import Batch, Table, with_class_weights
from tpu_magic.fitting.context import current_context

Item = TypeVar("Item")

# Python reads nothing ahead by itself, so the devices would idle while a pass's one chunk is read.
_FEWEST_CHUNKS_FROM_PYTHON = 4
# Handing tiny batches from thread to thread takes longer than making them.
_FEWEST_BYTES_READ_AHEAD = 1 << 20


@dataclass(eq=False)
class _Cursor:
    """A reader that lasts from one epoch to the next. Those who share chunks share it too."""

    stream: Stream
    batches: Iterator[Batch] = field(default_factory=lambda: iter(()))
    position: int = 0  # The batches that it has given.
    in_round: int = 0  # Since the stream last started.


class StreamBatches(Batches):
    """The stream's own batches, in its order, from its start in each pass.

    With `continues` and a step count, as in training, a pass goes on where the last one stopped,
    and the stream starts again whenever it ends. `is_watched` says that the user's code runs
    between two passes, where it could change the batches to come.
    """

    def __init__(
        self,
        stream: Stream,
        steps: int | None = None,
        epochs: int = 1,
        *,
        class_weight: Mapping[Any, float] | None = None,
        continues: bool = False,
        is_watched: bool = False,
    ) -> None:
        self._stream, self._asked_steps, self._class_weight = stream, steps, class_weight
        self._continues = continues and steps is not None
        self._sample = self._ready(stream.peek())
        self._passes: WeakSet[Generator[Batch, None, None]] = WeakSet()
        self.cursor = _Cursor(stream)
        self.position = 0  # The batches that its passes have taken from a cursor.
        self._clock = current_context().reading
        self._is_even = True  # Whether all rows so far had the shapes of the first.
        self.epochs, self.bare, self.can_start_again = epochs, stream.bare, stream.restartable
        known = min(filter(None, (steps, stream.length)), default=None)
        self.steps = steps if self._continues else known
        most = self._most_steps(stream.peek())
        self.shapes = [(most, rows_of(self._sample))]
        self.capacity = most * rows_of(self._sample)
        is_large = most * sum(a.nbytes for a in leaves(self._sample)) >= _FEWEST_BYTES_READ_AHEAD
        self._reads_ahead = is_large and not (is_watched and self._continues)

    @property
    def source(self) -> Source:
        stream, weights = self._stream, tuple(dict(self._class_weight or {}).items())
        place = (self._asked_steps, self._continues, self.position, stream.shuffles, weights)
        own = place if stream.restartable else self
        return Source(id(stream.given), own, stream.is_python, stream.is_exclusive)

    def sample(self) -> Batch:
        return self._sample

    def digest(self) -> str:
        return f"{self.steps} of {map_leaves(lambda array: str(array.dtype), self._sample)}"

    def skip_pass(self) -> None:
        # It may count its epochs, to reshuffle or to follow a schedule.
        self._stream.begin_epoch()
        self._stream.end_epoch()

    def follow(self, leader: Batches) -> None:
        assert isinstance(leader, StreamBatches)
        self.cursor, self.position = leader.cursor, leader.position

    def close(self) -> None:
        self.cursor = _Cursor(self._stream)
        for running in self._passes:
            running.close()

    def batches(self) -> Iterator[Batch]:
        return self._timed(map(self._ready, self._pass()), nullcontext)

    def chunks(self) -> Iterator[Chunk]:
        if self._reads_ahead:
            self._stream.read_ahead(self.shapes[0][0])
        return self._timed(self._gathered(), partial(doing, Activity.WAITING_FOR_DATA))

    def _gathered(self) -> Iterator[Chunk]:
        """A chunk ends where it is full, or where the rows change their shape."""
        held: list[Batch] = []
        form = _form_of(self._stream.peek())
        most, size = self.shapes[0]
        for batch in self._pass():
            rows, is_alike = rows_of(batch), _form_of(batch) == form
            if held and not (is_alike and rows <= size):
                yield self._chunk(held, most * size)
            # Rows of changing shapes seldom fill a chunk, and padding it would cost in each step.
            self._is_even &= is_alike
            if not self._is_even:
                most, size = 1, rows
            elif rows > size:
                most, size = self._most_steps(batch), rows
            held.append(batch)
            if len(held) == most:
                yield self._chunk(held, most * size)
        if held:
            yield self._chunk(held, most * size)

    def _most_steps(self, batch: Batch) -> int:
        fewest = _FEWEST_CHUNKS_FROM_PYTHON if self._stream.is_python else 1
        return steps_in_a_chunk(batch, self.steps and -(-self.steps // fewest))

    def _chunk(self, held: list[Batch], capacity: int) -> Chunk:
        """Empties `held`."""
        columns = list(zip(*map(leaves, held), strict=True))
        blocks: list[Block] = []
        rows = 0
        for size, alike in itertools.groupby(map(len, columns[0])):
            start, rows = rows, rows + size * len(list(alike))
            blocks.append(np.arange(start, rows, dtype=np.int32).reshape(-1, size))
        joined = held[0] if len(held) == 1 else nested_like(held[0], map(np.concatenate, columns))
        held.clear()
        return Chunk(Table(self._ready(joined), rows), blocks, capacity)

    def _ready(self, batch: Batch) -> Batch:
        """With its values checked, in the device's types."""
        table = Table(batch, rows_of(batch), self._stream.labels)
        table.warn_of_nan()
        batch = table.take(slice(None))
        return with_class_weights(batch, self._class_weight) if self._class_weight else batch

    def _timed(self, items: Iterator[Item], signal: Callable[[], Any]) -> Iterator[Item]:
        while True:
            started = time.perf_counter()
            with signal():
                item = next(items, None)
            self._clock.add(time.perf_counter() - started)
            if item is None:
                return
            yield item

    def _pass(self) -> Iterator[Batch]:
        running = self._epoch()
        self._passes.add(running)
        return running

    def _epoch(self) -> Generator[Batch, None, None]:
        # A cursor that is further on was shared with another, who has read on.
        if not self._continues or self.cursor.position != self.position:
            self.cursor = _Cursor(self._stream)
        stream = self.cursor.stream
        stream.begin_epoch()
        try:
            yield from self._next_steps() if self._continues else self._from_start()
        finally:
            stream.end_epoch()

    def _from_start(self) -> Iterator[Batch]:
        batch = None
        for batch in itertools.islice(self._stream.open(), self._asked_steps):
            yield batch
        if batch is None:
            raise self._ran_out()

    def _next_steps(self) -> Iterator[Batch]:
        while self.cursor.position < self.position:
            self._next(is_first=False)
        for step in range(self._asked_steps or 0):
            batch = self._next(is_first=step == 0)
            self.position += 1
            yield batch

    def _next(self, is_first: bool) -> Batch:
        cursor, stream = self.cursor, self.cursor.stream
        batch = None if cursor.in_round == stream.length else next(cursor.batches, None)
        if batch is None:
            if cursor.position and not is_first:
                stream.end_epoch()
                stream.begin_epoch()
            cursor.batches, cursor.in_round = stream.open(), 0
            batch = next(cursor.batches, None)
        if batch is None:
            raise self._ran_out()
        cursor.position += 1
        cursor.in_round += 1
        return batch

    def _ran_out(self) -> TpuMagicError:
        return TpuMagicError(
            f"`{self._stream.name}` ran out of batches and cannot start again. Make it loop for "
            "ever and pass a number of steps, or use a keras.utils.PyDataset."
        )


def _form_of(batch: Batch) -> list[Any]:
    """Equal for batches whose rows can be in one table."""
    return [(name, array.shape[1:], array.dtype) for name, array in named_leaves(batch, "")]
