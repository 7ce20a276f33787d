"""The one way in which data reaches the devices: tables, and lines of row numbers in them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tpu_magic.data.arrays import device_dtype, leaves, map_leaves
from tpu_magic.data.digest import digest_of
from tpu_magic.data.table import Batch, Table

Block = NDArray[np.int32]  # Steps of one batch size: a line of row numbers for each.

# A call cannot be interrupted and moves no progress bar, so a long epoch takes several.
MAX_STEPS_IN_A_CALL = 256
CHUNK_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive batches as one small table, in the device's types and in memory of its own."""

    table: Table
    blocks: list[Block]
    capacity: int  # Padded to this many rows, chunks of one row shape share their programs.


class Source(NamedTuple):
    """Where the next pass over a stream comes from. Passes with equal ones can share chunks."""

    stream: int  # The id of the user's object.
    place: Hashable  # How it is read, and from which batch on.
    is_python: bool  # Whether reading runs the user's Python on the reader's thread.
    is_exclusive: bool  # Whether one pass could change what another, which is under way, reads.


class Batches(ABC):
    """The batches that one call of `fit`, `evaluate` or `predict` reads, pass after pass.

    A pass comes in chunks, whatever the data is. A chunk is read only when it is asked for, so a
    caller that has just started the devices reads the next one while they work:

        for chunk in batches.chunks():
            table = put(chunk.table)
            for block in chunk.blocks:
                start_steps(table, block)

    Arrays also have a whole `table`, which can stay on the devices for all passes.
    """

    steps: int | None  # In a pass, where that is known.
    epochs: int  # In the whole call.
    # For each batch size that is known beforehand: the most steps in a block, and the size.
    shapes: list[tuple[int, int]]
    bare: bool  # Whether Keras would hand a step `x` alone, in no tuple.
    capacity: int  # Of a chunk of batches like `sample()`.
    table: Table | None = None
    can_start_again = True

    @property
    def source(self) -> Source | None:
        return None

    @property
    def rows_to_read(self) -> int:
        """About as many as the whole call reads."""
        return self.epochs * (self.steps or MAX_STEPS_IN_A_CALL) * self.shapes[0][1]

    @abstractmethod
    def sample(self) -> Batch:
        """A batch of the usual shape. Reading it moves nothing."""

    @abstractmethod
    def chunks(self) -> Iterator[Chunk]:
        """One pass."""

    @abstractmethod
    def batches(self) -> Iterator[Batch]:
        """One pass, with nothing read ahead: for callbacks that act on each batch."""

    @abstractmethod
    def digest(self) -> str:
        """Equal for arrays that give the same batches, and for streams of the same layout."""

    def blocks(self) -> list[Block]:
        """One pass, as row numbers in `table`."""
        return []

    def in_blocks(self) -> Iterator[tuple[Table, Block]]:
        """One pass, for a caller that gathers the rows on the host."""
        if self.table:
            return ((self.table, block) for block in self.blocks())
        return ((chunk.table, block) for chunk in self.chunks() for block in chunk.blocks)

    def go_to_epoch(self, epoch: int) -> None:  # noqa: B027
        """Counted from the call's `initial_epoch`. Epochs may be skipped, but never go back."""

    def skip_pass(self) -> None:  # noqa: B027
        """Stand in for a pass that ran before the call was resumed."""

    def follow(self, leader: "Batches") -> None:  # noqa: B027
        """Go on from where `leader` is, whose chunks have served for this one's pass too."""

    def close(self) -> None:  # noqa: B027
        """Stop reading."""


