"""What only the process that ran a scan has. A run that `load` opened has none of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tpu_magic.data.splits import Splits


@dataclass(frozen=True)
class LiveParts:
    x: Any = None
    y: Any = None
    # The user's classes and functions: those that the model function reads, and those in each
    # model that this process wrote, by its file's name.
    definitions: Mapping[str, Any] = field(default_factory=dict)
    written: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    splits: Splits | None = None
    model: Callable[..., Any] | None = None  # The model function.
