"""Everything that a trial's result depends on: comparing it with a stored run, and recording it."""

import importlib.metadata
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from difflib import get_close_matches
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from tpu_magic import storage
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform, notify
from tpu_magic.common.process import process_state
from tpu_magic.data.arrays import is_stream
from tpu_magic.data.splits import ScanData
from tpu_magic.identity import file_access, parts
from tpu_magic.identity.file_access import Access, Accesses, RunFiles
from tpu_magic.identity.fingerprint import Digester, Walk, hash_of, key_from, origins, walk_of
from tpu_magic.identity.parts import ABSENT, Digests, Kind, Part, in_words
from tpu_magic.identity.places import Places, files_among
from tpu_magic.identity.reach import PLAIN
from tpu_magic.storage import MutatedGlobals, RunWriter, StoredRun

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class Comparison(NamedTuple):
    """The parts in which a stored run differs."""

    changed: list[Part]  # Any of these starts a new run.
    ignored: list[Part]  # By `ignore_changes`.


class Identity:
    """A digest of the code, the data, the options and each variable that the code reads.

    `Identity(model, data, {"the seed": 0}).compare(history).changed` is empty if a run with that
    history holds trials of this very scan, as far as can be told without its files.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        data: ScanData,
        settings: Mapping[str, Any],
        ignore_changes: object = (),
        params: Mapping[str, Iterable[Any]] | None = None,
    ) -> None:
        self.places = Places()
        self.ignores_all, self.ignored_names = _checked(ignore_changes)
        named = {Part(Kind.DATA, name): value for name, value in data.named().items()}
        self.streams = {part: value for part, value in named.items() if is_stream(value)}
        tables = {part: value for part, value in named.items() if part not in self.streams}
        values = [value for listed in (params or {}).values() for value in listed]
        texts = [value for value in values if type(value) is str]
        objects = [value for value in values if not isinstance(value, (*PLAIN, np.generic))]

        self.walk_code = partial(Walk, {parts.MODEL: model} | self.streams, self.places, texts)
        code, of_tables = self.walk_code(), Walk(tables, self.places)
        of_objects = [walk_of(value) for value in objects]
        walks = [code, of_tables, *of_objects]

        self.changeable = code.digests  # Those that trials may change.
        self.keys = list(zip(objects, map(key_from, of_objects), strict=True))
        self.digests = of_tables.digests | code.digests | _packages_of(walks)
        self.digests |= {Part(Kind.OPTION, name): repr(value) for name, value in settings.items()}
        lists = [texts, *(items for walk in walks for items in walk.lists)]
        self.files = sorted({path for items in lists for path in files_among(items)})
        # A table of paths is the same data under another home or temporary folder.
        self.aliases: dict[Part, str] = {}
        if any(map(files_among, of_tables.lists)):
            self.aliases = {part: Digester(self.places).of(one) for part, one in tables.items()}
        # The user's classes and functions, which a saved model may name.
        self.definitions = {n: one for walk in walks[::-1] for n, one in walk.definitions.items()}
        self.let_through: list[Part] = []  # What `ignore_changes` excuses in the chosen run.
        self._unseen = [part for walk in walks for part in walk.unseen]

    @property
    def ignored(self) -> list[str]:
        """The names of what was let through, for the session's record."""
        ignored = parts.essential(self.let_through)
        return list(dict.fromkeys(p.name if p.kind in parts.NAMEABLE else str(p) for p in ignored))

    def compare(self, history: Sequence[Digests], files: Iterable[Part] = ()) -> Comparison:
        """`history` is that of a run, and `files` are those of its files that have changed."""
        known = {p: d for p, d in self.aliases.items() if d in parts.accepted(p, history)}
        differing = parts.differing(self.digests | known | versions(), history)
        excuses_data = self.ignores_all and parts.is_upgrade(differing)
        found = Comparison([], [])
        for part in (*differing, *files):
            # Another version digests these in another way, or not at all.
            is_unknown = excuses_data and (part in self.streams or part.kind is Kind.INDEX)
            (found.ignored if is_unknown or self._ignores(part) else found.changed).append(part)
        return found

    def say_blind_spots(self) -> None:
        """For a scan that reuses trials: what it let through, and what it could not check."""
        if ignored := parts.essential(self.let_through):
            inform(f"Going on in spite of a change in {in_words(ignored)}, as asked.")
        if unseen := [part for part in self._unseen if not self._ignores(part)]:
            inform(
                f"The reused trials could not be checked against all of {in_words(unseen)}. After "
                "a change there, pass `fresh=True`."
            )

    def say_unknown_names(self, histories: Iterable[Sequence[Digests]]) -> None:
        """A slip in `ignore_changes` would otherwise show only as a run that starts over."""
        known = {*self.digests, *(part for one in histories for each in one for part in each)}
        names = sorted(part.name for part in known if part.kind in parts.VARIABLES)
        for name in self.ignored_names:
            is_file = "/" in name or os.path.exists(name)
            if not is_file and not any(part.is_within([name]) for part in known):
                nearest = get_close_matches(name, names, n=1)
                hint = f"Did you mean {nearest[0]!r}?" if nearest else "It has no effect."
                notify(f"`ignore_changes` names {name!r}, which the scan does not read. {hint}")

    def _ignores(self, part: Part) -> bool:
        return part.kind in parts.CODE if self.ignores_all else part.is_within(self.ignored_names)


