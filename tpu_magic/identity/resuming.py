"""Finding the run that a scan goes on with, or starting a new one and saying why."""

import inspect
import secrets
import textwrap
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from tpu_magic import storage
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform, notify
from tpu_magic.identity import parts
from tpu_magic.identity.file_access import RunFiles
from tpu_magic.identity.identity import PYTHON, Identity, history_of
from tpu_magic.identity.parts import Kind
from tpu_magic.identity.places import Places
from tpu_magic.storage import Header, Session, StoredRun
from tpu_magic.storage.disk import warn_if_ephemeral

_MOST_NAMES = 10  # In the advice to ignore them. A folder may have thousands of changed files.


class _Candidate:
    """A stored run, compared with this scan. Its files are read only if all else matches."""

    def __init__(self, path: Path, identity: Identity) -> None:
        self.run = StoredRun(path, storage.read_header(path))
        try:
            self.run = storage.read_run(path)
        except TpuMagicError:  # It is damaged, which matters only if it could be this scan's.
            changed = identity.compare(history_of(self.run)).changed
            if all(part.kind in parts.VARIABLES for part in changed):
                raise
        self.history = history_of(self.run)
        changed, self.ignored = identity.compare(self.history)
        if not changed:
            files = RunFiles(self.run, identity.places).changed()
            changed, self.ignored = identity.compare(self.history, files)
        self.matches = self.run.header.is_resumable and not changed
        self.changed = parts.essential(changed)


def choose_run(
    experiment: Path, name: str, identity: Identity, seed: int | None, fresh: bool, source: Any
) -> Path:
    """The run of this code and data, or else a new one, which keeps the text of `source`."""
    paths = storage.runs_of(experiment)
    candidates = [] if fresh else _candidates(paths, identity)
    identity.say_unknown_names(candidate.history for candidate in candidates)
    if chosen := _best_match(candidates, identity):
        identity.let_through = chosen.ignored
        warn_if_ephemeral(chosen.run.path)
        return chosen.run.path
    nearest = min(candidates, key=lambda each: len(each.changed), default=None)
    # The same seed gives the same split, so that scores can be compared across an edit.
    if seed is None and nearest and parts.SEED not in nearest.changed:
        seed = nearest.run.header.seed
    header = Header(
        format=storage.FORMAT,
        experiment_name=name,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        seed=secrets.randbits(32) if seed is None else seed,
        identity=parts.to_stored(identity.digests | ({parts.FRESH: "True"} if fresh else {})),
        python=PYTHON,
        source=_source_of(source),
    )
    path = storage.create_run(experiment, header)
    if nearest is not None:
        _say_why(path, nearest, identity)
    elif paths:
        inform(f"Starting {path.name} beside {paths[0].name} in {experiment}, afresh.")
    warn_if_ephemeral(path)
    return path


def changes_between(before: StoredRun, run: StoredRun) -> str:
    """In words, how `run` differs from `before`."""
    changed = parts.essential(parts.differing(history_of(run)[0], history_of(before)))
    changed += RunFiles(run, Places()).differences(RunFiles(before, Places()))
    return parts.in_words(changed) or "nothing"


def say_if_device_differs(run: StoredRun, session: Session) -> None:
    """For a session that adds trials to stored ones."""
    earlier, kind = run.session, session.device_kind
    if earlier and kind and earlier.device_kind not in (kind, None):
        notify(
            f"This run was on {earlier.device} and goes on with {session.device}. They round "
            "differently, so close scores of old and new trials cannot be told apart. Pass "
            "`fresh=True` to score them all here."
        )


def _candidates(paths: list[Path], identity: Identity) -> list[_Candidate]:
    """Newest first, up to the one that makes the older ones needless."""
    found = []
    for path in paths:
        found.append(candidate := _Candidate(path, identity))
        is_last = parts.FRESH in candidate.history[0] or not identity.ignored_names
        if candidate.matches and (not candidate.ignored if identity.ignores_all else is_last):
            break
    return found


def _best_match(candidates: list[_Candidate], identity: Identity) -> _Candidate | None:
    matches = [candidate for candidate in candidates if candidate.matches]
    if identity.ignores_all:  # Every run matches, so the number of trials says nothing.
        return min(matches, key=lambda each: bool(each.ignored), default=None)
    # A name is often ignored only after it has started a run by accident.
    return max(matches, key=lambda each: len(each.run.trials), default=None)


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
    run, changed, old = nearest.run, nearest.changed, nearest.run.path.name
    start = f"Starting {path.name} beside {old} in {path.parent}"
    if not run.header.is_resumable:
        inform(f"{start}: an earlier tpu_magic made {old}, which opens but cannot go on.")
        return
    if parts.is_upgrade(changed):  # Streams hold code too.
        changed = [part for part in changed if part not in identity.streams]
    kinds, advice = {part.kind for part in changed}, ""
    is_edit = not kinds.isdisjoint({Kind.CODE, Kind.OPTION})
    if not is_edit and kinds & {Kind.DATA, Kind.INDEX, Kind.VARIABLE, Kind.WEIGHTS}:
        advice += (
            " If your cells split data or make weights at random, give that a seed, as with "
            "`keras.utils.set_random_seed`."
        )
    if kinds <= set(parts.NAMEABLE):
        names = list(dict.fromkeys(part.name for part in changed))
        if len(names) <= _MOST_NAMES:
            advice += f" If no score depends on it, `ignore_changes={names}` goes on with {old}."
    elif kinds <= set(parts.CODE):
        condition = "your code is the same" if Kind.VERSION in kinds else "no score depends on it"
        advice += (
            f" If {condition}, delete {path.name} and pass `ignore_changes=True` to go on with "
            f"{old}."
        )
    # An edit is everyday work. Leaving a run half done, with the same code, is seldom meant.
    is_unfinished = run.session is not None and 0 < len(run.trials) < run.session.planned
    say = notify if is_unfinished and not is_edit else inform
    say(f"{start}: {parts.in_words(changed)} changed.{advice}")
