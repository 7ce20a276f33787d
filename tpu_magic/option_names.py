"""A suggestion for a misspelt option, which Python itself gives only from 3.13 on."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import ParamSpec, TypeVar

from tpu_magic.errors import TpuMagicError

P = ParamSpec("P")
R = TypeVar("R")


def refuse_unknown(
    function: str, given: Iterable[str], known: Collection[str], cures: Mapping[str, str]
) -> None:
    """`cures` has advice of its own for names that other tools use."""
    for name in given:
        if name not in known:
            nearest = get_close_matches(name, known, n=1)
            hint = f"Did you mean `{nearest[0]}`?" if nearest else f"It has {', '.join(known)}."
            raise TpuMagicError(f"`{function}` has no option `{name}`. {cures.get(name, hint)}")


def refusing_unknown_options(function: Callable[P, R]) -> Callable[P, R]:
    known = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        refuse_unknown(function.__name__, sorted(kwargs), known, cures={})
        return function(*args, **kwargs)

    return checked
