"""Giving each call of a model function parameters of its own."""

from typing import Any


def own_copy(value: Any) -> Any:
    """A function may pop from a list in its params, and later trials share that list."""
    if type(value) is dict:
        return {key: own_copy(item) for key, item in value.items()}
    return list(map(own_copy, value)) if type(value) is list else value
