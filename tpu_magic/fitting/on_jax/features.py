"""Running a step's frozen front over all rows once, and saying what prevents that."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax
import keras
import numpy as np
import xxhash
from numpy.typing import NDArray

from tpu_magic.common.activity import Activity, doing
from tpu_magic.common.process import cache
from tpu_magic.common.words import listed
from tpu_magic.data.batches import Chunk
from tpu_magic.data.device_types import for_device
from tpu_magic.data.digest import digest_of
from tpu_magic.fitting.on_jax.compiler import compiler
from tpu_magic.fitting.on_jax.cutting import Front, Parts
from tpu_magic.fitting.on_jax.frozen import FrozenWeights
from tpu_magic.fitting.on_jax.programs import Program, settings
from tpu_magic.fitting.on_jax.state import Placement, shape_of, with_types
from tpu_magic.fitting.on_jax.tracing import Key, Step
from tpu_magic.upstream.keras_trainer import all_layers

_ROWS_OF_A_STREAM = 100_000  # So that all its chunks get one program, compiled for a long run.
_NO_LITERALS = np.zeros(0, np.float32)  # A front takes its own among its captured arrays.


class Features:
    """A front with its constants and a model's frozen weights, for a resident table."""

    def __init__(
        self, front: Front, constants: Any, weights: FrozenWeights, placement: Placement
    ) -> None:
        self._front, self._weights, self._placement = front, weights, placement
        values, inputs = [*constants[0], *constants[1]], front.computation.jaxpr.invars
        self._constants = [
            np.asarray(values[place], variable.aval.dtype)
            for place, variable in zip(front.constants, inputs, strict=False)
        ]
        labelled = ((repr(array.shape), array) for array in self._constants)
        self._fixed = Key(front.key, digest_of(labelled, xxhash.xxh3_128), settings())
        self.shapes = tuple(front.computation.outputs[0])
        self._size = self.shapes[0].shape[0]

    @classmethod
    def common(
        cls,
        steps: Mapping[int, Step],
        parts: Mapping[int, Parts],
        weights: FrozenWeights,
        placement: Placement,
    ) -> "Features | None":
        """Those of each batch size, unless they depend on it."""
        first, *others = (
            cls(each.front, steps[size].constants, weights, placement)
            for size, each in parts.items()
            if each.front
        )
        return first if all(other.key == first.key for other in others) else None

    @property
    def key(self) -> Hashable:
        return self._fixed, self._weights.digests(self._front.frozen)

    def program(self, rows: int) -> Program:
        constants = jax.tree.map(shape_of, (self._constants, _NO_LITERALS))
        return Program(self._front.computation, constants, None, 1, -(-rows // self._size))

    def of(self, x: Any, chunk: Chunk | None = None) -> list[NDArray[Any]] | None:
        """The features of all rows. None if a row's turn out to depend on its neighbours.

        That does not matter for a `chunk` whose own batches are those that the front sees.
        """
        mixing = cache("JAX fronts that mix rows")
        if self.key in mixing:
            return None
        arrays = jax.tree.leaves(x)
        count = arrays[0].shape[0]
        placement = self._placement
        compiled = compiler().compiled(
            self.program(_ROWS_OF_A_STREAM if chunk else count), placement
        )
        constants = with_types((self._constants, _NO_LITERALS))
        constants = jax.device_put(constants, placement.replicated)
        frozen = self._weights.arrays(self._front.frozen)

        def start(rows: NDArray[Any]) -> list[jax.Array]:
            rows = np.resize(rows, self._size)
            batch = (with_types([for_device(array[rows], "data") for array in arrays]),)
            return compiled(constants, ([], []), [], (batch, frozen), None, np.int32(1))[0]

        features = [np.empty((count, *each.shape[1:]), each.dtype) for each in self.shapes]
        batches = np.split(np.arange(count), range(self._size, count, self._size))
        others = np.resize(np.random.default_rng(0).permutation(count), self._size)
        is_exact = chunk and all(block.shape[1] == self._size for block in chunk.blocks)
        following = [*batches[1:], None if is_exact else others]
        with doing(Activity.COMPUTING_FEATURES):
            running = start(batches[0])
            for rows, ahead in zip(batches, following, strict=True):  # One call ahead of the host.
                results, running = running, [] if ahead is None else start(ahead)
                for whole, part in zip(features, results, strict=True):
                    whole[rows] = np.asarray(part)[: len(rows)]
        if all(_agree(whole[others], part) for whole, part in zip(features, running, strict=False)):
            return features
        mixing[self.key] = True
        return None


def _agree(one: Any, other: Any) -> bool:
    """To within rounding, which may depend on a row's place in its batch."""
    if not jax.dtypes.issubdtype(one.dtype, np.inexact):
        return np.array_equal(one, other)
    tolerance = max(1e-5, 2 * float(jax.dtypes.finfo(one.dtype).eps))
    one, other = (np.asarray(array, np.float64) for array in (one, other))
    typical = np.abs(one[np.isfinite(one)]).sum() / one.size
    return np.allclose(one, other, tolerance, tolerance * typical, equal_nan=True)


def why_not_once(model: Any, seeds: Iterable[Any]) -> str:
    """For the variables of the random generators that end the front."""
    ids = set(map(id, seeds))
    kinds = {
        type(layer)
        for layer in all_layers(model)
        for value in vars(layer).values()
        if isinstance(value, keras.random.SeedGenerator) and id(value.state) in ids
    }
    cures = {
        "augment the images before `fit`, which gives every epoch the same variants"
        if ".preprocessing." in kind.__module__
        else "build the base without dropout, which gives up that regularisation"
        for kind in kinds
    }
    names = listed(sorted({kind.__name__ for kind in kinds})) if kinds else "a layer"
    return (
        f"The frozen layers run again in every training step, because of the random numbers of "
        f"{names} before or among them. To run them once a row, "
        f"{', and '.join(sorted(cures)) or 'draw none there'}. Scores will then differ."
    )