def versions(python: str = PYTHON, format_: int = storage.FORMAT) -> dict[Part, str]:
    return {Part(Kind.VERSION, "Python"): python, Part(Kind.VERSION, "tpu_magic"): str(format_)}


def history_of(run: StoredRun) -> list[Digests]:
    """The digests that a run began with, and then those that it has come to accept."""
    header = run.header
    first = parts.from_stored(header.identity) | versions(header.python, header.format)
    return [first, *map(parts.from_stored, run.mutated_globals), *left_by_trials(run)]


def left_by_trials(run: StoredRun) -> list[Digests]:
    """The digests of what the run's scans in this process changed. Those values die with it."""
    return process_state().setdefault("digests after trials", {}).setdefault(repr(run.header), [])


def _packages_of(walks: Iterable[Walk]) -> dict[Part, str]:
    """A digest of the code of each used package that was installed from a folder or a repository.

    Such code changes without a new version. Releases do not count, because each new hosted machine
    may have later ones.
    """
    used = {name.partition(".")[0] for walk in walks for name in walk.modules} - {"tpu_magic"}
    sources: dict[str, set[tuple[str, str]]] = {}
    for installed in importlib.metadata.distributions():
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        # Conda builds its releases from folders.
        is_conda = origin and "conda" in str(installed.read_text("INSTALLER"))
        if origin.keys() & {"dir_info", "vcs_info"} and not is_conda:
            for file in installed.files or ():
                package = file.parts[0].removesuffix(".py")
                if package in used and file.suffix == ".py" and file.hash:
                    sources.setdefault(package, set()).add((str(file), file.hash.value))
    return {Part(Kind.PACKAGE, name): hash_of(sorted(files)) for name, files in sources.items()}


def _checked(ignore_changes: object) -> tuple[bool, list[str]]:
    """Whether every change of code and variables is ignored, and else which."""
    if ignore_changes is None or isinstance(ignore_changes, bool):
        return bool(ignore_changes), []
    names = [ignore_changes] if isinstance(ignore_changes, str) else ignore_changes
    if not isinstance(names, list | tuple | set | frozenset) or not all(
        isinstance(name, str) and (name.isidentifier() or {".", "/"} & set(name)) for name in names
    ):
        raise TpuMagicError(
            f"`ignore_changes` is {ignore_changes!r:.60}. Pass the names of variables or files as "
            "text, such as `['logdir']`, or `True` for any change of code or variables."
        )
    return False, sorted(names)


class Recorder(ExitStack):
    """A context for the whole of a scan. It writes, so only the loop's thread may call it.

    It stores the files that evaluations read. It also has the run accept what trials leave in the
    variables, so that a counter which they raise starts no new run, here or after a restart.
    """

    def __init__(self, identity: Identity, writer: RunWriter, *, has_workers: bool) -> None:
        super().__init__()
        self.identity, self._writer, self._has_workers = identity, writer, has_workers
        self._files = RunFiles(writer.run, identity.places)
        # A run that a new version takes over starts anew. Any other ignored change stays a change.
        self._takes_over = parts.is_upgrade(identity.let_through)
        # An earlier scan of this kernel changed these, so a restart will give them other values.
        earlier = identity.changeable.items() & origins().keys()
        self._origins = {part: origins()[part, digest] for part, digest in earlier}
        self._awaits_result = bool(self._origins)

    def __enter__(self) -> Self:
        identity = self.identity
        if self._takes_over:
            gone = dict.fromkeys(identity.let_through, ABSENT)
            self._accept(gone | identity.digests | versions())
        self._accept(identity.aliases)
        self._save_files(Accesses((Access.READ, path) for path in identity.files))
        self._log = self.enter_context(file_access.listening(to_workers=self._has_workers))
        self.callback(self._end)
        return self

    def save_files(self) -> None:
        """Call it before anything is stored that rests on the files read so far."""
        self._save_files(self._log.take())

    def save(self) -> None:
        """Call it before an evaluation's result is stored."""
        self.save_files()
        if self._awaits_result:  # Now it shows what trials change, and a kill may come any time.
            self._awaits_result = False
            self._accept_origins(self._changes())

    def _end(self) -> None:
        identity, changes = self.identity, self._changes()
        for part, digest in changes.items():
            origins()[part, digest] = self._origins.get(part, identity.changeable.get(part, ABSENT))
        for value, key in identity.keys:
            origins()[id(value), key_from(walk_of(value))] = origins().get((id(value), key), key)
        left_by_trials(self._writer.run).append(changes)
        with suppress(TpuMagicError):  # A full disk has given the scan its own error.
            self.save_files()
            self._accept_origins(changes)

    def _changes(self) -> Digests:
        before, now = self.identity.changeable, self.identity.walk_code().digests
        left_out = () if self._takes_over else self.identity.let_through
        changed = set(parts.differing(now, [before])).difference(left_out)
        return {part: now.get(part, ABSENT) for part in changed}

    def _accept_origins(self, changes: Digests) -> None:
        """Only where these trials change it too. Otherwise the earlier scan has set an input."""
        self._accept({part: digest for part, digest in self._origins.items() if part in changes})

    def _accept(self, digests: Digests) -> None:
        history = history_of(self._writer.run)
        if new := {p: d for p, d in digests.items() if d not in parts.accepted(p, history)}:
            self._writer.add(MutatedGlobals(parts.to_stored(new)))

    def _save_files(self, accesses: Accesses) -> None:
        if accesses and (record := self._files.add(accesses)):
            self._writer.add(record)
