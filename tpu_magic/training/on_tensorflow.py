"""Synchronous training on TensorFlow: Keras's `train_step` under `MultiWorkerMirroredStrategy`.

Keras 3's own `fit` does not run under that strategy.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_magic.data.batches import BatchPlan
from tpu_magic.fitting.on_tensorflow.replicas import as_one_device, sharing_batches
from tpu_magic.training.job import Job, Logs, Rank
from tpu_magic.training.models import batch_of, epoch_logs
from tpu_magic.training.rows import worker_batches
from tpu_magic.training.whole_batch import WholeBatches


class TensorFlowStepper:
    def __init__(self, rank: Rank) -> None:
        gpus = len(tf.config.list_physical_devices("GPU"))
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver(rank, gpus))
        self._worker = rank.index
        self.replicas = max(gpus, 1)

    def start(self, build: Callable[[], Any], job: Job, plan: BatchPlan) -> Any:
        self._job, self._plan = job, plan
        with self._strategy.scope():
            self._model = model = build()
        self._whole_batches = WholeBatches(model, self._strategy)

        def replica_step(batch: Any) -> Any:
            return tf.nest.map_structure(
                lambda log: tf.cast(log, "float32"), model.train_step(batch)
            )

        @tf.function(autograph=False)
        def step(batch: Any) -> Any:
            with (
                as_one_device(model, self._strategy.num_replicas_in_sync),
                sharing_batches(True),
                self._whole_batches.shown(),
            ):
                return self._strategy.run(replica_step, args=(batch,))

        self._step = step
        return model

    def run_epoch(self, epoch: int) -> Logs:
        self._whole_batches.reset_metrics()
        for rows in worker_batches(self._plan, self._job.seed, epoch, self._worker):
            logs = self._step(self._per_replica(rows))
        self._whole_batches.count_metrics_once()
        logs = {name: self._strategy.reduce("MEAN", log, None) for name, log in logs.items()}
        with self._strategy.scope():
            return epoch_logs(self._model, logs)

    def _per_replica(self, rows: Any) -> Any:
        shares = np.split(rows, self.replicas)

        def share(context: Any) -> Any:
            own = shares[context.replica_id_in_sync_group % self.replicas]
            batch = batch_of(self._job.training, own)
            return tf.nest.map_structure(tf.convert_to_tensor, batch)

        return self._strategy.experimental_distribute_values_from_function(share)


def resolver(rank: Rank, gpus: int) -> Any:
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(rank.addresses),
        task_type=rank.role,
        task_id=rank.index,
        num_accelerators={"GPU": gpus},
        rpc_layer="grpc",
    )
