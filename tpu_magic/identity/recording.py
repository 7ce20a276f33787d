"""Storing what only running shows: the files that evaluations read, and the values they change."""

from contextlib import ExitStack, suppress
from typing import Self

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.identity import file_access, parts
from tpu_magic.identity.file_access import Access, Accesses, RunFiles
from tpu_magic.identity.fingerprint import key_from, origins, walk_of
from tpu_magic.identity.identity import Identity, history_of, left_by_trials, versions
from tpu_magic.identity.parts import ABSENT, Digests
from tpu_magic.storage import MutatedGlobals, RunWriter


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
