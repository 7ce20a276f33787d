"""The records of a run folder, and their JSON form.

Format 1 is kept for ever. A later version may add fields that have defaults, and kinds of
record, which this one passes over; any other change needs a new format number.
"""

import re
from dataclasses import MISSING, dataclass, field, fields
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from tpu_magic.storage.values import decode, encode

FORMAT = 1
STATUSES = ("completed", "failed", "diverged", "pruned")


@dataclass(frozen=True)
class Header:
    """What a run is. Written once."""

    format: int
    experiment_name: str
    created: str
    seed: int
    # A digest for each thing that the results depend on, under its name for the user.
    identity: dict[str, str]
    python: str


@dataclass(frozen=True)
class Session:
    """One call of `scan` on the run. The last one says how the run is shown."""

    params: dict[str, Any]
    metric: str
    direction: str | None  # None while the metric's name leaves it open.
    device: str
    backend: str
    grid_size: int | None
    planned: int
    details: dict[str, Any] = field(default_factory=dict)
    # Numbers of finished trials that this call's parameters no longer include.
    left_out: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.direction not in ("min", "max", None):
            raise ValueError(f"`direction` is {self.direction!r}")


@dataclass(frozen=True)
class Sample:
    """The grid points that were drawn for one grid, limit and method."""

    drawn_for: str
    points: list[int]


@dataclass(frozen=True)
class MutatedGlobals:
    """Digests of the globals that the trials themselves changed, such as a counter."""

    identity: dict[str, str]


@dataclass(frozen=True)
class TrialRecord:
    """A finished trial. It replaces any earlier record with its number."""

    number: int
    params: dict[str, Any]
    # A digest of each parameter's value, by which a later scan knows the trial.
    keys: dict[str, str]
    status: str
    metrics: dict[str, float]
    history: dict[str, list[float]]
    epochs: int
    duration: float
    compile_seconds: float = 0.0
    train_seconds: float = 0.0
    ordinary_reason: str | None = None
    notices: list[str] = field(default_factory=list)
    error: str | None = None
    traceback: str | None = None
    model: str | None = None  # A file in models/.
    pruner_notes: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.status not in STATUSES:
            raise ValueError(f"`status` is {self.status!r}")
        if self.model is not None and not re.fullmatch(r"\d+\.keras", self.model):
            raise ValueError(f"`model` is {self.model!r}")


Entry = Session | Sample | MutatedGlobals | TrialRecord
KINDS: dict[str, type[Entry]] = {
    "session": Session,
    "sample": Sample,
    "state": MutatedGlobals,
    "trial": TrialRecord,
}
_NAMES = {kind: name for name, kind in KINDS.items()}
_Record = TypeVar("_Record", bound=Header | Entry)


def to_json(record: Header | Entry) -> dict[str, Any]:
    content: dict[str, Any] = {} if isinstance(record, Header) else {"kind": _NAMES[type(record)]}
    for name, value in vars(record).items():
        is_mapping = isinstance(value, dict)
        content[name] = {k: encode(v) for k, v in value.items()} if is_mapping else encode(value)
    return content


def from_json(kind: type[_Record], content: dict[str, Any]) -> _Record:
    """Raises ValueError, naming the field, if `content` is no such record."""
    arguments: dict[str, Any] = {}
    for spec in fields(kind):
        if spec.name not in content:
            if spec.default is MISSING and spec.default_factory is MISSING:
                raise ValueError(f"`{spec.name}` is missing")
            continue
        stored = content[spec.name]
        is_mapping = get_origin(spec.type) is dict and isinstance(stored, dict)
        value = {k: decode(v) for k, v in stored.items()} if is_mapping else decode(stored)
        if not _is_a(value, spec.type):
            raise ValueError(f"`{spec.name}` is {stored!r:.60}")
        arguments[spec.name] = value
    return kind(**arguments)


def _is_a(value: Any, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is UnionType:
        return any(_is_a(value, choice) for choice in arguments)
    if origin in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, origin) and all(_is_a(item, arguments[-1]) for item in items)
    if annotation is float:
        return isinstance(value, int | float)
    return annotation is Any or isinstance(value, annotation)
