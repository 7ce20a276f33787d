"""The digests of a scan's code, variables, streams and parameter values at one moment."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tpu_magic.identity import layers, parts
from tpu_magic.identity.fingerprint import before_trials, digest_of, remember_change
from tpu_magic.identity.objects import is_keras
from tpu_magic.identity.provenance import PLAIN
from tpu_magic.identity.run_rules import RunRules
from tpu_magic.identity.walker import hash_of
from tpu_magic.upstream import grain_steps

Values = Mapping[str, Iterable[Any]]  # The listed values of each parameter.


@dataclass
class Survey:
    digests: dict[str, str] = field(default_factory=dict)
    owners: dict[str, Any] = field(default_factory=dict)  # The object behind each digest.
    items: dict[str, tuple[Any, str]] = field(default_factory=dict)  # Of tables of settings.
    definitions: dict[str, Any] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)  # Variables that the code writes to.
    unseen: list[str] = field(default_factory=list)

    def add(self, name: str, digest: str, owner: Any) -> None:
        self.digests[name], self.owners[name] = digest, owner

    def original(self) -> dict[str, str]:
        """The digests as they were before any scan of this process changed something."""
        found = {
            name: before_trials(name, self.owners[name], digest)
            if type(self.owners[name]) not in PLAIN or name in self.changed
            else digest  # An equal number is the same object, and need not be the same variable.
            for name, digest in self.digests.items()
        }
        return {name: digest for name, digest in found.items() if digest != parts.ABSENT}

    def remember_changes(self, after: "Survey") -> dict[str, str]:
        """Note what trials have done between the two, and give the digests that they changed."""
        for name, (owner, digest) in after.items.items():
            before = self.items.get(name, (owner, parts.ABSENT))
            remember_change(name, owner, before_trials(name, *before), digest)
        original, changed = self.original(), {}
        for name in self.digests | after.digests:
            digest = after.digests.get(name, parts.ABSENT)
            if digest == parts.ABSENT and name.startswith(parts.OPTIONAL):
                continue  # The weights are not read again.
            remember_change(name, after.owners.get(name), original.get(name, parts.ABSENT), digest)
            if digest != self.digests.get(name):
                changed[name] = digest
        return changed


def survey(code: Mapping[str, Any], values: Values, *, weights: bool) -> Survey:
    """`code` names the model function and the streams."""
    walked = walks(code, values)
    found = _gathered(walked, weights)
    met = (each.value for rules in walked.values() for each in rules.walker.met.values())
    if "grain" in sys.modules and any(map(grain_steps.is_step, met)):
        # Earlier releases stored digests that end at a grain set, so its steps are further parts.
        opened = _gathered(walks(code, values, opens_grain=True), weights)
        for name, digest in opened.digests.items():
            part = name if name.startswith(parts.WEIGHTS) else parts.GRAIN + name
            if digest != found.digests.get(name) and part not in found.digests:
                found.add(part, digest, opened.owners[name])
        found.items, found.unseen = opened.items | found.items, opened.unseen
    return found


def walks(
    code: Mapping[str, Any], values: Values, *, opens_grain: bool = False
) -> dict[str, RunRules]:
    """That of the code, under "", and one for each value, so that a new one changes no other."""
    found = {"": RunRules(code, opens_grain=opens_grain)}
    for name, value in _objects_among(values, found[""]):
        found[name] = RunRules({name: value}, opens_grain=opens_grain)
    return found


def is_plain_data(value: Any) -> bool:
    if type(value) in (list, tuple, set, frozenset):
        return all(map(is_plain_data, value))
    if type(value) is dict:
        return is_plain_data(list(value.items()))
    return isinstance(value, (*PLAIN, np.generic, range))


def _objects_among(values: Values, code: RunRules) -> Iterator[tuple[str, Any]]:
    """The values whose keys may miss an edit, and what the code looks up by a value's text."""
    for parameter, listed in values.items():
        times: Counter[str] = Counter()
        for value in listed:
            named = [found.value for found in code.named_by(value)] if type(value) is str else []
            if named or not is_plain_data(value):
                key = digest_of(value)
                place = f"{key}+{times[key]}" if times[key] else key
                times[key] += 1
                target = named[0] if len(named) == 1 else named or value
                yield f"{parts.VALUE}{parameter!r} ({place})", target


def _gathered(walked: Mapping[str, RunRules], weights: bool) -> Survey:
    found = Survey(changed=walked[""].changed, items=walked[""].items)
    for value_name, rules in walked.items():
        if value_name:
            digest = hash_of(rules.roots[value_name], *sorted(rules.variables.items()))
            found.add(value_name, digest, rules.owners[value_name])
        else:
            for name, digest in (rules.roots | rules.variables).items():
                found.add(name, digest, rules.owners.get(name))
        found.definitions = rules.definitions | found.definitions
        found.unseen += [part for part in rules.walker.unseen if part not in rules.changed]
        _add_learners(found, rules, value_name, weights)
    return found


def _add_learners(found: Survey, rules: RunRules, value_name: str, weights: bool) -> None:
    times: Counter[str] = Counter()
    for part, learner in rules.learners:
        if part in rules.assigned:  # It is the last trial's model, and the next trial replaces it.
            continue
        name = value_name or part
        times[name] += 1
        with suppress(Exception):  # A property of the user's own class may raise anything.
            for kind, content in _training_state(learner, weights):
                digest = RunRules({"": content}).roots[""]
                found.add(f"{kind}{name} #{times[name]}", digest, learner)


def _training_state(learner: Any, weights: bool) -> Iterator[tuple[str, Any]]:
    if not is_keras(learner, "layers.Layer"):
        # By scikit-learn's convention, what `fit` has found ends in an underscore.
        if learnt := {name: item for name, item in vars(learner).items() if name.endswith("_")}:
            yield parts.WEIGHTS, learnt
        return
    if settings := layers.compile_settings_of(learner):
        yield parts.COMPILE_SETTINGS, settings
    if learner.built and learner.weights:
        yield parts.SHAPES, layers.shapes_of(learner)
    if weights and learner.built and (digests := layers.weights_of(learner)):
        yield parts.WEIGHTS, digests
