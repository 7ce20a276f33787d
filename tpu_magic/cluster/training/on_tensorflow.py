"""Synchronous training on TensorFlow: Keras's `train_step` under `MultiWorkerMirroredStrategy`.

Keras 3's own `fit` does not run under that strategy.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.optimizers.base_optimizer import BaseOptimizer

from tpu_magic.batching import BatchPlan
from tpu_magic.cluster.training.job import Job, Logs, Seat
from tpu_magic.cluster.training.models import scalars
from tpu_magic.cluster.training.rows import worker_batches
from tpu_magic.patching import patched


class Engine:
    def __init__(self, seat: Seat) -> None:
        gpus = len(tf.config.list_physical_devices("GPU"))
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver(seat, gpus))
        self._worker = seat.index
        self.replicas = max(gpus, 1)

    def start(self, build: Callable[[], Any], job: Job, plan: BatchPlan) -> Any:
        self._job, self._plan = job, plan
        with self._strategy.scope():
            self._model = model = build()
        for layer in model._flatten_layers():
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.synchronized = True  # Statistics of the global batch, as in one process.

        def replica_step(batch: Any) -> None:
            model.train_step(batch)

        @tf.function(autograph=False)
        def step(batch: Any) -> None:
            with own_random_draws(_replica), _clipping_the_sum():
                self._strategy.run(replica_step, args=(batch,))

        self._step = step
        return model

    def run_epoch(self, epoch: int) -> Logs:
        for rows in worker_batches(self._plan, self._job.seed, epoch, self._worker):
            self._step(self._per_replica(rows))
        with self._strategy.scope():
            return scalars(self._model.get_metrics_result())

    def _per_replica(self, rows: Any) -> Any:
        shares = np.split(rows, self.replicas)

        def share(context: Any) -> Any:
            own = shares[context.replica_id_in_sync_group % self.replicas]
            batch = self._job.training.take(own, keras.config.floatx())
            return tf.nest.map_structure(tf.convert_to_tensor, batch)

        return self._strategy.experimental_distribute_values_from_function(share)


def resolver(seat: Seat, gpus: int) -> Any:
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(seat.addresses),
        task_type=seat.role,
        task_id=seat.index,
        num_accelerators={"GPU": gpus},
        rpc_layer="grpc",
    )


@contextmanager
def own_random_draws(offset: Callable[[], Any]) -> Iterator[None]:
    """Shift every seed by `offset()`: all who share a seed variable would draw the same mask."""
    draw = keras.random.SeedGenerator.next

    def shifted(generator: Any, *args: Any, **kwargs: Any) -> Any:
        seed = draw(generator, *args, **kwargs)
        return seed + tf.cast(tf.stack([offset(), 0]), seed.dtype)

    with patched(keras.random.SeedGenerator, "next", shifted):
        yield


def _replica() -> Any:
    return tf.distribute.get_replica_context().replica_id_in_sync_group


@contextmanager
def _clipping_the_sum() -> Iterator[None]:
    """Clip the gradient of the global batch. Keras clips each replica's share before the sum."""
    clip = BaseOptimizer._clip_gradients

    def clip_sum(optimizer: Any, gradients: list[Any]) -> list[Any]:
        if not (optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue):
            return gradients
        context = tf.distribute.get_replica_context()
        total = context.all_reduce("SUM", [tf.convert_to_tensor(g) for g in gradients])
        return [g / context.num_replicas_in_sync for g in clip(optimizer, total)]

    with patched(BaseOptimizer, "_clip_gradients", clip_sum):
        yield
