"""The parameters that a model function never read, and that so cannot explain a score."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol


class Reader(Protocol):
    """A stored trial, or its row in the explorer."""

    @property
    def status(self) -> str: ...
    @property
    def params(self) -> Mapping[str, Any]: ...
    @property
    def unread(self) -> list[str]: ...


def never_read(trials: Iterable[Reader]) -> set[str]:
    """A trial that did not complete may have ended before it got to one, so it cannot show that."""
    scored = [trial for trial in trials if trial.status in ("completed", "pruned")]
    read = {name for trial in scored for name in trial.params if name not in trial.unread}
    return {name for trial in scored if trial.status == "completed" for name in trial.unread} - read
