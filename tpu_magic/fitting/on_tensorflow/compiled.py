"""The fast path on TensorFlow: many steps in one graph, which the next equal model runs too."""

import math
import time
from collections.abc import Hashable
from functools import partial, reduce
from typing import Any, NamedTuple

import tensorflow as tf

from tpu_magic.common.activity import Activity, doing
from tpu_magic.common.notices import inform, notify_once_per_process
from tpu_magic.common.process import cache
from tpu_magic.data.arrays import leaves, map_leaves, nested_like
from tpu_magic.data.batches import Batches
from tpu_magic.data.table import Batch
from tpu_magic.fitting.engine import Phase, StepListener, StepLogs, all_variables
from tpu_magic.fitting.model_key import model_key
from tpu_magic.fitting.on_tensorflow.replicas import Splitting, per_replica, run_step
from tpu_magic.upstream.tf_graphs import CALL, graph_digest, handles

# A line of row numbers for each step, and the table to read them in.
PassInputs = tuple[Any, Batch]

_MOST_EXACT_GRAPHS = 2  # For a full and a short batch.
_NUMBERS_OF_A_BASE = 250_000  # Fewer non-trainable numbers may be mere statistics.


class _Graph(NamedTuple):
    specs: PassInputs
    function: Any  # A concrete function, perhaps traced from another model.
    captures: list[Any]  # This model's variables, in place of those that the function captured.

    def run(self, *arguments: Any) -> StepLogs:
        call = CALL.of(self.function)
        return call(list(arguments), self.captures) if call else self.function(*arguments)


class TensorFlowPasses:
    def __init__(self, model: Any, strategy: Any, splitting: Splitting) -> None:
        self.compile_seconds = 0.0
        self._model, self._strategy, self._splitting = model, strategy, splitting
        self._model_keys: dict[Phase, Hashable | None] = {}
        # Those in one list differ only in the shapes that they take.
        self._graphs: dict[Phase, dict[Hashable, list[_Graph]]] = {}

    def prepare(self, feeds: dict[Phase, Batches]) -> None:
        if "train" in feeds:
            _point_a_frozen_base_to_jax(self._model)
            self._splitting.explain(feeds["train"].shapes[0][1])
        key = model_key(self._model, all_variables(self._model))
        for phase in feeds:
            self._model_keys[phase], self._graphs[phase] = key, {}

    def reload(self, phase: Phase, feed: Batches) -> None:
        """Each pass reads the arrays anew."""

    def run(self, phase: Phase, feed: Batches, progress: StepListener | None) -> StepLogs:
        done = 0
        for chunk in feed.chunks():
            table = map_leaves(tf.convert_to_tensor, chunk.table.arrays)
            for lines in map(tf.constant, chunk.blocks):
                graph = self._graph(phase, (lines, table))
                logs = graph.run(tf.constant(done == 0), lines, *leaves(table))
                done += len(lines)
                if progress:
                    progress(done - 1, logs)
        return logs

    def _graph(self, phase: Phase, inputs: PassInputs) -> _Graph:
        """As in Keras, shapes that keep changing get one graph that takes them all."""
        specs = map_leaves(lambda t: tf.TensorSpec((None, *t.shape[1:]), t.dtype), inputs)
        split = self._splitting.splits(inputs[0].shape[1])
        types = repr(map_leaves(lambda spec: (spec.dtype, spec.shape.rank), specs))
        alike = self._graphs[phase].setdefault((types, split), [])
        for graph in alike:
            if graph.specs == specs or _widened(graph.specs, specs) == graph.specs:
                return graph
        if len(alike) >= _MOST_EXACT_GRAPHS:
            specs = reduce(_widened, (graph.specs for graph in alike), specs)
        started = time.perf_counter()
        with doing(Activity.COMPILING):
            alike.append(self._find_or_trace(phase, specs, split))
        self.compile_seconds += time.perf_counter() - started
        return alike[-1]

    def _find_or_trace(self, phase: Phase, specs: PassInputs, split: bool) -> _Graph:
        of_model, own = self._model_keys[phase], handles(all_variables(self._model))
        by_model_key = cache("TensorFlow graphs by model_key") if of_model is not None else {}
        key = (of_model, self._strategy, phase, repr(specs), split)
        function, places = by_model_key.get(key, (None, ()))
        if function is not None and CALL.of(function):
            return _Graph(specs, function, [own[place] for place in places])

        function = trace_pass(self._model, self._strategy, phase, specs, split)
        captures = function.captured_inputs
        if CALL.of(function):
            # An equal graph that has run before is already optimised and placed on the devices.
            graphs = cache("TensorFlow graphs")
            function = graphs.setdefault((graph_digest(function), self._strategy), function)
            place_of = {id(handle): place for place, handle in enumerate(own)}
            if all(id(capture) in place_of for capture in captures):
                by_model_key[key] = function, [place_of[id(capture)] for capture in captures]
        return _Graph(specs, function, captures)


