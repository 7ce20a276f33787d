"""Synchronous training on JAX: Keras's `train_step`, compiled over the devices of all workers.

The batch is one global array, so batch statistics, clipping and dropout are one process's.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_magic.backends.attention import correct_attention
from tpu_magic.cluster.workers import START_SECONDS
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.patching import wrapped
from tpu_magic.fitting import keras_patches
from tpu_magic.fitting.on_jax.state import Variables
from tpu_magic.storage.records import Logs
from tpu_magic.training.job import Rank, TrainingJob
from tpu_magic.training.models import batch_of, epoch_logs
from tpu_magic.upstream.worker_internals import gloo_listening_on


class JaxStepper:
    def __init__(self, rank: Rank) -> None:
        addresses = rank.addresses["worker"]
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            addresses[0],
            len(addresses),
            rank.index,
            coordinator_bind_address=addresses[0],
            cluster_detection_method="deactivate",  # Or it asks a cloud's metadata server.
            initialization_timeout=START_SECONDS,
        )
        # Gloo would listen wherever the host's name leads, which need not be where Ray is.
        host = addresses[rank.index].rpartition(":")[0].strip("[]")
        with gloo_listening_on(host):
            devices = sorted(jax.devices(), key=lambda device: device.process_index)
        if jax.default_backend() != rank.device.lower() or jax.process_count() != len(addresses):
            raise TpuMagicError(
                f"{len(addresses)} workers asked for {rank.device}s, and JAX sees "
                f"{jax.process_count()} on {jax.default_backend().upper()}s. Install JAX for that "
                "device on each node. TPU workers must be all the hosts of one slice."
            )
        mesh = Mesh(np.array(devices), "batch")
        self._whole = NamedSharding(mesh, PartitionSpec())
        self._split = NamedSharding(mesh, PartitionSpec("batch"))
        self._until_exit = ExitStack()

    def start(self, build: Callable[[], Any], job: TrainingJob) -> Any:
        self._job = job
        # Here, because the settings that arrive with `build` would undo it.
        self._until_exit.enter_context(correct_attention())
        self._until_exit.enter_context(keras_patches.keeping_layer_metrics())
        self._model = model = build()
        # The seed is the same everywhere, but `build` may have drawn from a source of its own.
        first = multihost_utils.broadcast_one_to_all([v.value for v in model.weights])
        for variable, value in zip(model.weights, first, strict=True):
            variable.assign(value)

        def step(state: Any, batch: Any) -> Any:
            # Only inside a program can JAX split a batch that the devices do not divide.
            return train_step(model, state, jax.lax.with_sharding_constraint(batch, self._split))

        self._step = jax.jit(step, donate_argnums=0, out_shardings=self._whole)
        return model

    def run_epoch(self, epoch: int) -> Logs:
        variables = Variables.of(self._model, "train")
        state = _spread(self._whole, jax.tree.map(np.array, variables.read()))
        logs = None
        for rows in self._job.batches(epoch):
            earlier = logs
            logs, state = self._step(state, self._placed(rows))
            # Stay one step ahead. On a CPU, a step that finds XLA's queue full blocks a thread
            # that an earlier step's collective needs, and all workers wait for ever.
            jax.block_until_ready(earlier)
        for variable, value in zip(variables, jax.tree.leaves(state), strict=True):
            variable.assign(np.asarray(value))
        return epoch_logs(self._model, jax.tree.map(np.asarray, logs))

    def _placed(self, rows: Any) -> Any:
        sharding = self._whole
        if len(rows) % jax.device_count() == 0:
            sharding, rows = self._split, np.split(rows, jax.process_count())[jax.process_index()]
        return _spread(sharding, batch_of(self._job.training, rows))


def train_step(model: Any, state: Any, batch: Any) -> Any:
    """Keras's, which would drop what is assigned to a variable that the model does not list."""
    listed = set(map(id, Variables.of(model, "train")))

    def refusing_others(original: Any) -> Any:
        def assign(variable: Any, value: Any) -> Any:
            if id(variable) not in listed:
                raise TpuMagicError(
                    f"The training step changes `{variable.path}`, which the model does not list, "
                    "and only weights pass between workers. Make it a weight of a layer with "
                    "`add_weight(trainable=False)`, or call `fit` under `%%tpu`."
                )
            return original(variable, value)

        return assign

    with wrapped(keras.Variable, "assign", refusing_others):
        return model.train_step(state, batch)


def _spread(sharding: NamedSharding, local: Any) -> Any:
    return jax.tree.map(lambda part: jax.make_array_from_process_local_data(sharding, part), local)
