"""The fast path on TensorFlow: data held as tensors, and a pass over it as one function call."""

import math
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_magic.common.notices import inform
from tpu_magic.common.process import cache, notify_once_per_process
from tpu_magic.data.arrays import leaves, map_leaves
from tpu_magic.data.batches import Block
from tpu_magic.data.device_types import for_device
from tpu_magic.data.table import Batch
from tpu_magic.fitting.array_feeds import ArrayFeed
from tpu_magic.fitting.engine import (
    MAX_STEPS_IN_A_CALL,
    FitScope,
    Logs,
    Phase,
    Progress,
    all_variables,
)
from tpu_magic.fitting.feeds import Feed
from tpu_magic.fitting.model_key import model_key
from tpu_magic.fitting.on_tensorflow.graphs import Graph, handles, places_among
from tpu_magic.fitting.on_tensorflow.inputs import dataset_of
from tpu_magic.fitting.on_tensorflow.pass_function import trace_pass
from tpu_magic.fitting.on_tensorflow.splitting import Splitting
from tpu_magic.fitting.resident_table import ResidentTable, Store
from tpu_magic.upstream.tf_graphs import graph_digest

TABLE_BYTES = 256 << 20  # The tables are tensors on the host, and so copies of the user's arrays.
_NUMBERS_OF_A_BASE = 250_000  # Fewer non-trainable numbers may be mere statistics.


@dataclass
class _Graphs:
    """A phase's graphs, by batch size, and the model as it was when the phase was prepared."""

    model_key: Hashable | None
    handles: list[Any]
    by_size: dict[int, tuple[Graph, list[Any]]] = field(default_factory=dict)


class TensorFlowPasses:
    def __init__(self, model: Any, scope: FitScope, splitting: Splitting) -> None:
        self.compile_seconds = 0.0
        self._model = model
        self._scope = scope
        self._splitting = splitting
        self._tables: dict[Phase, ResidentTable] = {}
        self._graphs: dict[Phase, _Graphs] = {}

    def prepare(self, feeds: dict[Phase, Feed]) -> None:
        if "train" in feeds:
            _point_a_frozen_base_to_jax(self._model)
            self._splitting.explain(len(leaves(feeds["train"].sample())[0]))
        variables = all_variables(self._model)
        key, known = model_key(self._model, variables), handles(variables)
        for phase, feed in feeds.items():
            assert isinstance(feed, ArrayFeed)
            if phase not in self._tables:
                store = Store("tensorflow", TABLE_BYTES, _as_tensor)
                self._tables[phase] = ResidentTable(feed, store)
            self._graphs[phase] = _Graphs(key, known)

    def reload(self, phase: Phase, feed: Feed) -> None:
        self._tables[phase].refresh()

    def run(self, phase: Phase, feed: Feed, progress: Progress | None) -> Logs:
        assert isinstance(feed, ArrayFeed)
        done = 0
        for block in feed.blocks():
            for data, lines in self._pieces(phase, feed, block):
                graph, captures = self._graph(phase, data, lines.shape[1])
                arguments = map(tf.constant, (done == 0, lines))
                logs = graph([*arguments, *leaves(data)], captures)
                done += len(lines)
                if progress:
                    progress(done - 1, logs)
        return logs

    def _pieces(self, phase: Phase, feed: ArrayFeed, block: Block) -> Iterator[tuple[Batch, Block]]:
        """Data, and the steps that one call takes over it."""
        table = self._tables[phase]
        if (data := table.arrays()) is not None:
            block = table.row_numbers(block)
            for start in range(0, len(block), MAX_STEPS_IN_A_CALL):
                yield data, block[start : start + MAX_STEPS_IN_A_CALL]
            return
        whole = np.arange(block.shape[1], dtype=np.int32)[None]
        if self._scope.remote:
            yield from ((map_leaves(_as_tensor, feed.table.take(line)), whole) for line in block)
        else:
            yield from ((batch, whole) for batch in dataset_of(feed.table, block))

    def _graph(self, phase: Phase, data: Batch, size: int) -> tuple[Graph, list[Any]]:
        graphs = self._graphs[phase].by_size
        if size not in graphs:
            started = time.perf_counter()
            graphs[size] = self._find_graph(phase, data, size)
            self.compile_seconds += time.perf_counter() - started
        return graphs[size]

    def _find_graph(self, phase: Phase, data: Batch, size: int) -> tuple[Graph, list[Any]]:
        strategy, prepared = self._scope.strategy, self._graphs[phase]
        layout = repr(map_leaves(lambda tensor: (tensor.shape[1:], tensor.dtype), data))
        split = self._splitting.splits(size)
        key = (prepared.model_key, strategy, phase, layout, size, split)
        by_model_key = cache("TensorFlow graphs by model_key")
        if prepared.model_key is not None and key in by_model_key:
            graph, places = by_model_key[key]
            if graph.can_be_shared:
                return graph, [prepared.handles[place] for place in places]

        function = trace_pass(self._model, strategy, phase, data, size, split)
        if not Graph(function).can_be_shared:
            return Graph(function), []
        # An equal graph that has run before is already optimised and placed on the devices.
        graphs = cache("TensorFlow graphs")
        graph = graphs.setdefault((graph_digest(function), strategy), Graph(function))
        captures = function.captured_inputs
        if prepared.model_key is not None and (places := places_among(captures, prepared.handles)):
            by_model_key[key] = graph, places
        return graph, captures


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