def trace_pass(model: Any, strategy: Any, phase: Phase, specs: PassInputs, split: bool) -> Any:
    """The concrete function `(first, lines, *table) -> logs`. `first` resets the metrics."""
    step = getattr(model, f"{phase}_step")
    if model.jit_compile:
        step = tf.function(step, jit_compile=True)

    def one_step(line: Any, table: Batch) -> Any:
        batch = per_replica(strategy, map_leaves(partial(tf.gather, indices=line), table), split)
        logs = run_step(model, strategy, split, step, (batch,))
        return map_leaves(tf.convert_to_tensor, strategy.experimental_local_results(logs)[0])

    def run(first: Any, *flat: Any) -> Any:
        lines, table = nested_like(specs, flat)
        run_step(model, strategy, False, partial(_reset_metrics_if, model), (first,))
        layout: list[Any] = []

        def body(number: Any, _: Any) -> Any:
            layout[:] = [one_step(tf.gather(lines, number), table)]
            return number + 1, tf.raw_ops.OptionalFromValue(components=tf.nest.flatten(layout[0]))

        # The last step's logs leave the loop boxed, since their types are unknown before it.
        empty = tf.raw_ops.OptionalNone()
        _, boxed = tf.while_loop(
            lambda number, _: number < tf.shape(lines)[0], body, (0, empty), parallel_iterations=1
        )
        results = model.get_metrics_result()
        return results if set(results) == set(layout[0]) else _unboxed(boxed, layout[0])

    signature = [tf.TensorSpec((), tf.bool), *leaves(specs)]
    return tf.function(run, autograph=False).get_concrete_function(*signature)


def _reset_metrics_if(model: Any, first: Any) -> None:
    before = [tf.identity(variable.value) for variable in model.metrics_variables]
    model.reset_metrics()
    for variable, value in zip(model.metrics_variables, before, strict=True):
        variable.assign(tf.where(first, variable.value, value))


def _unboxed(boxed: Any, layout: Any) -> Any:
    tensors = tf.nest.flatten(layout)
    values = tf.raw_ops.OptionalGetValue(
        optional=boxed,
        output_types=[tensor.dtype for tensor in tensors],
        output_shapes=[tensor.shape for tensor in tensors],
    )
    return tf.nest.pack_sequence_as(layout, values)


def _widened(specs: PassInputs, others: PassInputs) -> PassInputs:
    """Specs that fit both."""
    pairs = zip(leaves(specs), leaves(others), strict=True)
    return nested_like(specs, (one.most_specific_common_supertype([other]) for one, other in pairs))


def _point_a_frozen_base_to_jax(model: Any) -> None:
    """Installing KerasHub brings TensorFlow along, which Keras then takes unless there is a TPU."""
    if sum(math.prod(weight.shape) for weight in model.non_trainable_weights) >= _NUMBERS_OF_A_BASE:
        notify_once_per_process(
            "On TensorFlow, a frozen base runs again in every epoch. On JAX, it can run once for "
            "each row. To switch, restart the kernel and first run `%env KERAS_BACKEND=jax`.",
            inform,
        )
