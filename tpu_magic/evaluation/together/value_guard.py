"""Noticing, and undoing, changes to what evaluations share in memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import keras
import psutil

from tpu_magic.evaluation.isolation.shared_data import ARGUMENT_NAMES
from tpu_magic.evaluation.isolation.snapshot import Snapshot, Unwatchable
from tpu_magic.evaluation.runner import Evaluation, Setup
from tpu_magic.evaluation.together.flight import Flight
from tpu_magic.evaluation.together.task import Task
from tpu_magic.identity.reach import Reach, reach

# Up to here, comparing the arrays takes about a millisecond.
_SMALL_BYTES = 8 << 20


class ValueGuard:
    def __init__(self, setup: Setup, flight: Flight, *, watches_objects: bool) -> None:
        self._setup, self._flight = setup, flight
        self._watches_objects = watches_objects
        # No evaluation has these to itself: a `with` block sets them for the whole thread.
        self._jax_options = dict(jax.config.values)
        self._snapshot: Snapshot | None = None
        self._are_arrays_unchecked = False
        self._blames_younger = False

    def admit(self, evaluation: Evaluation) -> None:
        """Before it starts beside others. If that is not safe, the flight is separated."""
        if not self._watches_objects:
            return
        data = self._setup.splits.arguments(evaluation.split)
        handed = dict(zip(ARGUMENT_NAMES, data, strict=True))
        handed |= {f"params[{name!r}]": value for name, value in evaluation.params.items()}
        try:
            if self._snapshot is None:
                self._snapshot = Snapshot(psutil.virtual_memory().available // 4)
                registry = {"keras.saving.get_custom_objects()": keras.saving.get_custom_objects()}
                _watch(self._snapshot, reach(self._setup.model))
                self._snapshot.add(registry.items())
                self.admit(self._flight.tasks[0].evaluation)
            _watch(self._snapshot, reach(None, handed))
        except Unwatchable as error:
            self._flight.separate(str(error))

    def before(self, task: Task) -> None:
        """Before it goes on."""
        if len(self._flight.tasks) == 1:
            self._snapshot = None  # Alone, it may change what it likes.
        elif self._are_arrays_unchecked and self._flight.is_oldest(task):
            self._check(by_younger=True, with_arrays=True)

    def after(self, task: Task) -> None:
        """When it has paused or ended."""
        if task.is_quiet:
            return
        is_younger = not self._flight.is_oldest(task)
        if options := self._changed_options():
            self._blames_younger = is_younger
            self._flight.separate(f"they set JAX's option `{options[0]}`", restart=True)
        elif self._snapshot:
            # Large arrays are compared once for all the younger ones that go on in a row.
            is_put_off = is_younger and self._snapshot.nbytes > _SMALL_BYTES
            self._check(by_younger=is_younger, with_arrays=not is_put_off)

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Around the unwinding of the younger ones, which may change more on their way out."""
        snapshot, self._snapshot = self._snapshot, None
        if snapshot and not self._blames_younger:
            snapshot = snapshot.again()
        yield
        if snapshot:
            snapshot.restore()
        if self._blames_younger:
            for name in self._changed_options():
                jax.config.update(name, self._jax_options[name])

    def _check(self, *, by_younger: bool, with_arrays: bool) -> None:
        self._are_arrays_unchecked = not with_arrays
        if self._snapshot and (name := self._snapshot.changed(with_arrays=with_arrays)):
            self._blames_younger = by_younger
            self._flight.separate(f"they change `{name}`", restart=True)

    def _changed_options(self) -> list[str]:
        now = jax.config.values
        return [name for name, value in self._jax_options.items() if now[name] != value]


def _watch(snapshot: Snapshot, found: Reach) -> None:
    for variable in found.variables:
        # Environment variables are watched as they are set.
        if variable.is_changed and variable.value is not os:
            raise Unwatchable(f"they change `{variable.name}`")
    snapshot.add(found.objects)
