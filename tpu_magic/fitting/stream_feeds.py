"""Batches from a stream: a generator, PyDataset, tf.data set or another loader."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data.streams import Stream
from tpu_magic.data.table import Batch
from tpu_magic.fitting.tables import with_class_weights


class StreamFeed:
    """The stream's own batches, from its start in each epoch. That is what scoring needs."""

    def __init__(self, stream: Stream, steps: int | None) -> None:
        self.stream = stream
        self.steps = min(filter(None, (steps, stream.length)), default=None)
        self._asked_steps = steps

    @property
    def bare(self) -> bool:
        return self.stream.bare

    @property
    def is_finite(self) -> bool:
        """Whether the stream is known to end, and can then start again."""
        stream = self.stream
        # One of unknown length that is read without a step count must end, or no epoch would.
        return stream.restartable and (stream.length is not None or self._asked_steps is None)

    def sample(self) -> Batch:
        return self.stream.peek()

    def batches(self) -> Iterator[Batch]:
        taken = 0
        with self.stream.epoch():
            for batch in itertools.islice(self.stream.open(), self._asked_steps):
                taken += 1
                yield batch
        if not taken:
            raise self._ran_out()

    def close(self) -> None:
        self.stream.close()

    def _ran_out(self) -> TpuMagicError:
        return TpuMagicError(
            f"`{self.stream.name}` ran out of batches and cannot start again. Make it loop for "
            "ever and pass a number of steps, or use a keras.utils.PyDataset."
        )


class TrainingStream(StreamFeed):
    """The stream's own batches, which with a step count never run out."""

    def __init__(
        self, stream: Stream, steps: int | None, class_weight: Mapping[Any, float] | None
    ) -> None:
        super().__init__(stream, steps)
        self.steps = steps or stream.length
        self._class_weight = class_weight
        self._open: Iterator[Batch] = iter(())
        self._read = 0
        self._sample: Batch | None = None

    def go_to_epoch(self, epoch: int) -> None:
        """A stream keeps its own place."""

    def sample(self) -> Batch:
        self._sample = self._sample or self._prepared(super().sample())
        return self._sample

    def batches(self) -> Iterator[Batch]:
        source = super().batches() if self._asked_steps is None else self._continued()
        return map(self._prepared, source)

    def _continued(self) -> Iterator[Batch]:
        """The next steps of the stream, which goes on where the last epoch stopped."""
        with self.stream.epoch():
            for step in range(self._asked_steps or 0):
                batch = None if self._read == self.stream.length else next(self._open, None)
                if batch is None:
                    if step:
                        self.stream.rewind()
                    self._open, self._read = self.stream.open(), 0
                    batch = next(self._open, None)
                if batch is None:
                    raise self._ran_out()
                self._read += 1
                yield batch

    def _prepared(self, batch: Batch) -> Batch:
        return with_class_weights(batch, self._class_weight) if self._class_weight else batch
