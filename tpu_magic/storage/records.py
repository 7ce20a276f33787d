"""The records of a run folder, and their JSON form. `migration.py` reads the earlier format."""

import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from numbers import Real
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from tpu_magic.storage.values import decode, encode

WEIGHT_COUNT = "weight_count"
_OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_FORM = re.compile(r"\s*([^<>=!\s][^<>=!]*?)\s*([<>]=?|[=!]=)\s*(\S+)\s*")
FORMAT = 2
MODEL_PART = r"\d+\.trained\.zip|frozen-[0-9a-f]+\.npz"
_ALWAYS_STORED = {"always stored": True}

Status = Literal["completed", "failed", "diverged", "pruned"]
Purpose = Literal["search", "confirmation", "refit"]
EarlyStop = Literal["performance_target", "time_limit", "error"]
Logs = dict[str, float]  # The scores of one epoch.
Place = tuple[int, int]  # An evaluation's fold and repeat.


@dataclass(frozen=True)
class Constraint:
    """A condition on a column of `data`, such as "val_recall >= 0.9". It is never run."""

    column: str
    sign: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> "Constraint":
        """Raises ValueError for anything but `column operator number`."""
        parts = _FORM.fullmatch(text)
        if parts is None or not math.isfinite(float(parts[3])):
            raise ValueError(f"{text!r:.60} is no constraint")
        return cls(parts[1], parts[2], float(parts[3]))

    def __str__(self) -> str:
        return f"{self.column} {self.sign} {str(self.limit).removesuffix('.0')}"

    def allows(self, value: float) -> bool:
        """A blank meets no constraint."""
        return not math.isnan(value) and bool(_OPERATORS[self.sign](value, self.limit))

    def shortfall(self, value: float) -> float:
        """0 where it is met, and else the gap as a share of the limit."""
        if self.allows(value):
            return 0.0
        gap = abs(value - self.limit) / (abs(self.limit) or 1)
        return max(gap, 1e-12) if math.isfinite(gap) else math.inf

    def value_in(self, trial: Any) -> float:
        """The trial's cell in the column, or NaN. Names give way to each other as in `data`."""
        cells = {WEIGHT_COUNT: trial.weight_count} | trial.params
        cells |= {f"{metric}_std": value for metric, value in trial.spread.items()}
        cells |= trial.metrics | {"round_epochs": trial.epochs, "duration": trial.duration}
        value = cells.get(self.column, trial.params.get(self.column.removeprefix("param__")))
        return float(value) if isinstance(value, Real) else math.nan


class JournalEntry:
    """A record that is a line of the journal."""


@dataclass(frozen=True)
class Header:
    """What a run is. Written once."""

    format: int  # The one that the run was started in.
    experiment_name: str
    created: str
    seed: int
    # A digest for each thing that the results depend on, under its kind and name: "data:x".
    identity: dict[str, str]
    python: str
    source: str | None = None  # The model function's text, to read and never to run.
    is_resumable: bool = True  # False if its trials ran under rules that new ones cannot follow.


@dataclass(frozen=True)
class Session(JournalEntry):
    """One call of `scan` on the run. The last one says how the run is shown."""

    params: dict[str, Any]
    metric: str
    direction: str | None  # None while the metric's name leaves it open.
    device: str
    backend: str
    grid_size: int | None
    planned: int
    device_kind: str | None = None  # "cpu", "gpu" or "tpu". None with workers.
    details: dict[str, Any] = field(default_factory=dict)
    # Numbers of finished trials that this call's parameters no longer include.
    left_out: list[int] = field(default_factory=list)
    # A list of dicts that was given as `params`. `params` then has all of their names.
    branches: list[dict[str, Any]] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)  # What changed, and started no new run.
    remarks: list[str] = field(default_factory=list)  # Sentences for the summary.
    stopped_by: EarlyStop | None = None  # What ended it before its last trial, if it could tell.
    # For each dict of `params`, its Optuna distributions: a list of choices, or an interval.
    distributions: list[dict[str, Any]] = field(default_factory=lambda: [{}])
    constraints: list[str] = field(default_factory=list)
    confirm: int = 0
    keep_models: int | None = None
    # Trials whose models an earlier ranking kept, and which `keep_models` therefore leaves alone.
    spared: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.direction not in ("min", "max", None):
            raise ValueError(f"`direction` is {self.direction!r}")
        self.parsed_constraints()
        given = [values for branch in self.distributions for values in branch.values()]
        fits = len(self.distributions) == (len(self.branches) or 1)
        if not fits or not all(isinstance(each, list) or _is_interval(each) for each in given):
            raise ValueError(f"`distributions` is {self.distributions!r:.60}")

    def parsed_constraints(self) -> tuple[Constraint, ...]:
        return tuple(map(Constraint.parse, self.constraints))


