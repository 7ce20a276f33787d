"""Users' values and our measurements as short readable text."""

import math
import numbers
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from tpu_magic.storage.naming import label as describe_object

_LARGEST_LISTED = 1000


def plain(value: Any) -> Any:
    """A NumPy scalar or array as Python's own type; anything else, or a large array, as it is."""
    if type(value).__module__ != "numpy" or not hasattr(value, "tolist"):
        return value
    # Exactly as a run stores it: float32(0.1) is not 0.1, and a copy of it must find its trials.
    return value if value.size > _LARGEST_LISTED else value.tolist()


def as_number(value: Any) -> float:
    """A metric as a float. What is not one number, such as a score for each class, is NaN."""
    if isinstance(value, str) or getattr(value, "ndim", 0) > 0:
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def is_quantity(value: Any) -> bool:
    """Whether a parameter's value has a place on a number line."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_real and math.isfinite(as_number(value))


def label(value: Any) -> str:
    """A parameter's value as people say it: `relu`, `0.001`, `None`, `Adam`, `[64, 32]`."""
    value = plain(value)
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list | tuple):
        items = ", ".join(map(label, value))
        comma = "," if len(value) == 1 else ""
        return f"[{items}]" if isinstance(value, list) else f"({items}{comma})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{label(key)}: {label(item)}" for key, item in value.items()) + "}"
    return describe_object(value)


def score_text(value: Any, digits: int) -> str:
    number = as_number(value)
    if math.isnan(number):
        return "NaN"
    return f"{number:.{digits if abs(number) < 1e3 else max(digits, 6)}g}"


def spread_text(value: float) -> str:
    return f"± {float(f'{value:.2g}'):g}" if math.isfinite(value) else ""


def span_text(seconds: float) -> str:
    """A length of time: `0.25 s`, `12 s`, `3 min 05 s`, `2 h 10 min`."""
    if seconds < 9.95:
        return f"{seconds:.2f} s" if seconds < 1 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


def moment_text(moment: datetime) -> str:
    return moment.astimezone().strftime("%H:%M:%S %Z on %Y-%m-%d")


def one_line(text: str, width: int = 400) -> str:
    """Text that can neither break a table's row nor steer a terminal.

    What is too long loses its middle, since long names and paths often differ only at the end.
    """
    if len(text) > width:
        text = f"{text[: width // 2]}…{text[width // 2 + 1 - width :]}"
    return "".join(character if character.isprintable() else " " for character in text)
