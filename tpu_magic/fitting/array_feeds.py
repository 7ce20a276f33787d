"""Which rows of a table each step reads."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tpu_magic.data.batches import Block, cut_into_batches
from tpu_magic.data.table import Batch, Table


class ArrayFeed(ABC):
    table: Table
    steps: int
    shapes: list[tuple[int, int]]  # For each batch size: the most steps in a block, and the size.
    epochs: int  # In the whole call.

    @property
    def rows_to_read(self) -> int:
        return self.epochs * self.steps * self.shapes[0][1]

    @property
    def bare(self) -> bool:
        """Whether Keras would hand a step `x` alone, in no tuple."""
        return len(self.table.arrays) == 1 and not isinstance(self.table.arrays[0], tuple | list)

    def digest(self) -> str:
        """Equal for feeds that give the same batches in the same order."""
        return f"{self.table.digest()} {self.steps} {self.shapes[0][1]}"

    @abstractmethod
    def blocks(self) -> list[Block]:
        """The steps of the current epoch."""

    def batches(self) -> Iterator[Batch]:
        return (self.table.take(line) for block in self.blocks() for line in block)

    def sample(self) -> Batch:
        return self.table.take(np.zeros(self.shapes[0][1], np.int32))

    def close(self) -> None:  # noqa: B027
        """Arrays hold nothing open."""


class TrainingRows(ArrayFeed):
    """Batches from pass after pass over the rows, so that they never run out.

    The last batch of a pass may be short. The rows of an epoch depend only on its number and on
    one seed, which is drawn here.
    """

    def __init__(
        self, table: Table, batch_size: int, shuffle: bool | str, steps: int | None, epochs: int
    ) -> None:
        self.table = table
        self.epochs = epochs
        self._batch_size = batch_size
        self._shuffle = shuffle
        self._pass_steps = -(-table.rows // batch_size)
        self.steps = steps or self._pass_steps
        self.shapes = [(self.steps, batch_size)]
        short = table.rows % batch_size
        if short and self.steps * epochs >= self._pass_steps:
            self.shapes = [(min(self.steps, self._pass_steps - 1), batch_size), (1, short)]
        # Seeded from NumPy's global generator, which keras.utils.set_random_seed sets.
        self._seed = np.random.randint(2**31) if shuffle else 0
        self._random = np.random.default_rng(self._seed)
        self._epoch = 0
        self._passes_drawn = 0
        self._last_pass = np.empty(0, np.int32)

    def digest(self) -> str:
        return f"{super().digest()} {self.table.rows} {self._shuffle} {self._seed}"

    def go_to_epoch(self, epoch: int) -> None:
        """Counted from the call's `initial_epoch`. Epochs may be skipped, but never go back."""
        self._epoch = epoch

    def blocks(self) -> list[Block]:
        size = self._batch_size
        step, end = self._epoch * self.steps, (self._epoch + 1) * self.steps
        pieces = []
        while step < end:
            number, first = divmod(step, self._pass_steps)
            count = min(end - step, self._pass_steps - first)
            pieces.append(self._pass(number)[first * size : (first + count) * size])
            step += count
        if self.table.rows % size == 0:
            return [np.concatenate(pieces).reshape(-1, size)]
        return [block for piece in pieces for block in cut_into_batches(piece, size)]

    def _pass(self, number: int) -> NDArray[np.int32]:
        while self._passes_drawn <= number:  # Skipped passes are drawn too, for the later ones.
            self._last_pass = self._draw_pass()
            self._passes_drawn += 1
        return self._last_pass

    def _draw_pass(self) -> NDArray[np.int32]:
        order = np.arange(self.table.rows, dtype=np.int32)
        if self._shuffle == "batch":
            blocks = cut_into_batches(order, self._batch_size)
            return np.concatenate([self._random.permuted(b, axis=1).ravel() for b in blocks])
        if self._shuffle:
            self._random.shuffle(order)
        return order


class ScoringRows(ArrayFeed):
    """Each row once and in order, in Keras's own batches: the last may be short."""

    def __init__(self, table: Table, batch_size: int, steps: int | None, passes: int) -> None:
        rows = min(table.rows, batch_size * steps) if steps else table.rows
        self._blocks = cut_into_batches(np.arange(rows, dtype=np.int32), batch_size)
        self.table = table
        self.steps = sum(map(len, self._blocks))
        self.shapes = [(len(block), block.shape[1]) for block in self._blocks]
        self.epochs = passes

    def blocks(self) -> list[Block]:
        return self._blocks
