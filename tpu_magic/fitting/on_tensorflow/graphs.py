"""Traced graphs that outlive their model: the same graph runs on the next model's variables."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf


@dataclass(frozen=True)
class Graph:
    """A concrete function, called with what it captured as further inputs."""

    function: Any

    def __call__(self, arguments: Sequence[Any], captures: Sequence[Any]) -> Any:
        return self.function._call_flat(list(arguments), list(captures))


def handles(variables: Sequence[Any]) -> list[Any]:
    """Every resource through which a graph may read the Keras variables, on all replicas."""
    found = []
    for variable in variables:
        value = variable.value
        found += [part.handle for part in getattr(value, "values", [value])]
        if packed := getattr(value, "_packed_var", None):  # How a TPU graph sees them.
            found.append(packed.packed_handle)
    return found


def places_among(captures: Sequence[Any], known: Sequence[Any]) -> list[int] | None:
    """Where each capture stands in `known`, or None if one does not."""
    places = {id(handle): place for place, handle in enumerate(known)}
    found = [places.get(id(capture), -1) for capture in captures]
    return None if -1 in found else found


def digest(function: Any) -> bytes:
    """A hash of a concrete function that ignores only the serial numbers of inner functions."""
    graph = function.graph.as_graph_def()
    library = {inner.signature.name: inner for inner in graph.library.function}
    digests: dict[str, str] = {}

    def rename(reference: Any) -> None:
        name = reference.name
        if name in library:
            if name not in digests:
                inner = library[name]
                inner.signature.name = ""
                visit(inner.node_def)
                digests[name] = _hashed(inner).hex()
            reference.name = digests[name]

    def visit(nodes: Any) -> None:
        for node in nodes:
            for attribute in node.attr.values():
                if attribute.HasField("func"):
                    rename(attribute.func)
                elif attribute.HasField("list"):
                    for reference in attribute.list.func:
                        rename(reference)

    visit(graph.node)
    graph.ClearField("library")
    outputs = [tensor.name for tensor in function.outputs]
    inputs = [(tensor.name, tensor.dtype.name, str(tensor.shape)) for tensor in function.inputs]
    logs = tf.nest.map_structure(lambda _: None, function.structured_outputs)
    return _hashed(graph) + repr((inputs, outputs, logs)).encode()


def _hashed(message: Any) -> bytes:
    return hashlib.sha256(message.SerializeToString(deterministic=True)).digest()
