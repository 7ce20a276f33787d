"""The model function's source, for people to read. A run is never compared by it."""

import functools
import inspect
import textwrap
from typing import Any


def source_of(model: Any) -> str | None:
    """None where Python has kept no text, as after `exec`."""
    while isinstance(model, functools.partial):
        model = model.func
    # Python cannot find a class of a notebook, though it finds the methods.
    function = model if inspect.isroutine(model) else type(model).__call__
    try:
        return textwrap.dedent(inspect.getsource(function))
    except (OSError, TypeError, SyntaxError):
        return None
