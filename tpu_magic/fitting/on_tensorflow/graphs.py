"""Traced graphs that outlive their model: the same graph runs on the next model's variables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tpu_magic.upstream.tf_replicas import call_with_captures, packed_handle


@dataclass(frozen=True)
class Graph:
    """A concrete function, called with what it captured as further inputs."""

    function: Any

    def __call__(self, arguments: Sequence[Any], captures: Sequence[Any]) -> Any:
        call = call_with_captures(self.function)
        return call(list(arguments), list(captures)) if call else self.function(*arguments)

    @property
    def can_be_shared(self) -> bool:
        return call_with_captures(self.function) is not None


def handles(variables: Sequence[Any]) -> list[Any]:
    """Every resource through which a graph may read the Keras variables, on all replicas."""
    found = []
    for variable in variables:
        value = variable.value
        found += [part.handle for part in getattr(value, "values", [value])]
        if hasattr(value, "values") and (packed := packed_handle(value)) is not None:
            found.append(packed)
    return found


def places_among(captures: Sequence[Any], known: Sequence[Any]) -> list[int] | None:
    """Where each capture stands in `known`, or None if one does not."""
    places = {id(handle): place for place, handle in enumerate(known)}
    found = [places.get(id(capture), -1) for capture in captures]
    return None if -1 in found else found
