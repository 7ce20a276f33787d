"""What a graph that TensorFlow has traced computes, and running it on other variables."""

import hashlib
from collections.abc import Sequence
from functools import cache
from typing import Any

from tpu_magic.upstream.names import PrivateName

_SHARING = "sharing graphs between models"
# Calls a concrete function with its arguments, and with stand-ins for what it captured.
CALL = PrivateName("tensorflow.ConcreteFunction", "_call_flat", speeds_up=_SHARING)
_PACKED = PrivateName("tensorflow.DistributedVariable", "_packed_var", speeds_up=_SHARING)

# Attributes that hold names, and that change no result once the gradients have been taken.
_LABELS = frozenset({"_class", "_gradient_op_type", "_user_specified_name", "_original_func_name"})
# Marked as stateful, although they only check a value or call functions of the same graph.
_CONTROL = frozenset({"Assert", "Case", "If", "StatefulPartitionedCall", "While"})
_UNMARKED = ("Random", "PyFunc", "File")  # Not always marked as stateful.


def handles(variables: Sequence[Any]) -> list[Any]:
    """Every resource through which a graph may read the Keras variables, on all replicas."""
    found = []
    for variable in variables:
        value = variable.value
        found += [part.handle for part in getattr(value, "values", [value])]
        if hasattr(value, "values") and (packed := _PACKED.of(value)):
            found.append(packed.packed_handle)  # How a TPU graph sees all copies.
    return found


def impure_operations(function: Any) -> set[str]:
    """The kinds of operation in a concrete function that may read more than their inputs."""
    graph = function.graph.as_graph_def()
    inner = graph.library.function
    kinds = {node.op for nodes in (graph.node, *(f.node_def for f in inner)) for node in nodes}
    kinds -= _CONTROL | {each.signature.name for each in inner}
    return {
        kind
        for kind in kinds
        if function.graph.op_def_for_type(kind).is_stateful or any(w in kind for w in _UNMARKED)
    }


def graph_digest(function: Any) -> bytes:
    """A hash of what a concrete function computes, without names: they hold serial numbers."""
    import tensorflow as tf

    # With shapes: TensorFlow optimises a graph for those of the variables it was traced with.
    graph = function.graph.as_graph_def(add_shapes=True)
    library = {inner.signature.name: inner for inner in graph.library.function}

    @cache
    def of_function(name: str) -> Any:
        if name not in library:
            return name
        inner = library[name]
        signature = inner.signature
        names = [argument.name for argument in signature.input_arg]
        results = [inner.ret[argument.name] for argument in signature.output_arg]
        body = of_nodes(inner.node_def, names, results, inner.control_ret.values())
        types = [argument.type for argument in signature.input_arg]
        arguments = [(place, of_attributes(a.attr)) for place, a in sorted(inner.arg_attr.items())]
        return _hashed(body, types, arguments, of_attributes(inner.attr))

    def of_attributes(attributes: Any) -> list[Any]:
        return [
            (key, of_value(attributes[key])) for key in sorted(attributes) if key not in _LABELS
        ]

    def of_value(value: Any) -> Any:
        functions = [value.func] if value.HasField("func") else value.list.func
        if functions:
            return [(of_function(inner.name), of_attributes(inner.attr)) for inner in functions]
        return value.SerializeToString(deterministic=True)

    def of_nodes(nodes: Any, arguments: list[str], results: Any, effects: Any = ()) -> Any:
        names = [*arguments, *(node.name for node in nodes)]
        places = {name: place for place, name in enumerate(names)}

        def source(reference: str) -> tuple[bool, int, str]:
            name, _, output = reference.lstrip("^").partition(":")
            return reference.startswith("^"), places[name], output

        def sources(references: Any) -> list[Any]:
            found = list(map(source, references))
            return [item for item in found if not item[0]] + sorted(i for i in found if i[0])

        steps = [(n.op, n.device, sources(n.input), of_attributes(n.attr)) for n in nodes]
        return steps, list(map(source, results)), sorted(map(source, effects))

    ends = [tensor.name for tensor in (*function.inputs, *function.outputs)]
    effects = [operation.name for operation in function.graph.control_outputs]
    logs = tf.nest.map_structure(lambda _: None, function.structured_outputs)
    return _hashed(of_nodes(graph.node, [], ends, effects), len(function.inputs), logs)


def _hashed(*parts: Any) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()