def _is_interval(stored: Any) -> bool:
    is_complete = isinstance(stored, dict) and stored.keys() == {"low", "high", "log", "step"}
    return is_complete and _is_a([stored["low"], stored["high"], stored["step"] or 0], list[float])


@dataclass(frozen=True)
class Sample(JournalEntry):
    """The grid points that were drawn for one grid, limit and method."""

    drawn_for: str
    points: list[int]


@dataclass(frozen=True)
class MutatedGlobals(JournalEntry):
    """Further digests that the run accepts, such as a counter's before any trial raised it."""

    identity: dict[str, str]


@dataclass(frozen=True)
class FilesUsed(JournalEntry):
    """Files that evaluations read or wrote, under names that hold on another machine."""

    sizes: dict[str, int] = field(default_factory=dict)  # The files that were read.
    digests: dict[str, str] = field(default_factory=dict)  # The files whose contents count too.
    listings: dict[str, str] = field(default_factory=dict)  # Digests of the names in folders.
    written: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Result:
    """The scores of one evaluation, or their mean over a trial, and why it stopped.

    A failure is a result like any other, so that a scan can store it and go on:

        Result(metrics={"val_loss": 0.3}, history={"val_loss": [0.5, 0.3]}, epochs=2)
        Result(status="pruned", pruned_by="pruner", metrics={"val_loss": 0.9}, epochs=1)
        Result(status="failed", error="ValueError: a negative rate")
    """

    status: Status = field(default="completed", metadata=_ALWAYS_STORED)
    # The scan's pruner may judge otherwise next time. The model function would not.
    pruned_by: Literal["pruner", "function"] | None = None
    metrics: dict[str, float] = field(default_factory=dict, metadata=_ALWAYS_STORED)
    history: dict[str, list[float]] = field(default_factory=dict, metadata=_ALWAYS_STORED)
    epochs: int = field(default=0, metadata=_ALWAYS_STORED)
    duration: float = field(default=0.0, metadata=_ALWAYS_STORED)
    compile_seconds: float = 0.0
    train_seconds: float = 0.0
    ordinary_reason: str | None = None  # Why it did not take the fast path.
    notices: list[str] = field(default_factory=list)
    error: str | None = None
    traceback: str | None = None
    # The epochs of each model that was fitted. Empty where `history` says the same.
    curves: list[dict[str, list[float]]] = field(default_factory=list)
    # For each series of `history` that skips epochs, as with `validation_freq`: those it has.
    logged_epochs: dict[str, list[int]] = field(default_factory=dict)
    reported: list[list[float]] = field(default_factory=list)  # Pairs of a step and a score.
    weight_count: int | None = None  # How many numbers its model holds.
    # The logs of each `fit` and `evaluate`, in their order, for a refit to hear.
    calls: list[dict[str, Any]] = field(default_factory=list)
    is_unnamed: bool = False  # Its one metric is a bare number, under the scan's `metric`.
    unread: list[str] = field(default_factory=list)  # Parameters that the function never read.
    # Digests of the inputs that its model was given, the last being those that it was scored on.
    input_digests: list[str] = field(default_factory=list)
    validating_fit: int | None = None  # Which call of `fit`, from 0, gave it the held-out rows.
    row_marks: list[int] = field(default_factory=list)  # The smallest hashes of its prepared rows.
    # The factor and the offset that made each array of its held-out rows, if nothing else did.
    scaling: list[float] = field(default_factory=list)
    model_obstacle: str | None = None  # What its model has, or lacks, that rules out an average.

    def result_fields(self) -> dict[str, Any]:
        """The keyword arguments that give another kind of record this result."""
        return {spec.name: getattr(self, spec.name) for spec in fields(Result)}


def history_of(epochs: Sequence[Mapping[str, float]]) -> dict[str, list[float]]:
    """The field `history`, from the logs of each epoch."""
    names = dict.fromkeys(name for logs in epochs for name in logs)
    return {name: [logs[name] for logs in epochs if name in logs] for name in names}


def logged_epochs(epochs: Sequence[Mapping[str, float]]) -> dict[str, list[int]]:
    """The field of that name, from the logs of each epoch. Epochs count from 1."""
    logged: dict[str, list[int]] = {}
    for epoch, logs in enumerate(epochs, 1):
        for name in logs:
            logged.setdefault(name, []).append(epoch)
    return {name: own for name, own in logged.items() if len(own) < len(epochs)}


