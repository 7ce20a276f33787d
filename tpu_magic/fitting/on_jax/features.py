"""Running a step's frozen front over all rows once, and saying what prevents that."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import jax
import keras
import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from tpu_magic.common.activity import Activity, doing
from tpu_magic.common.notices import inform, listed
from tpu_magic.common.process import process_state
from tpu_magic.data.batches import CHUNK_BYTES, Chunk
from tpu_magic.data.table import Table
from tpu_magic.data.weights import array_digest
from tpu_magic.fitting.on_jax.cutting import Cut, Indices, seeds_in_the_way
from tpu_magic.fitting.on_jax.frozen import digests_of
from tpu_magic.fitting.on_jax.layout import Layout
from tpu_magic.fitting.on_jax.programs import Program, bytes_of, settings
from tpu_magic.fitting.on_jax.requests import Plan, outputs_of
from tpu_magic.fitting.on_jax.state import Placement
from tpu_magic.fitting.on_jax.steps import Step
from tpu_magic.fitting.on_jax.tracing import Computation, Constants, Key, shapes_of
from tpu_magic.upstream.keras_trainer import all_layers

Cuts = dict[int | None, tuple[Step, Cut]]

MOST_FEATURE_BYTES = 4 * CHUNK_BYTES  # Of one chunk, and of all that are kept.

_tables: WeakKeyDictionary[Chunk, dict[Hashable, Any]] = WeakKeyDictionary()


class Features:
    """What the front of one model's step makes of the rows.

    `cuts` have one front, and are by the batch size that each serves, or None for any. `front` is
    that for one batch size, and is compiled to run on about that many `rows`.
    """

    def __init__(self, cuts: Cuts, front: Computation, rows: int, placement: Placement) -> None:
        self.cuts = cuts
        step, cut = next(iter(cuts.values()))
        self.shapes = tuple(shapes_of(front.results.logs))
        values = [*step.constants.captured, *step.constants.literals]
        pairs = zip(cut.constants, front.captured, strict=True)
        captured = [np.asarray(values[place], variable.aval.dtype) for place, variable in pairs]
        self._fixed = Key(cut.front.computation.key, *map(array_digest, captured), settings())
        layout = Layout.of(shapes_of(front.inputs.batch), placement.device)
        program = Program(front, layout, 1, rows / self.shapes[0].shape[0], collects=True)
        own = replace(step, constants=Constants(captured, np.zeros(0, np.float32)), metrics=[])
        self.plan = Plan(program, own, cut.front, placement)

    @property
    def key(self) -> Hashable:
        """Equal for as long as the same rows get the same features."""
        return self._fixed, digests_of(self.plan.frozen)

    def of(self, x: Any) -> list[NDArray[Any]]:
        """The features of all rows."""
        arrays, size = jax.tree.leaves(x), self.plan.program.batch_size
        count = arrays[0].shape[0]
        lines = np.resize(np.arange(count, dtype=np.int32), (-(-count // size), size))
        features = [np.empty((count, *each.shape[1:]), each.dtype) for each in self.shapes]
        with doing(Activity.COMPUTING_FEATURES):
            batches = outputs_of([(self.plan, Table((arrays,), count), lines)])
            for start, parts in zip(range(0, count, size), batches, strict=True):
                for whole, part in zip(features, parts, strict=True):
                    whole[start : start + size] = part[: count - start]
        return features


def table_of(chunk: Chunk, layout: Layout, features: Features | None) -> Any:
    """A chunk's table on the host, with any features in place of x. Its readers share it."""
    tables, key = _tables.setdefault(chunk, {}), (layout, features and features.key)
    if key not in tables:
        x, *others = chunk.table.arrays
        tables[key] = layout.pack((_recent(features, x) if features else x, *others))
    return tables[key]


def _recent(features: Features, x: Any) -> Any:
    """The features of the last few chunks are kept, since each validation reads the same rows."""
    recent = process_state().setdefault("chunk features", LRUCache(MOST_FEATURE_BYTES, bytes_of))
    key = features.key, *map(array_digest, jax.tree.leaves(x))
    if key not in recent:
        recent[key] = features.of(x)
    return recent[key]


def explain_random_front(model: Any, step: Step, frozen: Indices) -> None:
    """Tell the user if random numbers keep much of the frozen layers out of the front."""
    ids = {id(step.weights[place]) for place in seeds_in_the_way(step.computation, frozen)}
    if not ids:
        return
    kinds = {
        type(layer).__name__
        for layer in all_layers(model)
        for value in vars(layer).values()
        if isinstance(value, keras.random.SeedGenerator) and id(value.state) in ids
    }
    inform(
        "The frozen layers run again in every training step, because of the random numbers of "
        f"{listed(sorted(kinds)) if kinds else 'a layer'} before or among them. To run them once "
        "a row, augment the images before `fit` and build the base without dropout. That "
        "regularises less, so scores will differ."
    )
