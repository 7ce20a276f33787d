"""Everything that a trial's result depends on, and how a stored run differs in it."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

import numpy as np

from tpu_magic import storage
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform, notify
from tpu_magic.data.kinds import is_stream
from tpu_magic.data.splits import ScanData
from tpu_magic.identity import parts
from tpu_magic.identity.digester import Digester
from tpu_magic.identity.fingerprint import key_from, walk_of
from tpu_magic.identity.parts import Digests, Kind, Part, in_words
from tpu_magic.identity.places import Places, files_among
from tpu_magic.identity.provenance import PLAIN
from tpu_magic.identity.walk import Walk

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass
class Comparison:
    """The parts in which a stored run differs."""

    changed: list[Part] = field(default_factory=list)  # Any of these starts a new run.
    ignored: list[Part] = field(default_factory=list)  # By `ignore_changes`.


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
        self.model, self.places = model, Places()
        self.ignores_all, self.ignored_names = _checked(ignore_changes)
        named = {Part(Kind.DATA, name): value for name, value in data.named().items()}
        self._streams = {part: value for part, value in named.items() if is_stream(value)}
        values = [value for listed in (params or {}).values() for value in listed]
        self._texts = [value for value in values if type(value) is str]
        code, choices = self._walk_code()
        tables = {part: value for part, value in named.items() if part not in self._streams}
        of_tables = Walk(tables, self.places)
        of_values = [
            (one, walk_of(one)) for one in values if not isinstance(one, (*PLAIN, np.generic))
        ]
        walks = [code, of_tables, *choices.values(), *(walk for _, walk in of_values)]

        self.changeable = _digests(code, choices)  # Those that trials may change.
        self.keys = [(value, key_from(walk)) for value, walk in of_values]
        self.digests = of_tables.digests | self.changeable
        self.digests |= {Part(Kind.OPTION, name): repr(value) for name, value in settings.items()}
        lists = [self._texts, *(items for walk in walks for items in walk.lists)]
        self.files = sorted({path for items in lists for path in files_among(items)})
        # A table of paths is the same data under another home or temporary folder.
        self.aliases: dict[Part, str] = {}
        if any(map(files_among, of_tables.lists)):
            self.aliases = {part: Digester(self.places).of(one) for part, one in tables.items()}
        # The user's classes and functions, which a saved model may name.
        self.definitions = {n: one for walk in walks[::-1] for n, one in walk.definitions.items()}
        self.comparison = Comparison()  # With the run that is chosen.
        self._unseen = [part for walk in walks for part in walk.unseen]
        self._arrays = {
            part for part, one in code.values.items() if hasattr(type(one), "__array__")
        }

    @property
    def ignored(self) -> list[str]:
        """What has changed since the chosen run began, and was let through."""
        ignored = self.comparison.ignored
        if any(part.kind is Kind.VERSION for part in ignored):
            ignored = [part for part in ignored if part.kind is Kind.VERSION]
        return list(dict.fromkeys(p.name if p.kind in parts.NAMEABLE else str(p) for p in ignored))

    def changeable_now(self) -> dict[Part, str]:
        return _digests(*self._walk_code())

    def compare(self, history: Sequence[Digests], files: Iterable[Part] = ()) -> Comparison:
        """`history` is that of a run, and `files` are those of its files that have changed."""
        known = {p: d for p, d in self.aliases.items() if d in parts.accepted(p, history)}
        differing = parts.differing(self.digests | known | versions(), history)
        is_upgrade = any(part.kind is Kind.VERSION for part in differing)
        found = Comparison()
        for part in (*differing, *files):
            # Another version digests these in another way, or not at all.
            is_unknown = is_upgrade and (part in self._streams or part.kind is Kind.INDEX)
            is_ignored = self._ignores(part) or (self.ignores_all and is_unknown)
            (found.ignored if is_ignored else found.changed).append(part)
        return found

    def is_data(self, part: Part) -> bool:
        """Whether it is the scan's data, or a variable that holds an array."""
        return part.kind in (Kind.DATA, Kind.INDEX) or part in self._arrays

    def is_stream(self, part: Part) -> bool:
        return part in self._streams

    def say_blind_spots(self) -> None:
        """For a scan that reuses trials: what it let through, and what it could not check."""
        if ignored := self.comparison.ignored:
            upgrades = [part for part in ignored if part.kind is Kind.VERSION]
            inform(f"Going on in spite of a change in {in_words(upgrades or ignored)}, as asked.")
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

    def _walk_code(self) -> tuple[Walk, dict[Part, Walk]]:
        """The code's walk, and one for each text of `params` by which it looks something up."""
        code = Walk({parts.MODEL: self.model} | self._streams, self.places)
        named = {text: [one.value for one in code.named_by(text)] for text in self._texts}
        return code, {Part(Kind.CHOICE, text): walk_of(one) for text, one in named.items() if one}

    def _ignores(self, part: Part) -> bool:
        is_code = part.kind in (Kind.CODE, Kind.VERSION, *parts.VARIABLES)
        return is_code if self.ignores_all else part.is_within(self.ignored_names)


def versions(python: str = PYTHON, format_: int = storage.FORMAT) -> dict[Part, str]:
    return {Part(Kind.VERSION, "Python"): python, Part(Kind.VERSION, "tpu_magic"): str(format_)}


def history_of(header: storage.Header, later: Iterable[Mapping[str, str]] = ()) -> list[Digests]:
    """The digests that a run began with, and then those that it has come to accept."""
    first = parts.from_stored(header.identity) | versions(header.python, header.format)
    return [first, *map(parts.from_stored, later)]


def _digests(code: Walk, choices: Mapping[Part, Walk]) -> dict[Part, str]:
    return code.digests | {part: key_from(walk) for part, walk in choices.items()}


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
