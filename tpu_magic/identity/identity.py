"""Everything that a trial's result depends on, and how a stored run differs in it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform, notify
from tpu_magic.data.kinds import is_stream
from tpu_magic.data.splits import ScanData
from tpu_magic.identity import first_release, parts
from tpu_magic.identity.fingerprint import (
    digest_as_it_is,
    digest_of,
    digest_of_data,
    remember_change,
)
from tpu_magic.identity.parts import ABSENT, in_words, is_within, variable_in
from tpu_magic.identity.survey import Survey, Values, is_plain_data, survey
from tpu_magic.storage import Header, MutatedGlobals, RunWriter

# What a counter, a best score or a table of results starts from.
_BLANK = {ABSENT, *map(digest_of_data, (None, 0, 0.0, math.inf, -math.inf, [], {}, set()))}


@dataclass
class Comparison:
    """The parts in which a stored run differs."""

    changed: list[str] = field(default_factory=list)  # Any of these starts a new run.
    ignored: list[str] = field(default_factory=list)  # By `ignore_changes`.
    tallies: list[str] = field(default_factory=list)  # Variables that the code itself fills.
    weights: list[str] = field(default_factory=list)


class Identity:
    """A digest of the code, the data, the settings and each variable that the code reads."""

    def __init__(
        self,
        model: Callable[..., Any],
        data: ScanData,
        settings: Mapping[str, Any],
        ignore_changes: Any = (),
        params: Values | None = None,
    ) -> None:
        self.model = model
        self.ignores_all, self.ignored_names = _checked(ignore_changes)
        named = {parts.DATA + name: value for name, value in data.named().items()}
        streams = {name: value for name, value in named.items() if is_stream(value)}
        self._code, self._values = {parts.MODEL: model} | streams, params or {}
        self._survey = survey(self._code, self._values, weights=True)
        self._keys = [
            (value, digest_of(value))
            for values in self._values.values()
            for value in values
            if not is_plain_data(value)
        ]
        self._fixed = {n: digest_of_data(value) for n, value in named.items() if n not in streams}
        self._fixed |= {name: repr(value) for name, value in settings.items()}
        # The user's classes and functions, which a saved model may name.
        self.definitions = self._survey.definitions
        self.comparison = Comparison()  # With the run that is chosen.

    @property
    def ignored(self) -> list[str]:
        """What has changed since the chosen run began, and was let through."""
        return list(dict.fromkeys(variable_in(part) or part for part in self.comparison.ignored))

    def parts(self, header: Header | None = None) -> dict[str, str]:
        """As a new run stores them, or the run with this header."""
        return self._survey_for(header).original() | self._fixed

    def compare(self, header: Header, later: Sequence[Mapping[str, str]] = ()) -> Comparison:
        """`later` holds what the run's journal has added to its header."""
        surveyed, mine = self._survey_for(header), self.parts(header)
        as_they_are = parts.differing(surveyed.digests | self._fixed, header.identity, later)
        read = self._survey.digests
        written = [variable_in(name) for name in surveyed.changed]
        found = Comparison()
        for name in parts.differing(mine, header.identity, later):
            if name not in as_they_are or (name in surveyed.changed and name not in read):
                continue
            is_blank = not _BLANK.isdisjoint(
                each.get(name, ABSENT) for each in (mine, header.identity)
            )
            if name.startswith("`") and is_blank and is_within(variable_in(name), written):
                found.tallies.append(name)
            elif self._ignores(name):
                found.ignored.append(name)
            else:
                (found.weights if name.startswith(parts.WEIGHTS) else found.changed).append(name)
        return found

    def is_data(self, part: str) -> bool:
        """Whether it is the scan's data, or a variable that holds an array."""
        kind = type(self._survey.owners.get(part))
        return parts.DATA in part or (hasattr(kind, "__array__") and hasattr(kind, "__len__"))

    def record_new_parts(self, writer: RunWriter) -> None:
        """Store the parts that the run has not met, so that a later edit of them is noticed."""
        header, later = writer.run.header, writer.run.mutated_globals
        new = {
            name: digest
            for name, digest in self.parts(header).items()
            if name.startswith(parts.OPTIONAL)
            and all(stored.get(name, ABSENT) == ABSENT for stored in (header.identity, *later))
        }
        if new:
            writer.add(MutatedGlobals(new))

    def record_mutated_globals(self, writer: RunWriter) -> None:
        """Store what the trials have changed, such as a counter, so that it starts no new run."""
        for value, key in self._keys:
            remember_change("", value, key, digest_as_it_is(value))
        after = survey(self._code, self._values, weights=False)
        changed = self._survey.remember_changes(after)
        if first_release.started(writer.run.header):
            changed = self._first_survey.remember_changes(first_release.survey(self._code, after))
        if changed:
            with suppress(TpuMagicError):  # The disk is full, and the scan has its own error.
                writer.add(MutatedGlobals(changed))

    def say_blind_spots(self, header: Header) -> None:
        """For a scan that reuses trials: what it could not check, and what it let through."""
        found = self.comparison
        if found.weights:
            notify(
                f"{_sentence(found.weights)} are not those that the earlier trials started from. "
                "If they are random, call `keras.utils.set_random_seed` before you make them. If "
                "you have loaded or trained others, pass `fresh=True`."
            )
        if found.ignored:
            inform(f"Going on in spite of a change in {in_words(found.ignored)}, as asked.")
        missed = [
            name
            for name in header.identity
            if parts.GRAIN + name in self._survey.digests.keys() - header.identity.keys()
        ]
        if first_release.started(header):
            missed += first_release.overlooked(self._code, self._values)
        if missed := self._not_ignored(missed):
            inform(
                "An earlier tpu_magic started this run, and did not look into "
                f"{in_words(missed)}. After an edit there, pass `fresh=True`."
            )
        if unseen := self._not_ignored([*self._survey.unseen, *found.tallies]):
            inform(
                f"The reused trials could not be checked against {in_words(unseen)}. After a "
                "change there, pass `fresh=True`."
            )

    def say_unknown_names(self, headers: Sequence[Header]) -> None:
        """A slip in `ignore_changes` would otherwise show only as a run that starts over."""
        names = {*self._survey.digests, *self._survey.changed}
        names.update(*(header.identity for header in headers))
        known = sorted(filter(None, {*map(variable_in, names), *self._values}))
        for name in self.ignored_names:
            if not any(is_within(each, [name]) for each in known):
                nearest = get_close_matches(name, known, n=1)
                hint = f"Did you mean {nearest[0]!r}?" if nearest else "It has no effect."
                notify(f"`ignore_changes` names {name!r}, which the scan does not read. {hint}")

    def _survey_for(self, header: Header | None) -> Survey:
        return self._first_survey if header and first_release.started(header) else self._survey

    @cached_property
    def _first_survey(self) -> Survey:
        return first_release.survey(self._code, self._survey)

    def _ignores(self, part: str) -> bool:
        name = variable_in(part)
        if self.ignores_all:
            return name is not None or parts.MODEL in part
        return is_within(name, self.ignored_names)

    def _not_ignored(self, found: list[str]) -> list[str]:
        return [part for part in found if not self._ignores(part)]


def _checked(ignore_changes: Any) -> tuple[bool, list[str]]:
    """Whether every change of code and variables is ignored, and else which."""
    if ignore_changes is None or isinstance(ignore_changes, bool):
        return bool(ignore_changes), []
    names = [ignore_changes] if isinstance(ignore_changes, str) else ignore_changes
    if not isinstance(names, list | tuple | set | frozenset) or not all(
        isinstance(name, str) and all(map(str.isidentifier, name.split("."))) for name in names
    ):
        raise TpuMagicError(
            f"`ignore_changes` is {ignore_changes!r:.60}. Pass the names of variables as text, "
            "such as `['logdir']`, or `True` for any change of code or variables."
        )
    return False, sorted(names)


def _sentence(found: list[str]) -> str:
    words = in_words(found)
    return words[0].upper() + words[1:]
