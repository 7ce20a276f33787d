"""A model's variables as the state of a pure step, and where that state and its batches live."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_magic.data.arrays import keeps_64_bits, leaves
from tpu_magic.data.table import Batch
from tpu_magic.upstream.keras_variables import set_values, values_of

State = tuple[list[Any], ...]

_MOST_BYTES_SENT_TO_EACH = 4 << 20


class Variables:
    """Lists of Keras's variables, whose arrays a step takes and gives back."""

    def __init__(self, *groups: list[Any]) -> None:
        self.groups = groups

    @classmethod
    def of(cls, model: Any, phase: str) -> "Variables":
        """Grouped as Keras's own steps take them. Metrics come last."""
        groups = [model.trainable_variables, model.non_trainable_variables]
        if phase == "train":
            groups.append(model.optimizer.variables if model.optimizer else [])
        if phase != "predict":
            groups.append(model.metrics_variables)
        return cls(*groups)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(*self.groups)

    def read(self) -> State:
        return tuple(map(values_of, self.groups))

    def write(self, state: Sequence[list[Any]]) -> None:
        # A step keeps shapes, types and shardings, so the checks of `assign` would only cost time.
        for group, values in zip(self.groups, state, strict=True):
            set_values(group, values)


class Placement:
    """Shardings on the scope's devices, or on those of `mesh`. One device needs none."""

    def __init__(self, mesh: Mesh | None = None) -> None:
        distribution = keras.distribution.distribution()
        if mesh is None and distribution:
            mesh = distribution.device_mesh.backend_mesh
        self.mesh = mesh
        self.count = mesh.size if mesh else 1
        self.device = mesh.devices.flat[0] if mesh else jax.local_devices()[0]
        self.devices = frozenset(mesh.devices.flat if mesh else [self.device])
        self.replicated = NamedSharding(mesh, PartitionSpec()) if mesh else None
        # Splits an array's first axis among all devices.
        self.divided = NamedSharding(mesh, PartitionSpec(mesh.axis_names)) if mesh else None

    @property
    def memory_limit(self) -> int:
        """The bytes of each device. A CPU states none, and gives 0."""
        return int((self.device.memory_stats() or {}).get("bytes_limit", 0))

    def parts(self, size: int) -> list["Placement"]:
        """The devices in runs of `size`, which divides their number."""
        if self.mesh is None:
            return [copy.copy(self)]
        return [Placement(Mesh(run, ("lanes",))) for run in self.mesh.devices.reshape(-1, size)]

    def put(self, batch: Batch) -> Batch:
        """Only inside a program can a batch's rows be split unevenly."""
        is_even = len(leaves(batch)[0]) % self.count == 0
        return jax.device_put(with_types(batch), self.divided if is_even else self.replicated)

    def put_everywhere(self, arrays: Any) -> Any:
        """Whole on each device. Of an array that they hold already, nothing is copied."""

        def put(array: Any) -> jax.Array:
            # A large one leaves the host only once, in parts, and the devices pass those around.
            if isinstance(array, np.ndarray) and array.nbytes > _MOST_BYTES_SENT_TO_EACH:
                (array,) = self.put((array,))
            return jax.device_put(with_types(array), self.replicated)

        return jax.tree.map(put, arrays)


def with_types(arrays: Any) -> Any:
    """Under Keras's "explicit_x64", JAX keeps a NumPy array's 64 bits only if they are named."""

    def named(array: Any) -> Any:
        is_wide = isinstance(array, np.ndarray) and array.dtype.itemsize >= 8
        return jax.numpy.asarray(array, array.dtype) if is_wide else array

    return jax.tree.map(named, arrays) if keeps_64_bits() else arrays
