"""Patches that are undone exactly."""

from collections.abc import Iterator
from contextlib import contextmanager

_ABSENT = object()


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Set `owner.name` for a block. An attribute that was only inherited is removed again."""
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
