"""Users' values and our measurements as short readable text."""

import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np

from tpu_magic.storage.values import label as describe_object

FEWEST_DIGITS = 4
_FLOAT32_DIGITS, _FLOAT64_DIGITS = 7, 13  # Further digits of a mean are only rounding.
_SAMPLES = 64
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


def label(value: Any, digits: int = 6) -> str:
    """A parameter's value as people say it: `relu`, `0.001`, `None`, `Adam`, `[64, 32]`."""
    value = plain(value)
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    if isinstance(value, list | tuple):
        items = ", ".join(map(label, value))
        comma = "," if len(value) == 1 else ""
        return f"[{items}]" if isinstance(value, list) else f"({items}{comma})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{label(key)}: {label(item)}" for key, item in value.items()) + "}"
    return describe_object(value)


def digits_of_metric(
    values: Sequence[Any], parts: Sequence[Any], rivals: Iterable[Sequence[Any]]
) -> int:
    """Enough that no group of `rivals` or crowd of `values` reads as one, and only 1 reads as 1.

    `parts` are the scores that the values are means of. Keras's own are float32.
    """
    exact = [part for part in finite_values(parts) if abs(part) < 1e38]
    is_float32 = np.array(exact, "float32").tolist() == exact
    rising = finite_values(values)
    sample = rising[:: 1 + len(rising) // _SAMPLES]
    # Among many values, some two are always close. So it takes three to make a crowd.
    crowds = zip(sample, sample[2:], strict=False)
    nearly_one = [(value, 1.0) for value in rising if value < 1][-3:]
    most = _FLOAT32_DIGITS if is_float32 else _FLOAT64_DIGITS
    return digits_to_tell_apart(*crowds, *nearly_one, *rivals, most=most)


def digits_to_tell_apart(*groups: Iterable[Any], most: int = _FLOAT32_DIGITS) -> int:
    """The fewest significant digits at which the different scores of a group read differently."""
    pairs = [pair for each in groups for pair in itertools.combinations(finite_values(each), 2)]
    # Means of the same numbers in another order differ, but only by rounding.
    apart = [pair for pair in pairs if not math.isclose(*pair, rel_tol=5 / 10**most)]
    for digits in range(FEWEST_DIGITS, most):
        if all(f"{low:.{digits}g}" != f"{high:.{digits}g}" for low, high in apart):
            return digits
    return most


def finite_values(values: Iterable[Any]) -> list[float]:
    """The distinct ones, rising."""
    return sorted(set(filter(math.isfinite, map(as_number, values))))


def score_text(value: Any, digits: int) -> str:
    number = as_number(value)
    if math.isnan(number):
        return "NaN"
    return f"{number:.{digits if abs(number) < 1e3 else max(digits, 6)}g}"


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
