"""Finding the run that a scan goes on with, or starting a new one and saying why."""

import inspect
import re
import secrets
import textwrap
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from tpu_magic import storage
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform, notify
from tpu_magic.identity import parts
from tpu_magic.identity.files import RunFiles
from tpu_magic.identity.identity import PYTHON, Identity, history_of, versions
from tpu_magic.identity.parts import Kind
from tpu_magic.identity.places import Places
from tpu_magic.identity.recording import unsaved
from tpu_magic.storage import Header, StoredRun
from tpu_magic.storage.drive import warn_if_ephemeral

_MOST_NAMES = 10  # In the advice to ignore them. A folder may have thousands of changed files.


class _Candidate:
    """A stored run, compared with this scan. Its files are read only if all else matches."""

    def __init__(self, path: Path, identity: Identity) -> None:
        self.path, self.header = path, storage.read_header(path)
        self.run = StoredRun(path, self.header)
        try:
            self.run = storage.read_run(path)
        except TpuMagicError:  # It is damaged, which matters only if it could be this scan's.
            changed = identity.compare(history_of(self.header)).changed
            if all(part.kind in parts.VARIABLES for part in changed):
                raise
        self.history = history_of(self.header, [*self.run.mutated_globals, *unsaved(path)])
        self.comparison = identity.compare(self.history)
        if not self.comparison.changed:
            files = RunFiles(self.run, identity.places).changed()
            self.comparison = identity.compare(self.history, files)
        mine = identity.digests | versions()
        self.changed = parts.essential(self.comparison.changed, mine, self.history[0])

    @property
    def matches(self) -> bool:
        return self.header.is_resumable and not self.comparison.changed

    @property
    def is_unfinished(self) -> bool:
        session = self.run.session
        return session is not None and 0 < len(self.run.trials) < session.planned


def choose_run(
    experiment: Path, name: str, identity: Identity, seed: int | None, fresh: bool, source: Any
) -> Path:
    """The run of this code and data, or else a new one, which keeps the text of `source`."""
    paths = storage.runs_of(experiment)
    candidates = [] if fresh else _candidates(paths, identity)
    identity.say_unknown_names(candidate.history for candidate in candidates)
    if chosen := _best_match(candidates, identity):
        path, identity.comparison = chosen.path, chosen.comparison
    else:
        nearest = min(candidates, key=lambda each: len(each.changed), default=None)
        header = _header(name, identity, seed, fresh, nearest)
        path = storage.create_run(experiment, replace(header, source=_source_of(source)))
        if nearest is not None:
            _say_why(path, nearest, identity)
        elif paths:
            inform(f"Starting {path.name} beside {paths[0].name} in {experiment}, afresh.")
    warn_if_ephemeral(path)
    return path


def changes_between(before: StoredRun, run: StoredRun) -> str:
    """In words, how `run` differs from `before`."""
    history, (first,) = history_of(before.header, before.mutated_globals), history_of(run.header)
    changed = parts.essential(parts.differing(first, history), first, history[0])
    changed += RunFiles(run, Places()).differences(RunFiles(before, Places()))
    return parts.in_words(changed) or "nothing"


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
        is_last = parts.FRESH in candidate.history[0] or not identity.ignored_names
        is_exact = not candidate.comparison.ignored
        if candidate.matches and (is_exact if identity.ignores_all else is_last):
            break
    return found


def _best_match(candidates: list[_Candidate], identity: Identity) -> _Candidate | None:
    matches = [candidate for candidate in candidates if candidate.matches]
    if identity.ignores_all:  # Every run matches, so the number of trials says nothing.
        return min(matches, key=lambda each: bool(each.comparison.ignored), default=None)
    # A name is often ignored only after it has started a run by accident.
    return max(matches, key=lambda each: len(each.run.trials), default=None)


def _header(
    name: str, identity: Identity, seed: int | None, fresh: bool, nearest: _Candidate | None
) -> Header:
    if seed is None:
        # The same seed gives the same split, so that scores can be compared across an edit.
        inherits = nearest is not None and parts.SEED not in nearest.changed
        seed = nearest.header.seed if nearest and inherits else secrets.randbits(32)
    return Header(
        format=storage.FORMAT,
        experiment_name=name,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        seed=seed,
        identity=parts.to_stored(identity.digests | ({parts.FRESH: "True"} if fresh else {})),
        python=PYTHON,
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
    start = f"Starting {path.name} beside {old} in {path.parent}"
    if not nearest.header.is_resumable:
        inform(f"{start}: an earlier tpu_magic made {old}, which opens but cannot go on.")
        return
    if any(part.kind is Kind.VERSION for part in changed):  # Streams hold code too.
        changed = [part for part in changed if not identity.is_stream(part)]
    kinds, advice = {part.kind for part in changed}, ""
    is_edit = not kinds.isdisjoint({Kind.CODE, Kind.OPTION})
    if not is_edit and any(map(identity.is_data, changed)):
        advice += " If your cells split or shuffle the data at random, give that a seed."
    if not is_edit and Kind.WEIGHTS in kinds:
        advice += " If weights are random, call `keras.utils.set_random_seed` before you make them."
    if kinds <= set(parts.NAMEABLE):
        names = list(dict.fromkeys(part.name for part in changed))
        if len(names) <= _MOST_NAMES:
            advice += f" If no score depends on it, `ignore_changes={names}` goes on with {old}."
    elif kinds <= {Kind.CODE, Kind.VERSION, *parts.VARIABLES}:
        condition = "your code is the same" if Kind.VERSION in kinds else "no score depends on it"
        advice += (
            f" If {condition}, delete {path.name} and pass `ignore_changes=True` to go on with "
            f"{old}."
        )
    # An edit is everyday work. Leaving a run half done, with the same code, is seldom meant.
    say = notify if not is_edit and nearest.is_unfinished else inform
    say(f"{start}: {parts.in_words(changed)} changed.{advice}")
