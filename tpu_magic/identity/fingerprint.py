"""The key of a parameter's value, by which a stored trial is matched with a point of the grid."""

from collections.abc import Hashable
from typing import Any

from tpu_magic.common.process import process_state
from tpu_magic.identity.digester import hash_of
from tpu_magic.identity.parts import Kind, Part
from tpu_magic.identity.provenance import PLAIN
from tpu_magic.identity.walk import Walk

_VALUE = Part(Kind.CODE, "a value of `params`")


def digest_of(value: Any) -> str:
    """One digest for a value and for whatever its code reads, as it was before any trial."""
    if type(value) in PLAIN:
        return hash_of(value)
    key = key_from(walk_of(value))
    return origins().get((id(value), key), key)


def walk_of(value: Any) -> Walk:
    return Walk({_VALUE: value})


def key_from(walk: Walk) -> str:
    others = sorted((part.name, digest) for part, digest in walk.digests.items() if part != _VALUE)
    return hash_of(walk.digests[_VALUE], *others) if others else walk.digests[_VALUE]


def origins() -> dict[tuple[Hashable, str], str]:
    """For a part, or a value's id, and a digest that trials left it with: its digest before them.

    After a restart the same cell makes the unchanged value again.
    """
    return process_state().setdefault("digests before trials", {})
