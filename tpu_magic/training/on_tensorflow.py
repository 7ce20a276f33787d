"""Synchronous training on TensorFlow: Keras's `train_step` under `MultiWorkerMirroredStrategy`.

Keras 3's own `fit` does not run under that strategy.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_magic.fitting.on_tensorflow.replicas import run_step
from tpu_magic.fitting.on_tensorflow.splitting import Splitting
from tpu_magic.training.job import Logs, Rank, TrainingJob
from tpu_magic.training.models import batch_of, epoch_logs
from tpu_magic.training.rows import epoch_batches


class TensorFlowStepper:
    def __init__(self, rank: Rank) -> None:
        gpus = len(tf.config.list_physical_devices("GPU"))
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver(rank, gpus))
        self.replicas = max(gpus, 1)

    def start(self, build: Callable[[], Any], job: TrainingJob) -> Any:
        self._job = job
        with self._strategy.scope():
            self._model = model = build()
        self._splitting = Splitting(model, self._strategy.num_replicas_in_sync)
        self._splitting.explain(min(job.batch_size, job.training.rows))

        @tf.function(autograph=False)
        def step(batch: Any, split: bool) -> Any:
            logs = run_step(model, self._strategy, split, model.train_step, (batch,))
            return self._strategy.experimental_local_results(logs)[0]

        self._step = step
        return model

    def run_epoch(self, epoch: int) -> Logs:
        job = self._job
        for rows in epoch_batches(job.training.rows, job.batch_size, job.seed, epoch):
            split = self._splitting.splits(len(rows))
            logs = self._step(self._per_replica(rows) if split else self._tensors(rows), split)
        with self._strategy.scope():
            return epoch_logs(self._model, logs)

    def _per_replica(self, rows: Any) -> Any:
        shares = np.split(rows, self._strategy.num_replicas_in_sync)
        return self._strategy.experimental_distribute_values_from_function(
            lambda context: self._tensors(shares[context.replica_id_in_sync_group])
        )

    def _tensors(self, rows: Any) -> Any:
        return tf.nest.map_structure(tf.convert_to_tensor, batch_of(self._job.training, rows))


def resolver(rank: Rank, gpus: int) -> Any:
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(rank.addresses),
        task_type=rank.role,
        task_id=rank.index,
        num_accelerators={"GPU": gpus},
        rpc_layer="grpc",
    )
