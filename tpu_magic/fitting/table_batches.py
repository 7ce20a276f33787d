"""Which rows of a table each step reads."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tpu_magic.data.batches import Batches, Block, Chunk, cut_into_batches, steps_in_a_chunk
from tpu_magic.data.table import Batch, Table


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
        # Seeded from NumPy's global generator, which keras.utils.set_random_seed sets.
        self._seed = np.random.randint(2**31) if shuffle else 0
        self._random = np.random.default_rng(self._seed)
        self._epoch = 0
        self._rounds_drawn = 0
        self._last_round = np.empty(0, np.int32)

    @cached_property
    def capacity(self) -> int:  # type: ignore[override]
        return steps_in_a_chunk(self.sample(), self.steps) * self._batch_size

    def sample(self) -> Batch:
        return self.table.take(np.zeros(self._batch_size, np.int32))

    def digest(self) -> str:
        layout = f"{self.steps} {self._batch_size} {self.table.rows}"
        return f"{self.table.digest()} {layout} {self._shuffle} {self._seed}"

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
