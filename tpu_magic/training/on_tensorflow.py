"""Training on TensorFlow, by Keras's `train_step`: its `fit` does not run on several workers."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.common.patching import patched
from tpu_magic.fitting.on_tensorflow.replicas import Splitting, per_replica, run_step
from tpu_magic.storage.records import Logs
from tpu_magic.training.job import Rank, TrainingJob
from tpu_magic.training.models import batch_of, epoch_logs
from tpu_magic.upstream.worker_internals import STEP_COUNTER, standing_in

# The most data that waits in the coordinator's queue, which would take a whole epoch's.
_QUEUED_BYTES = 64_000_000


class TensorFlowStepper:
    """Steps that all workers take together, under `MultiWorkerMirroredStrategy`."""

    def __init__(self, rank: Rank) -> None:
        gpus = len(tf.config.list_physical_devices("GPU"))
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy(_resolver(rank, gpus))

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
        for rows in self._job.batches(epoch):
            split = self._splitting.splits(len(rows))
            batch = tf.nest.map_structure(tf.convert_to_tensor, batch_of(self._job.training, rows))
            logs = self._step(per_replica(self._strategy, batch, split), split)
        with self._strategy.scope():
            return epoch_logs(self._model, logs)


def _resolver(rank: Rank, gpus: int) -> Any:
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(rank.addresses),
        task_type=rank.role,
        task_id=rank.index,
        num_accelerators={"GPU": gpus},
        rpc_layer="grpc",
    )


def serve(rank: Rank) -> None:
    """Be a parameter server, or one of its workers, until the process is killed."""
    os.environ["GRPC_FAIL_FAST"] = "use_caller"  # Report a dead peer; do not wait for it.
    tf.distribute.Server(tf.train.ClusterSpec(rank.addresses), rank.role, rank.index, "grpc").join()


class AsynchronousStepper:
    """The chief under `ParameterServerStrategy`, which hands each batch to any free worker.

    TensorFlow hands a dead worker's batch to another. So an epoch is every batch, however many
    workers are left.
    """

    def __init__(self, rank: Rank) -> None:
        os.environ["GRPC_FAIL_FAST"] = "use_caller"
        self._workers = len(rank.addresses["worker"])
        gpus = int(rank.device == "GPU")
        self._strategy = tf.distribute.ParameterServerStrategy(_resolver(rank, gpus))
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(self._strategy)

    def start(self, build: Callable[[], Any], job: TrainingJob) -> Any:
        self._job = job
        with self._strategy.scope():
            self._model = model = build()
        _refuse_shared_tallies(model.optimizer)
        sums = _sums_among_metrics(model, build, batch_of(job.training, slice(job.batch_size)))

        def replica_step(batch: Any) -> Any:
            with _adding_up(sums):
                return model.train_step(batch)

        @tf.function(autograph=False)
        def step(batch: Any, number: Any) -> Any:
            with _own_random_draws(number), _counting_every_step(model.optimizer):
                return self._strategy.run(replica_step, args=(batch,))

        self._step = step
        return model

    def run_epoch(self, epoch: int) -> Logs:
        queued = 0
        for number, rows in enumerate(self._job.batches(epoch)):
            batch = batch_of(self._job.training, rows)
            queued += sum(array.nbytes for array in tf.nest.flatten(batch))
            arguments = tf.nest.map_structure(tf.convert_to_tensor, (batch, number))
            logs = self._coordinator.schedule(self._step, args=arguments)
            if queued > _QUEUED_BYTES and (number + 1) % self._workers == 0:
                self._coordinator.join()
                queued = 0
        self._coordinator.join()
        return epoch_logs(self._model, logs.fetch())


def _refuse_shared_tallies(optimizer: Any) -> None:
    """Both features decide on a running tally, which asynchronous workers would trample."""
    scales_loss = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if scales_loss or optimizer.gradient_accumulation_steps:
        raise TpuMagicError(
            "Asynchronous workers cannot share loss scaling or gradient accumulation. Leave out "
            "`parameter_servers`, or use 'mixed_bfloat16' or a larger `batch_size` in their place."
        )


def _metrics_of(model: Any) -> list[Any]:
    """The metrics of `compile` and of the layers, without Keras's container around the former."""
    return [one for metric in model.metrics for one in getattr(metric, "metrics", None) or [metric]]


def _sums_among_metrics(model: Any, build: Callable[[], Any], batch: Any) -> list[Any]:
    """The variables of the model's metrics, but for those of a maximum and its like."""
    own = [metric for metric in _metrics_of(model) if not metric.__module__.startswith("keras.")]
    others = _not_adding_up(build(), batch) & {metric.name for metric in own} if own else set()
    for name in sorted(others):
        notify(
            f"The metric {name!r} is not a sum over batches, so its training value may miss a "
            "batch that two workers score at the same moment. Its validation value is exact."
        )
    left_out = {id(v) for metric in own if metric.name in others for v in metric.variables}
    return [variable for variable in model.metrics_variables if id(variable) not in left_out]


def _not_adding_up(spare: Any, batch: Any) -> set[str]:
    """The names of the metrics that the same update, made twice, does not double."""
    updates = {}
    with ExitStack() as stack:
        for metric in _metrics_of(spare):
            updates[metric] = stack.enter_context(
                mock.patch.object(metric, "update_state", wraps=metric.update_state)
            )
        spare.train_step(tf.nest.map_structure(tf.convert_to_tensor, batch))
    names = set()
    for metric, update in updates.items():
        if call := update.call_args:
            metric.reset_state()
            states = []
            for _ in range(2):
                metric.update_state(*call.args, **call.kwargs)
                states.append([variable.numpy() for variable in metric.variables])
            pairs = zip(*states, strict=True)
            if not all(np.allclose(2 * once, twice, equal_nan=True) for once, twice in pairs):
                names.add(metric.name)
    return names


@contextmanager
def _own_random_draws(step: Any) -> Iterator[None]:
    """Shift each seed by the step's number: two workers may read the same seed from the server."""
    draw = keras.random.SeedGenerator.next

    def shifted(generator: Any, *args: Any, **kwargs: Any) -> Any:
        seed = draw(generator, *args, **kwargs)
        return seed + tf.cast(tf.stack([step, 0]), seed.dtype)

    with patched(keras.random.SeedGenerator, "next", shifted):
        yield


# Keras adds to a variable by reading it and writing the sum back, which loses whatever another
# worker added in between. The two contexts below send the server the addition itself.


@contextmanager
def _counting_every_step(optimizer: Any) -> Iterator[None]:
    counter = STEP_COUNTER.of(optimizer)
    with patched(
        counter, "assign_add", lambda one: counter.value.assign_add(one, use_locking=True)
    ):
        yield


@contextmanager
def _adding_up(variables: list[Any]) -> Iterator[None]:
    """Let the block count from zero in tensors of its own, then add those to `variables`."""
    with ExitStack() as stack:
        for variable in variables:
            zero = tf.zeros(variable.shape, variable.dtype)
            stack.enter_context(standing_in(variable, zero, partial(tf.cast, dtype=variable.dtype)))
        yield
        amounts = [variable.value for variable in variables]
    for variable, amount in zip(variables, amounts, strict=True):
        variable.value.assign_add(amount, use_locking=True)
