"""Finding the run that a scan goes on with, and the trials in it that still count."""

import os
import secrets
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tpu_magic import storage
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.common.process import notify_once_per_process, process_state
from tpu_magic.scanning.data import ScanData, is_stream
from tpu_magic.scanning.identity.fingerprint import Fingerprints
from tpu_magic.scanning.options import Limits
from tpu_magic.scanning.search.space import Space
from tpu_magic.storage import Header, MutatedGlobals, RunWriter, StoredRun, TrialRecord

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_ABSENT = "absent"
_MOUNTS = Path("/proc/mounts")


class Identity:
    """Everything that a trial's result depends on, apart from its parameters."""

    def __init__(
        self, model: Callable[..., Any], data: ScanData, settings: Mapping[str, Any]
    ) -> None:
        streams = {name: part for name, part in data.named().items() if is_stream(part)}
        self._code = {"the model function": model} | {f"the data {n}": streams[n] for n in streams}
        self._code_parts, self.definitions = self._digest_code()
        arrays = Fingerprints()
        self.parts = {
            f"the data {n}": arrays.of(v) for n, v in data.named().items() if n not in streams
        }
        self.parts |= self._code_parts | {name: repr(value) for name, value in settings.items()}

    def record_mutated_globals(self, writer: RunWriter) -> None:
        """Store what the trials have changed, such as a counter, so that it starts no new run."""
        now, before = self._digest_code()[0], self._code_parts
        changed = {n: now.get(n, _ABSENT) for n in before | now if now.get(n) != before.get(n)}
        if changed:
            try:
                writer.add(MutatedGlobals(changed))
            except TpuMagicError:  # The disk is full, and the scan has its own error for that.
                _unstored_states(writer.run.path).append(changed)

    def differences(self, header: Header, mutated_globals: list[dict[str, str]]) -> list[str]:
        return [
            name
            for name in self.parts | header.identity
            if self.parts.get(name) != header.identity.get(name)
            and not any(
                state.get(name) == self.parts.get(name, _ABSENT) for state in mutated_globals
            )
        ]

    def _digest_code(self) -> tuple[dict[str, str], dict[str, Any]]:
        fingerprints = Fingerprints()
        parts = {name: fingerprints.of(value) for name, value in self._code.items()}
        parts |= {f"`{name}`": digest for name, digest in fingerprints.variables.items()}
        return parts, fingerprints.definitions


def choose_run(
    experiment: Path, name: str, identity: Identity, seed: int | None, fresh: bool
) -> Path:
    """The newest run of this code and data, or else a new one."""
    runs = [] if fresh else storage.runs_of(experiment)
    changes = ""
    for path in runs:
        header = storage.read_header(path)
        changed = identity.differences(header, [])
        # Only variables and streams can have been changed by the trials themselves.
        if changed and all(part.startswith(("`", "the data")) for part in changed):
            states = storage.read_run(path).mutated_globals + _unstored_states(path)
            changed = identity.differences(header, states)
        if not changed:
            return path
        changes = changes or _in_words(changed, header)
    created = datetime.now(UTC).isoformat(timespec="seconds")
    seed = secrets.randbits(32) if seed is None else seed
    path = storage.create_run(
        experiment, Header(storage.FORMAT, name, created, seed, identity.parts, _PYTHON)
    )
    if runs:
        notify(f"Starting {path.name} beside {runs[0].name} in {experiment}: {changes} changed.")
    return path


def _unstored_states(run: Path) -> list[dict[str, str]]:
    return process_state().setdefault("unstored states", {}).setdefault(str(run), [])


def _in_words(changed: list[str], header: Header) -> str:
    if header.python != _PYTHON:
        return f"Python (from {header.python} to {_PYTHON})"
    words = changed[:5] + [f"{len(changed) - 5} more"] * (len(changed) > 5)
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


@dataclass
class ResumePlan:
    """A run's stored trials, as this scan sees them."""

    known: list[TrialRecord] = field(default_factory=list)  # In this scan's space.
    again: set[int] = field(default_factory=set)  # Numbers of the known ones that run again.
    left_out: list[int] = field(default_factory=list)

    @property
    def reused(self) -> list[TrialRecord]:
        return [trial for trial in self.known if trial.number not in self.again]


def inherit(
    run: StoredRun, space: Space, limits: Limits, *, retry: bool, prunes: bool
) -> ResumePlan:
    inheritance = ResumePlan()
    for number, trial in sorted(run.trials.items()):
        coordinates = space.coordinates(trial.params, trial.keys)
        params = None if coordinates is None else space.point(coordinates).params
        if params is None or (limits.allows and not limits.allows(dict(params))):
            inheritance.left_out.append(number)
        else:
            inheritance.known.append(replace(trial, params=params))
    # If nothing has worked yet, the fault was hardly in the parameters.
    retry = retry or all(trial.status == "failed" for trial in inheritance.known)
    statuses = ["failed"] * retry + ["pruned"] * (not prunes)
    inheritance.again = {trial.number for trial in inheritance.known if trial.status in statuses}
    return inheritance


def warn_if_ephemeral(run: Path) -> None:
    is_colab = "COLAB_RELEASE_TAG" in os.environ or "google.colab" in sys.modules
    if is_colab and not any(map(run.is_relative_to, _remote_mounts())):
        notify_once_per_process(
            "This run is stored on a disk that Colab erases with the machine. To resume on a new "
            "one, mount Google Drive and pass `directory='/content/drive/MyDrive/scans'`."
        )


def _remote_mounts() -> list[str]:
    with suppress(OSError):
        mounts = [line.split()[1:3] for line in _MOUNTS.read_text().splitlines()]
        remote = ("fuse", "nfs", "cifs")
        return [place.replace(r"\040", " ") for place, kind in mounts if kind.startswith(remote)]
    return []