def steps_in_a_chunk(batch: Batch, steps: int | None) -> int:
    """For batches like this one, in a pass of `steps`."""
    nbytes = sum(math.prod(array.shape) * array.dtype.itemsize for array in leaves(batch))
    most = min(CHUNK_BYTES // max(1, nbytes), MAX_STEPS_IN_A_CALL)
    return max(1, min(most, steps or most))


def cut_into_batches(order: NDArray[np.int32], batch_size: int) -> list[Block]:
    """The full batches, and the short one that remains."""
    full = len(order) - len(order) % batch_size
    blocks = [order[:full].reshape(-1, batch_size), order[None, full:]]
    return [block for block in blocks if block.size]


class TableBatches(Batches):
    """Keras's own batches of a table: the last of each round over the rows may be short.

    With `continues`, as in training, an epoch goes on where the last one stopped, and the rows
    never run out. They depend only on the epoch's number and on one seed, which is drawn here.
    """

    table: Table
    steps: int

    def __init__(
        self,
        table: Table,
        batch_size: int,
        steps: int | None = None,
        epochs: int = 1,
        *,
        shuffle: bool | str = False,
        continues: bool = False,
    ) -> None:
        self.table, self.epochs = table, epochs
        self.bare = len(table.arrays) == 1 and not isinstance(table.arrays[0], tuple | list)
        self._batch_size = batch_size = min(batch_size, table.rows)
        self._shuffle = shuffle
        self._round_steps = whole = -(-table.rows // batch_size)
        self.steps = (steps or whole) if continues else min(steps or whole, whole)
        self.shapes = [(self.steps, batch_size)]
        short = table.rows % batch_size
        if short and self.steps * (epochs if continues else 1) >= whole:
            self.shapes = [(min(self.steps, whole - 1), batch_size), (1, short)]
        self.capacity = steps_in_a_chunk(self.sample(), self.steps) * batch_size
        # Seeded from NumPy's global generator, which keras.utils.set_random_seed sets.
        self._seed = np.random.randint(2**31) if shuffle else 0
        self._random = np.random.default_rng(self._seed)
        self._epoch = 0
        self._rounds_drawn = 0
        self._last_round = np.empty(0, np.int32)

    def sample(self) -> Batch:
        return self.table.take(np.zeros(self._batch_size, np.int32))

    def digest(self) -> str:
        arrays = self.table.arrays
        types = repr(map_leaves(lambda a: (a.shape, a.dtype, device_dtype(a.dtype)), arrays))
        values = digest_of(((types, array) for array in leaves(arrays)), xxhash.xxh3_128)
        layout = f"{self.steps} {self._batch_size} {self.table.rows}"
        return f"{values} {layout} {self._shuffle} {self._seed}"

    def go_to_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def blocks(self) -> list[Block]:
        size = self._batch_size
        step, end = self._epoch * self.steps, (self._epoch + 1) * self.steps
        pieces = []
        while step < end:
            number, first = divmod(step, self._round_steps)
            count = min(end - step, self._round_steps - first)
            pieces.append(self._round(number)[first * size : (first + count) * size])
            step += count
        if self.table.rows % size == 0:
            return [np.concatenate(pieces).reshape(-1, size)]
        return [block for piece in pieces for block in cut_into_batches(piece, size)]

    def chunks(self) -> Iterator[Chunk]:
        most = self.capacity // self._batch_size

        def chunk(lines: Block) -> Chunk:
            table = Table(self.table.take(lines.ravel()), lines.size)
            in_order = np.arange(lines.size, dtype=np.int32).reshape(lines.shape)
            return Chunk(table, [in_order], self.capacity)

        first, *others = (b[at : at + most] for b in self.blocks() for at in range(0, len(b), most))
        ready = chunk(first)
        with ThreadPoolExecutor(1) as thread:  # The rows may be on a disk.
            for lines in others:
                following = thread.submit(chunk, lines)
                yield ready
                ready = following.result()
        yield ready

    def batches(self) -> Iterator[Batch]:
        return (self.table.take(line) for block in self.blocks() for line in block)

    def _round(self, number: int) -> NDArray[np.int32]:
        while self._rounds_drawn <= number:  # Skipped rounds are drawn too, for the later ones.
            self._last_round = self._draw_round()
            self._rounds_drawn += 1
        return self._last_round

    def _draw_round(self) -> NDArray[np.int32]:
        order = np.arange(self.table.rows, dtype=np.int32)
        if self._shuffle == "batch":
            blocks = cut_into_batches(order, self._batch_size)
            return np.concatenate([self._random.permuted(b, axis=1).ravel() for b in blocks])
        if self._shuffle:
            self._random.shuffle(order)
        return order
