"""Which rows of a table each step reads."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tpu_magic.data.batches import BatchPlan
from tpu_magic.data.table import Batch, Table

Block = NDArray[np.int32]  # Steps of one batch size: a line of row numbers for each.


class ArrayFeed(ABC):
    table: Table
    steps: int
    shapes: list[tuple[int, int]]  # Of the blocks of each epoch.
    epochs: int  # In the whole call.

    @property
    def rows_to_read(self) -> int:
        return self.epochs * sum(steps * size for steps, size in self.shapes)

    @abstractmethod
    def blocks(self) -> list[Block]:
        """The steps of the next epoch."""

    def batches(self) -> Iterator[Batch]:
        return (self.table.take(line) for block in self.blocks() for line in block)

    def sample(self) -> Batch:
        return self.table.take(np.zeros(self.shapes[0][1], np.int32))

    def close(self) -> None:  # noqa: B027
        """Arrays hold nothing open."""


class TrainingRows(ArrayFeed):
    """Batches of one shape from pass after pass over the rows, so that they never run out."""

    def __init__(
        self, table: Table, plan: BatchPlan, shuffle: bool | str, steps: int | None, epochs: int
    ) -> None:
        self.table = table
        self.steps = steps or plan.steps
        self.shapes = [(self.steps, plan.batch_size)]
        self.epochs = epochs
        self._plan = plan
        self._shuffle = shuffle
        # Seeded from NumPy's global generator, which keras.utils.set_random_seed sets.
        self._random = np.random.default_rng(np.random.randint(2**31) if shuffle else 0)
        self._unread: Block = np.empty((0, plan.batch_size), np.int32)

    def blocks(self) -> list[Block]:
        passes = -(-(self.steps - len(self._unread)) // self._plan.steps)
        lines = np.concatenate([self._unread, *(self._one_pass() for _ in range(passes))])
        self._unread = lines[self.steps :]
        return [lines[: self.steps]]

    def _one_pass(self) -> Block:
        order = np.arange(self.table.rows, dtype=np.int32)
        if self._shuffle == "batch":
            return self._random.permuted(self._plan.batches(order), axis=1)
        if self._shuffle:
            self._random.shuffle(order)
        return self._plan.batches(order).astype(np.int32, copy=False)


class ScoringRows(ArrayFeed):
    """Each row once and in order, in Keras's own batches: the last may be short."""

    def __init__(self, table: Table, batch_size: int, steps: int | None, passes: int) -> None:
        rows = min(table.rows, batch_size * steps) if steps else table.rows
        order = np.arange(rows, dtype=np.int32)
        cut = rows - rows % batch_size
        blocks = [order[:cut].reshape(-1, batch_size), order[None, cut:]]
        self._blocks = [block for block in blocks if block.size]
        self.table = table
        self.steps = sum(map(len, self._blocks))
        self.shapes = [(len(block), block.shape[1]) for block in self._blocks]
        self.epochs = passes

    def blocks(self) -> list[Block]:
        return self._blocks
