"""The parameters that a model function never read, and that so cannot explain a score."""

from collections.abc import Iterable

from tpu_magic.storage.trials import TrialRecord


def never_read(trials: Iterable[TrialRecord]) -> set[str]:
    """A trial that did not complete may have ended before it got to one, so it cannot show that."""
    scored = [trial for trial in trials if trial.status in ("completed", "pruned")]
    read = {name for trial in scored for name in trial.params if name not in trial.unread}
    return {name for trial in scored if trial.status == "completed" for name in trial.unread} - read
