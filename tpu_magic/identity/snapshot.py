"""The digests of a scan's code, variables, streams and parameter values at one moment."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tpu_magic.identity import layers, origins, parts
from tpu_magic.identity.fingerprint import Fingerprints, digest_of, hash_of
from tpu_magic.identity.objects import is_keras
from tpu_magic.identity.provenance import PLAIN
from tpu_magic.identity.run_fingerprint import RunFingerprints

Values = Mapping[str, Iterable[Any]]  # The listed values of each parameter.


@dataclass
class Snapshot:
    digests: dict[str, str] = field(default_factory=dict)
    owners: dict[str, Any] = field(default_factory=dict)  # The object behind each digest.
    items: dict[str, tuple[Any, str]] = field(default_factory=dict)  # Of tables of settings.
    definitions: dict[str, Any] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)  # Variables that the code writes to.
    unseen: list[str] = field(default_factory=list)
    beyond_keys: list[str] = field(default_factory=list)

    def add(self, name: str, digest: str, owner: Any) -> None:
        self.digests[name], self.owners[name] = digest, owner

    def before_trials(self) -> dict[str, str]:
        """The digests as they were before any scan of this process changed something."""
        found = {
            name: origins.before_trials(name, self.owners[name], digest)
            if type(self.owners[name]) not in PLAIN or name in self.changed
            else digest  # An equal number is the same object, and need not be the same variable.
            for name, digest in self.digests.items()
        }
        return {name: digest for name, digest in found.items() if digest != parts.ABSENT}

    def remember_changes(self, after: "Snapshot") -> dict[str, str]:
        """Note what trials have done between the two, and give the digests that they changed."""
        for name, (owner, digest) in after.items.items():
            before = self.items.get(name, (owner, parts.ABSENT))
            origins.remember(name, owner, origins.before_trials(name, *before), digest)
        original, changed = self.before_trials(), {}
        for name in self.digests | after.digests:
            digest = after.digests.get(name, parts.ABSENT)
            if digest == parts.ABSENT and name.startswith(parts.OPTIONAL):
                continue  # The weights are not read again.
            origins.remember(name, after.owners.get(name), original.get(name, parts.ABSENT), digest)
            if digest != self.digests.get(name):
                changed[name] = digest
        return changed


def take_snapshot(code: Mapping[str, Any], values: Values, *, weights: bool) -> Snapshot:
    """`code` names the model function and the streams."""
    snapshot, seen = Snapshot(), RunFingerprints()
    for name, value in code.items():
        snapshot.add(name, seen.of_part(name, value), value)
    for name, digest in seen.variables.items():
        snapshot.add(name, digest, seen.owners.get(name))
    snapshot.changed, snapshot.items = seen.changed, seen.items
    _add_findings(snapshot, seen, "", weights)
    for name, value in _objects_among(values, seen):
        # By itself, so that a new value in the list changes no other digest.
        alone = RunFingerprints()
        own = alone.of_part(name, value)
        snapshot.add(name, hash_of(own, *sorted(alone.variables.items())), value)
        _add_findings(snapshot, alone, name, weights)
    return snapshot


def take_first_snapshot(code: Mapping[str, Any], newer: Snapshot) -> Snapshot:
    """The same under rules 1. What those cannot see is in parts that a run may learn later."""
    snapshot, seen = Snapshot(changed=newer.changed), Fingerprints()
    digests = {name: seen.of(value) for name, value in code.items()}
    digests |= {f"`{name}`": digest for name, digest in seen.variables.items()}
    for name, digest in digests.items():
        snapshot.add(name, digest, newer.owners.get(name))
    for name, digest in newer.digests.items():
        if name.startswith(parts.OPTIONAL):
            snapshot.add(name, digest, newer.owners[name])
        elif name not in newer.changed:
            snapshot.add(parts.INSIDE + name, digest, newer.owners[name])
    return snapshot


def is_plain_data(value: Any) -> bool:
    if type(value) in (list, tuple, set, frozenset):
        return all(map(is_plain_data, value))
    if type(value) is dict:
        return is_plain_data(list(value.items()))
    return isinstance(value, (*PLAIN, np.generic, range))


def _objects_among(values: Values, seen: RunFingerprints) -> Iterator[tuple[str, Any]]:
    """The values whose keys may miss an edit, and what the code looks up by a value's text."""
    for parameter, listed in values.items():
        times: Counter[str] = Counter()
        for value in listed:
            named = [found.value for found in seen.named_by(value)] if type(value) is str else []
            if named or not is_plain_data(value):
                key = digest_of(value)
                place = f"{key}+{times[key]}" if times[key] else key
                times[key] += 1
                target = named[0] if len(named) == 1 else named or value
                yield f"{parts.VALUE}{parameter!r} ({place})", target


def _add_findings(snapshot: Snapshot, seen: RunFingerprints, within: str, weights: bool) -> None:
    snapshot.definitions = seen.definitions | snapshot.definitions
    snapshot.unseen += [part for part in seen.unseen if part not in seen.changed]
    snapshot.beyond_keys += seen.beyond_keys
    times: Counter[str] = Counter()
    for part, learner in list(seen.learners):
        if part in seen.assigned:  # It is the last trial's model, and the next trial replaces it.
            continue
        name = within or part
        times[name] += 1
        name += f" #{times[name]}"
        with suppress(Exception):  # A property of the user's own class may raise anything.
            for kind, content in _training_state(learner, weights):
                snapshot.add(kind + name, RunFingerprints().of(content), learner)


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
