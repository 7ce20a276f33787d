"""Storing what only running shows: the files that evaluations read, and the values they change.

A run accepts each digest that a part had at the start or the end of one of its scans. So a counter
that the trials raise starts no new run, in this kernel or after a restart. A kill needs no end,
because the values die with the kernel.
"""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.process import process_state
from tpu_magic.identity import file_access, parts
from tpu_magic.identity.file_access import Access, Accesses
from tpu_magic.identity.files import RunFiles
from tpu_magic.identity.fingerprint import key_from, origins, walk_of
from tpu_magic.identity.identity import Identity, history_of, versions
from tpu_magic.identity.parts import ABSENT, Digests, Kind
from tpu_magic.storage import MutatedGlobals, RunWriter


class Recorder(ExitStack):
    """A context for the whole of a scan. It writes, so only the loop's thread may call it."""

    def __init__(self, identity: Identity, writer: RunWriter, *, has_workers: bool) -> None:
        super().__init__()
        self.identity, self._writer, self._has_workers = identity, writer, has_workers
        self._files = RunFiles(writer.run, identity.places)
        ignored = identity.comparison.ignored
        # An ignored change stays a change. But a run that a new version takes over starts anew.
        self._left_out = () if any(part.kind is Kind.VERSION for part in ignored) else ignored
        # An earlier scan of this kernel changed these, so a restart will give them other values.
        self._origins = {
            part: origins()[part, digest]
            for part, digest in identity.changeable.items()
            if (part, digest) in origins()
        }
        self._awaits_result = bool(self._origins)

    def __enter__(self) -> Self:
        identity = self.identity
        gone = dict.fromkeys(identity.comparison.ignored, ABSENT)
        self._accept(gone | identity.digests | versions())
        self._accept(identity.aliases)
        self._save_files(Accesses([(Access.READ, path) for path in identity.files]))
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
            self._accept_changes(self._changes())

    def _end(self) -> None:
        identity, changes = self.identity, self._changes()
        for part, digest in changes.items():
            origins()[part, digest] = self._origins.get(part, identity.changeable.get(part, ABSENT))
        for value, key in identity.keys:
            origins()[id(value), key_from(walk_of(value))] = origins().get((id(value), key), key)
        # A full disk has given the scan its own error. This kernel can go on all the same.
        unsaved(self._writer.run.path).append(parts.to_stored(changes))
        with suppress(TpuMagicError):
            self.save_files()
            self._accept_changes(changes)
            unsaved(self._writer.run.path).pop()

    def _changes(self) -> Digests:
        before, now = self.identity.changeable, self.identity.changeable_now()
        return {
            part: now.get(part, ABSENT)
            for part in before | now
            if before.get(part) != now.get(part) and part not in self._left_out
        }

    def _accept_changes(self, changes: Digests) -> None:
        self._accept(changes)
        # Only where these trials change it too. Otherwise the earlier scan has set an input.
        self._accept({part: digest for part, digest in self._origins.items() if part in changes})

    def _accept(self, digests: Digests) -> None:
        run = self._writer.run
        history = history_of(run.header, run.mutated_globals)
        new = {
            part: digest
            for part, digest in digests.items()
            if part not in self._left_out and digest not in parts.accepted(part, history)
        }
        if new:
            self._writer.add(MutatedGlobals(parts.to_stored(new)))

    def _save_files(self, accesses: Accesses) -> None:
        if accesses and (record := self._files.add(accesses)):
            self._writer.add(record)


def unsaved(run: Path) -> list[dict[str, str]]:
    """The digests that the run accepts, and that its journal had no room for."""
    return process_state().setdefault("unsaved digests", {}).setdefault(run.resolve(), [])
