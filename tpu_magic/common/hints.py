"""One-line hints for errors that old notebooks run into. The error itself is left as it is."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.spellings import NO_TENSORFLOW, SPELLINGS


def hint_for(error: BaseException) -> str | None:
    """A line that helps with `error`, or with an error that it was raised from."""
    for cause in causes(error):
        if not isinstance(cause, TpuMagicError) and (cure := cure_for(cause)):
            return f"Hint: {cure}"
    return None


@contextmanager
def hinting() -> Iterator[None]:
    """Add the hint, as a note, to an error that leaves this block."""
    try:
        yield
    except Exception as error:
        hint = hint_for(error)
        if hint and hint not in getattr(error, "__notes__", ()):
            error.add_note(hint)
        raise


def causes(error: BaseException) -> list[BaseException]:
    """`error`, then each error that it was raised from."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and not any(cause is e for e in chain):
        chain.append(cause)
    return chain


def cure_for(error: BaseException) -> str | None:
    if isinstance(error, NameError) and error.name == "tf" and "tensorflow" not in sys.modules:
        return None if find_spec("tensorflow") else NO_TENSORFLOW.cure
    try:
        text = f"{type(error).__name__}: {error}"
    except Exception:  # A broken `__str__` must not replace the error that the user has to see.
        return None
    for spelling in SPELLINGS:
        if spelling.error and (match := re.search(spelling.error, text)):
            return spelling.cure_for(match)
    return None
