"""Users' values and our measurements as short readable text."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from tpu_magic.storage.values import label as describe_object


def plain(value: Any) -> Any:
    """A NumPy scalar or array as Python's own type; anything else as it is."""
    if type(value).__module__ != "numpy" or not hasattr(value, "tolist"):
        return value
    if value.dtype.kind == "f" and value.ndim == 0:
        return float(str(value))  # float32(0.1) reads 0.1, not 0.10000000149.
    return value.tolist()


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
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{label(key)}: {label(item)}" for key, item in value.items()) + "}"
    return describe_object(value)


def source(value: Any) -> str:
    """A parameter's value as Python text to paste into a cell, exact for plain data."""
    value = plain(value)
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, list):
        return f"[{', '.join(map(source, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(source, value))}{',' * (len(value) == 1)})"
    if isinstance(value, Mapping):
        pairs = (f"{source(key)}: {source(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    # Keras keeps the path by which users reach a class or function apart from where it is defined.
    export = getattr(value, "__dict__", {}).get("_api_export_path")
    if export:
        return export if isinstance(export, str) else export[0]
    return repr(value) if isinstance(value, str | bytes | int) else describe_object(value)


def score_text(value: Any) -> str:
    number = as_number(value)
    return (
        "NaN" if math.isnan(number) else f"{number:.4g}" if abs(number) < 1e3 else f"{number:.6g}"
    )


def span_text(seconds: float) -> str:
    """A length of time: `0.25 s`, `12 s`, `3 min 05 s`, `2 h 10 min`."""
    if seconds < 9.95:
        return f"{seconds:.2f} s" if seconds < 1 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"
