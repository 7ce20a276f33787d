"""Finding the run that a scan goes on with, or starting a new one and saying why."""

import inspect
import re
import secrets
import sys
import textwrap
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tpu_magic import storage
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform, notify
from tpu_magic.identity import first_release, parts
from tpu_magic.identity.identity import Identity
from tpu_magic.storage import Header, StoredRun
from tpu_magic.storage.drive import warn_if_ephemeral

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# Only variables and streams can have been changed by the trials themselves.
_CHANGEABLE = ("`", parts.DATA, *parts.OPTIONAL)


class _Candidate:
    """A stored run, compared with this scan. Its journal is read only if it could match."""

    def __init__(self, path: Path, identity: Identity) -> None:
        self.path, self.header = path, storage.read_header(path)
        self.comparison = identity.compare(self.header)
        if all(part.startswith(_CHANGEABLE) for part in self.comparison.changed):
            self.comparison = identity.compare(self.header, self.run.mutated_globals)
        mine = identity.parts(self.header)
        self.changed = parts.essential(self.comparison.changed, mine, self.header.identity)

    @cached_property
    def run(self) -> StoredRun:
        return storage.read_run(self.path)

    @property
    def replaces_older_runs(self) -> bool:
        """Whether `fresh=True` started it, or may have."""
        return parts.FRESH in self.header.identity or first_release.started(self.header)

    @property
    def is_unfinished(self) -> bool:
        try:
            session = self.run.session
        except TpuMagicError:  # It is damaged, and nothing here needs it.
            return False
        return session is not None and 0 < len(self.run.trials) < session.planned


def choose_run(
    experiment: Path, name: str, identity: Identity, seed: int | None, fresh: bool
) -> Path:
    """The run of this code and data, or else a new one."""
    paths = storage.runs_of(experiment)
    candidates = [] if fresh else _candidates(paths, identity)
    identity.say_unknown_names([candidate.header for candidate in candidates])
    if chosen := _best_match(candidates, identity):
        path, identity.comparison = chosen.path, chosen.comparison
    else:
        nearest = min(candidates, key=lambda each: len(each.changed), default=None)
        path = storage.create_run(experiment, _header(name, identity, seed, fresh, nearest))
        if nearest is not None:
            _say_why(path, nearest, identity)
        elif paths:
            inform(f"Starting {path.name} beside {paths[0].name} in {experiment}, afresh.")
    warn_if_ephemeral(path)
    return path


def say_if_device_differs(run: StoredRun, device: str) -> None:
    """For a scan that adds trials to stored ones. `device` is such as "8 TPU devices"."""
    earlier = "" if run.session is None else run.session.device
    before, now = (re.search(r"\b[CGT]PU\b", text) for text in (earlier, device))
    if before and now and before[0] != now[0]:
        notify(
            f"This run was on {earlier} and goes on with {device}. They round differently, so "
            "close scores of old and new trials cannot be told apart. Pass `fresh=True` to score "
            "them all here."
        )


def _candidates(paths: list[Path], identity: Identity) -> list[_Candidate]:
    """Newest first, up to the one that makes the older ones needless."""
    found = []
    for path in paths:
        found.append(candidate := _Candidate(path, identity))
        is_last = candidate.replaces_older_runs or not identity.ignored_names
        is_exact = not candidate.comparison.ignored
        if not candidate.changed and (is_exact if identity.ignores_all else is_last):
            break
    return found


def _best_match(candidates: list[_Candidate], identity: Identity) -> _Candidate | None:
    matches = [candidate for candidate in candidates if not candidate.changed]
    if identity.ignores_all:  # Every run matches, so the number of trials says nothing.
        return min(matches, key=lambda each: bool(each.comparison.ignored), default=None)
    # A name is often ignored only after it has started a run by accident.
    return max(matches, key=lambda each: len(each.run.trials), default=None)


def _header(
    name: str, identity: Identity, seed: int | None, fresh: bool, nearest: _Candidate | None
) -> Header:
    if seed is None:
        # The same seed gives the same split, so that scores can be compared across an edit.
        inherits = nearest is not None and "the seed" not in nearest.changed
        seed = nearest.header.seed if nearest and inherits else secrets.randbits(32)
    return Header(
        format=storage.FORMAT,
        experiment_name=name,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        seed=seed,
        identity=identity.parts() | ({parts.FRESH: "True"} if fresh else {}),
        python=_PYTHON,
        rules=storage.RULES,
        shuffles_folds=True,
        source=_source_of(identity.model),
    )


def _source_of(model: Any) -> str | None:
    """For people to read. None where Python has kept no text, as after `exec`."""
    while isinstance(model, partial):
        model = model.func
    # Python cannot find a class of a notebook, though it finds the methods.
    function = model if inspect.isroutine(model) else type(model).__call__
    try:
        return textwrap.dedent(inspect.getsource(function))
    except (OSError, TypeError, SyntaxError):
        return None


def _say_why(path: Path, nearest: _Candidate, identity: Identity) -> None:
    changed, old = nearest.changed, nearest.path.name
    is_upgrade = nearest.header.python != _PYTHON
    what = parts.in_words(changed)
    if is_upgrade:
        what = f"Python (from {nearest.header.python} to {_PYTHON})"
    names = list(dict.fromkeys(map(parts.variable_in, changed)))
    data = [part for part in changed if parts.DATA in part]
    others = [part for part in changed if part not in data and not parts.variable_in(part)]
    advice = ""
    if not others and not is_upgrade:
        if any(map(identity.is_data, changed)):
            advice = " If your cells split or shuffle the data at random, give that a seed."
        if not data:
            advice += f" If no score depends on it, `ignore_changes={names}` goes on with {old}."
    elif not data and all(parts.MODEL in part for part in others):
        advice = (
            f" If no score depends on it, delete {path.name} and pass `ignore_changes=True` to "
            f"go on with {old}."
        )
    # An edit is everyday work. Leaving a run half done, with the same code, is seldom meant.
    say = notify if not others and nearest.is_unfinished else inform
    say(f"Starting {path.name} beside {old} in {path.parent}: {what} changed.{advice}")