@dataclass(frozen=True)
class TrialStart(JournalEntry):
    """A trial's number and point. It is stored before anything else of the trial."""

    number: int  # Its row in a table may have another.
    params: dict[str, Any]
    keys: dict[str, str]  # A digest of each value, by which a later scan knows the trial.


@dataclass(frozen=True, kw_only=True)
class EvaluationRecord(Result, JournalEntry):
    """A stored evaluation. It replaces any earlier one of its trial, purpose and place."""

    number: int  # Its trial's.
    purpose: Purpose = "search"
    fold: int = 0
    repeat: int = 0
    split: int = 0  # Which of the scan's splits it got.
    model: str | None = None  # A file in models/. Of a model in parts, only the winner's exists.
    # Where its model shares frozen weights, the files in models/ that make it: its own comes first.
    model_parts: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.model is not None and not re.fullmatch(r"\d+\.keras", self.model):
            raise ValueError(f"`model` is {self.model!r}")
        if not all(re.fullmatch(MODEL_PART, name) for name in self.model_parts):
            raise ValueError(f"`model_parts` is {self.model_parts!r:.60}")

    @property
    def place(self) -> Place:
        return self.fold, self.repeat


@dataclass(frozen=True, kw_only=True)
class TrialEnd(JournalEntry):
    """The end of a trial: which of its evaluations count. It replaces any earlier end."""

    number: int
    evaluations: list[list[int]]  # The fold and repeat of each.
    is_mean: bool = False  # Whether it was to have several, even if it ended after one.
    is_pruned: bool = False  # Whether the pruner spared it the remaining ones.
    ended: str | None = None  # In ISO form.


@dataclass(frozen=True)
class Confirmation(JournalEntry):
    """The finalists of a scan, best first, as the columns of a table.

    One that failed or diverged has NaN as its mean, and comes last.
    """

    metric: str
    numbers: list[int]
    mean: list[float]
    low: list[float]
    high: list[float]
    evaluations: list[int]
    tied: list[bool]
    splits: list[int] = field(default_factory=list)  # Which distinct split each round ran on.
    overlap: float = 0.0  # The splits' validation rows for each training row.

    def __post_init__(self) -> None:
        columns = (self.mean, self.low, self.high, self.evaluations, self.tied)
        if any(len(column) != len(self.numbers) for column in columns):
            raise ValueError("its lists differ in length")

    @property
    def ranking(self) -> list[int]:
        """The numbers of the finalists that can win."""
        pairs = zip(self.numbers, self.mean, strict=True)
        return [number for number, mean in pairs if math.isfinite(mean)]


@dataclass(frozen=True)
class ModelsRemoved(JournalEntry):
    """Files in models/ that were deleted on purpose."""

    models: list[str]
    keep_models: int


KINDS: dict[str, type[JournalEntry]] = {
    "session": Session,
    "sample": Sample,
    "state": MutatedGlobals,
    "files": FilesUsed,
    "started": TrialStart,
    "evaluation": EvaluationRecord,
    "finished": TrialEnd,
    "confirmation": Confirmation,
    "removed": ModelsRemoved,
}
_NAMES = {kind: name for name, kind in KINDS.items()}
_Record = TypeVar("_Record", bound=Header | JournalEntry)


def to_json(record: Header | JournalEntry) -> dict[str, Any]:
    content: dict[str, Any] = {} if isinstance(record, Header) else {"kind": _NAMES[type(record)]}
    for name, value in vars(record).items():
        is_mapping = isinstance(value, dict)
        content[name] = {k: encode(v) for k, v in value.items()} if is_mapping else encode(value)
    return content


def from_json(kind: type[_Record], content: dict[str, Any]) -> _Record:
    """Raises ValueError, naming the field, if `content` is no such record."""
    arguments: dict[str, Any] = {}
    for spec in fields(kind):  # type: ignore[arg-type]
        if spec.name not in content:
            if spec.metadata or (spec.default is MISSING and spec.default_factory is MISSING):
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
    if origin is Literal:
        return value in arguments
    if origin in (Union, UnionType):
        return any(_is_a(value, choice) for choice in arguments)
    if origin in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, origin) and all(_is_a(item, arguments[-1]) for item in items)
    if annotation is float:
        return isinstance(value, int | float)
    return annotation is Any or isinstance(value, annotation)
