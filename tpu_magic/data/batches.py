"""The one way in which data reaches the devices: tables, and lines of row numbers in them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpu_magic.data.arrays import leaves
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

    @property
    def steps(self) -> int:
        return sum(map(len, self.blocks))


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
