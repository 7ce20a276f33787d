"""A model's variables as the state of a pure step, and where that state and its batches live."""

from collections.abc import Iterator
from typing import Any

import jax
import keras
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from tpu_magic.data.arrays import leaves
from tpu_magic.data.table import Batch

State = tuple[list[Any], ...]


class Variables:
    """The variables that a step takes, grouped as Keras groups them. Metrics come last."""

    def __init__(self, model: Any, phase: str) -> None:
        self.groups = [model.trainable_variables, model.non_trainable_variables]
        if phase == "train":
            self.groups.append(model.optimizer.variables if model.optimizer else [])
        if phase != "predict":
            self.groups.append(model.metrics_variables)

    def __iter__(self) -> Iterator[Any]:
        return (variable for group in self.groups for variable in group)

    def read(self) -> State:
        return tuple([variable._value for variable in group] for group in self.groups)

    def write(self, state: State) -> None:
        # A step keeps shapes, types and shardings, so the checks of `assign` would only cost time.
        for group, values in zip(self.groups, state, strict=True):
            for variable, value in zip(group, values, strict=True):
                variable._value = value


class Placement:
    """Shardings on the scope's devices. On one device, JAX's defaults need none."""

    def __init__(self) -> None:
        distribution = keras.distribution.distribution()
        self.mesh = distribution.device_mesh.backend_mesh if distribution else None
        self.device = self.mesh.devices.flat[0] if self.mesh else jax.local_devices()[0]
        self.replicated = NamedSharding(self.mesh, PartitionSpec()) if self.mesh else None
        self._axis = distribution.batch_dim_name if distribution else None

    def of_batch(self, rows: int) -> Sharding | None:
        """Split by rows where that is even. Otherwise each device computes the whole batch."""
        if self.mesh is None or rows % self.mesh.size:
            return self.replicated
        return NamedSharding(self.mesh, PartitionSpec(self._axis))

    def put(self, batch: Batch) -> Batch:
        return jax.device_put(batch, self.of_batch(len(leaves(batch)[0])))
