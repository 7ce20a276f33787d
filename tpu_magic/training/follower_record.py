"""What a follower has evaluated: `followed/DATA.jsonl` in the checkpoint folder.

DATA is the fingerprint of the data, so that followers with other data keep other records. A line
is `{"format": 1, "checkpoint": NAME, "fingerprint": ..., "epoch": ..., "metrics": {...}}`.
"""

from pathlib import Path
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.storage.journal import (
    DamagedLineError,
    append_to_journal,
    mend_journal,
    read_journal,
)
from tpu_magic.storage.values import with_named_floats

FORMAT = 1


class FollowerRecord:
    def __init__(self, folder: Path, data_fingerprint: str) -> None:
        self.path = folder / "followed" / f"{data_fingerprint}.jsonl"
        self._done = self._read()
        self._writable = True
        self.earlier = len(self._done)

    def has(self, checkpoint: str, fingerprint: str | None) -> bool:
        """Whether this follower has evaluated it, or by now any other of the same data."""
        if (checkpoint, fingerprint) not in self._done:
            self._done |= self._read()
        return (checkpoint, fingerprint) in self._done

    def add(
        self, checkpoint: str, fingerprint: str, epoch: int | None, metrics: dict[str, Any]
    ) -> None:
        self._done.add((checkpoint, fingerprint))
        if not self._writable:
            return
        entry = {"checkpoint": checkpoint, "fingerprint": fingerprint, "epoch": epoch}
        try:
            self._append({"format": FORMAT, **entry, "metrics": with_named_floats(metrics)})
        except OSError as error:
            self._writable = False
            notify(
                f"Cannot write to {self.path.parent}: {error.strerror}. Following goes on, "
                "but a restart will evaluate these checkpoints again."
            )

    def _append(self, entry: dict[str, Any]) -> None:
        self.path.parent.mkdir(exist_ok=True)
        self.path.touch()
        # Read again, because another follower of the same data may have added lines.
        mend_journal(self.path, self._entries()[1])
        append_to_journal(self.path, entry)

    def _read(self) -> set[tuple[str, str | None]]:
        try:
            entries, _ = self._entries()
        except (FileNotFoundError, NotADirectoryError):
            return set()
        except OSError as error:
            raise TpuMagicError(
                f"Cannot read {self.path}: {error.strerror}. Make it a readable file."
            ) from None
        return {self._parse(entry, number) for number, entry in entries}

    def _entries(self) -> tuple[list[tuple[int, dict[str, Any]]], int]:
        try:
            return read_journal(self.path)
        except DamagedLineError as error:
            raise self._damaged(error.number) from None

    def _parse(self, entry: dict[str, Any], number: int) -> tuple[str, str]:
        match entry:
            case {"format": 1, "checkpoint": str(checkpoint), "fingerprint": str(fingerprint)}:
                return checkpoint, fingerprint
            case {"format": int(newer)} if newer > FORMAT:
                raise TpuMagicError(
                    f"{self.path} has format {newer}, and this tpu_magic reads up to format "
                    f"{FORMAT}. Upgrade tpu_magic."
                )
        raise self._damaged(number)

    def _damaged(self, line: int) -> TpuMagicError:
        return TpuMagicError(
            f"Line {line} of {self.path} is damaged. Delete that line, and its checkpoint is "
            "evaluated again."
        )
