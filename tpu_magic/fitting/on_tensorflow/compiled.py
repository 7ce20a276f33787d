"""The fast path on TensorFlow: data held as tensors, and a pass over it as one function call."""

import math
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tpu_magic.common.activity import Activity, doing
from tpu_magic.common.notices import inform
from tpu_magic.common.process import cache, notify_once_per_process
from tpu_magic.data.arrays import leaves, map_leaves
from tpu_magic.data.batches import MAX_STEPS_IN_A_CALL, Batches, Block
from tpu_magic.data.device_types import for_device
from tpu_magic.data.table import Batch
from tpu_magic.fitting.engine import FitScope, Logs, Phase, Progress, all_variables
from tpu_magic.fitting.model_key import model_key
from tpu_magic.fitting.on_tensorflow.graphs import Graph, handles, places_among
from tpu_magic.fitting.on_tensorflow.inputs import nested_like
from tpu_magic.fitting.on_tensorflow.pass_function import trace_pass
from tpu_magic.fitting.on_tensorflow.splitting import Splitting
from tpu_magic.fitting.resident_table import ResidentTable, Store
from tpu_magic.upstream.tf_graphs import graph_digest

TABLE_BYTES = 256 << 20  # The tables are tensors on the host, and so copies of the user's arrays.
_MOST_EXACT_GRAPHS = 2  # For a full and a short batch.
_NUMBERS_OF_A_BASE = 250_000  # Fewer non-trainable numbers may be mere statistics.


class _Traced(NamedTuple):
    specs: Batch
    size: int | None  # Of its batches. None for any.
    split: bool
    graph: Graph
    captures: list[Any]

    def takes(self, specs: Batch, size: int, split: bool) -> bool:
        if self.size not in (size, None) or self.split != split:
            return False
        return specs == self.specs or _widened(self.specs, specs) == self.specs


@dataclass
class _Graphs:
    """A phase's graphs, and the model as it was when the phase was prepared."""

    model_key: Hashable | None
    handles: list[Any]
    traced: list[_Traced] = field(default_factory=list)


class TensorFlowPasses:
    def __init__(self, model: Any, scope: FitScope, splitting: Splitting) -> None:
        self.compile_seconds = 0.0
        self._model = model
        self._scope = scope
        self._splitting = splitting
        self._tables: dict[Phase, ResidentTable] = {}
        self._graphs: dict[Phase, _Graphs] = {}

    def prepare(self, feeds: dict[Phase, Batches]) -> None:
        if "train" in feeds:
            _point_a_frozen_base_to_jax(self._model)
            self._splitting.explain(feeds["train"].shapes[0][1])
        variables = all_variables(self._model)
        key, known = model_key(self._model, variables), handles(variables)
        for phase, feed in feeds.items():
            if feed.table and phase not in self._tables:
                store = Store("tensorflow", TABLE_BYTES, _as_tensor)
                self._tables[phase] = ResidentTable(feed, store)
            self._graphs[phase] = _Graphs(key, known)

    def reload(self, phase: Phase, feed: Batches) -> None:
        if table := self._tables.get(phase):
            table.refresh()

    def run(self, phase: Phase, feed: Batches, progress: Progress | None) -> Logs:
        done = 0
        for data, lines in self._calls(phase, feed):
            graph, captures = self._graph(phase, data, lines.shape[1])
            arguments = map(tf.constant, (done == 0, lines))
            logs = graph([*arguments, *leaves(data)], captures)
            done += len(lines)
            if progress:
                progress(done - 1, logs)
        return logs

    def _calls(self, phase: Phase, feed: Batches) -> Iterator[tuple[Batch, Block]]:
        """Data, and the steps that one call takes over it."""
        if (table := self._tables.get(phase)) and (data := table.arrays()) is not None:
            for block in map(table.row_numbers, feed.blocks()):
                for start in range(0, len(block), MAX_STEPS_IN_A_CALL):
                    yield data, block[start : start + MAX_STEPS_IN_A_CALL]
            return
        for chunk in feed.chunks():
            data = map_leaves(tf.convert_to_tensor, chunk.table.arrays)
            yield from ((data, block) for block in chunk.blocks)

    def _graph(self, phase: Phase, data: Batch, size: int) -> tuple[Graph, list[Any]]:
        """As in Keras, shapes that keep changing get one graph that takes them all."""
        graphs = self._graphs[phase]
        specs = map_leaves(lambda t: tf.TensorSpec((None, *t.shape[1:]), t.dtype), data)
        split = self._splitting.splits(size)
        for known in graphs.traced:
            if known.takes(specs, size, split):
                return known.graph, known.captures
        started = time.perf_counter()
        is_general = len(graphs.traced) >= _MOST_EXACT_GRAPHS
        if is_general:
            for known in graphs.traced:
                specs = _widened(specs, known.specs) or specs
        lines = None if is_general else size
        with doing(Activity.COMPILING):
            found = _Traced(specs, lines, split, *self._find_graph(phase, specs, lines, split))
        graphs.traced.append(found)
        self.compile_seconds += time.perf_counter() - started
        return found.graph, found.captures

    def _find_graph(
        self, phase: Phase, specs: Batch, size: int | None, split: bool
    ) -> tuple[Graph, list[Any]]:
        strategy, prepared = self._scope.strategy, self._graphs[phase]
        key = (prepared.model_key, strategy, phase, repr(specs), size, split)
        by_model_key = cache("TensorFlow graphs by model_key")
        if prepared.model_key is not None and key in by_model_key:
            graph, places = by_model_key[key]
            if graph.can_be_shared:
                return graph, [prepared.handles[place] for place in places]

        function = trace_pass(self._model, strategy, phase, specs, size, split)
        if not Graph(function).can_be_shared:
            return Graph(function), []
        # An equal graph that has run before is already optimised and placed on the devices.
        graphs = cache("TensorFlow graphs")
        graph = graphs.setdefault((graph_digest(function), strategy), Graph(function))
        captures = function.captured_inputs
        if prepared.model_key is not None and (places := places_among(captures, prepared.handles)):
            by_model_key[key] = graph, places
        return graph, captures


def _widened(specs: Batch, others: Batch) -> Batch | None:
    """Specs that fit both. None if they differ in more than their shapes."""
    if repr(map_leaves(_kind, specs)) != repr(map_leaves(_kind, others)):
        return None
    pairs = zip(leaves(specs), leaves(others), strict=True)
    return nested_like(specs, (one.most_specific_common_supertype([other]) for one, other in pairs))


def _kind(spec: tf.TensorSpec) -> tuple[Any, int]:
    return spec.dtype, spec.shape.rank


def _as_tensor(array: Any) -> Any:
    # A copy: the user may change the array while the cache still holds the tensor.
    return tf.convert_to_tensor(np.array(for_device(array, "data")))


def _point_a_frozen_base_to_jax(model: Any) -> None:
    """Installing KerasHub brings TensorFlow along, which Keras then takes unless there is a TPU."""
    if sum(math.prod(weight.shape) for weight in model.non_trainable_weights) >= _NUMBERS_OF_A_BASE:
        notify_once_per_process(
            "On TensorFlow, a frozen base runs again in every epoch. On JAX, it can run once for "
            "each row. To switch, restart the kernel and first run `%env KERAS_BACKEND=jax`.",
            inform,
        )
