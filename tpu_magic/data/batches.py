"""Batch arithmetic: from rows, batch size, replicas and workers to a plan."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tpu_magic.common.arguments import positive_integer
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.words import counted


@dataclass(frozen=True)
class BatchPlan:
    """How one pass over the training rows is cut into batches of one shape.

    105 rows at batch 20 on 8 replicas: the batch becomes 24, and a pass is 5 steps. The last
    step has 9 rows of its own and 15 from the start of the pass.
    """

    rows: int
    requested: int
    batch_size: int  # Global: the sum over all replicas of all workers.
    replicas: int  # On each worker.
    workers: int

    @property
    def steps(self) -> int:
        return -(-self.rows // self.batch_size)

    @property
    def worker_batch_size(self) -> int:
        return self.batch_size // self.workers

    @property
    def filler_rows(self) -> int:
        """How many places in a pass hold a row for the second time."""
        return self.steps * self.batch_size - self.rows

    def shard(self, worker: int) -> NDArray[np.int64]:
        """The rows of one worker. Strided, so that unshuffled steps are those of one process."""
        return np.arange(worker, self.rows, self.workers)

    def batches(self, order: NDArray[np.integer]) -> NDArray[np.integer]:
        """Cut one worker's rows, in the given order, into one line of row numbers per step."""
        return np.resize(order, (self.steps, self.worker_batch_size))

    def describe(self, steps_per_epoch: int | None = None) -> str | None:
        """One sentence on what differs from the request, or None if nothing does."""
        devices = self.replicas * self.workers
        if self.batch_size != self.requested:
            causes = []
            if self.requested > self.rows:
                causes.append(counted(self.rows, "row"))
            if devices > 1:
                causes.append(counted(devices, "device"))
            batch = f"batch {self.requested} became {self.batch_size} for {' on '.join(causes)}"
        elif self.filler_rows:
            batch = f"batch {self.batch_size} on {counted(self.rows, 'row')}"
        else:
            return None
        span = "an epoch" if steps_per_epoch in (None, self.steps) else "a pass over the rows"
        sentence = f"{batch}, {counted(self.steps, 'step')} {span}"
        if self.filler_rows:
            sentence += f"; the last is filled up with {counted(self.filler_rows, 'repeated row')}"
        return sentence + "."


def plan_batches(rows: int, batch_size: int, replicas: int = 1, workers: int = 1) -> BatchPlan:
    """Plan training batches that every replica of every worker gets an equal share of."""
    batch_size = positive_integer("batch_size", batch_size)
    if rows < workers:
        raise TpuMagicError(
            f"The training data has {counted(rows, 'row')} for {counted(workers, 'worker')}. "
            "Pass at least one row for each."
        )
    size = round_up(min(batch_size, rows), replicas * workers)
    return BatchPlan(rows, batch_size, size, replicas, workers)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
