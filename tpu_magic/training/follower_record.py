"""What a follower has evaluated: `followed/DATA.jsonl` in the checkpoint folder.

DATA is the fingerprint of the data, so that followers with other data keep other records. A line
is `{"format": 1, "checkpoint": NAME, "fingerprint": ..., "epoch": ..., "metrics": {...}}`.
"""

import json
import os
from pathlib import Path
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.storage.checkpoints import json_number

FORMAT = 1


class Record:
    def __init__(self, folder: Path, data_fingerprint: str) -> None:
        self.path = folder / "followed" / f"{data_fingerprint}.jsonl"
        self._done = self._read()
        self._writable = True
        self.earlier = len(self._done)

    def has(self, checkpoint: str, fingerprint: str | None) -> bool:
        return (checkpoint, fingerprint) in self._done

    def add(
        self, checkpoint: str, fingerprint: str, epoch: int | None, metrics: dict[str, Any]
    ) -> None:
        self._done.add((checkpoint, fingerprint))
        if not self._writable:
            return
        entry = {"checkpoint": checkpoint, "fingerprint": fingerprint, "epoch": epoch}
        try:
            self._append(json_line({"format": FORMAT, **entry, "metrics": metrics}))
        except OSError as error:
            self._writable = False
            notify(
                f"Cannot write to {self.path.parent}: {error.strerror}. Following goes on, "
                "but a restart will evaluate these checkpoints again."
            )

    def _append(self, line: str) -> None:
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("a+b") as file:
            file.seek(0)
            last = file.read().rpartition(b"\n")[2]
            if _is_torn(last):
                file.truncate(file.tell() - len(last))
            elif last:
                line = "\n" + line
            file.write(line.encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def _read(self) -> set[tuple[str, str | None]]:
        try:
            lines = self.path.read_bytes().split(b"\n")
        except (FileNotFoundError, NotADirectoryError):
            return set()
        except OSError as error:
            raise TpuMagicError(
                f"Cannot read {self.path}: {error.strerror}. Make it a readable file."
            ) from None
        if _is_torn(lines[-1]):
            lines.pop()
        return {self._parse(line, number) for number, line in enumerate(lines, 1) if line.strip()}

    def _parse(self, line: bytes, number: int) -> tuple[str, str]:
        try:
            entry = json.loads(line)
        except ValueError:
            entry = None
        match entry:
            case {"format": 1, "checkpoint": str(checkpoint), "fingerprint": str(fingerprint)}:
                return checkpoint, fingerprint
            case {"format": int(newer)} if newer > FORMAT:
                raise TpuMagicError(
                    f"{self.path} has format {newer}, and this tpu_magic reads up to format "
                    f"{FORMAT}. Upgrade tpu_magic."
                )
        raise TpuMagicError(
            f"Line {number} of {self.path} is damaged. Delete that line, and its checkpoint is "
            "evaluated again."
        )


def json_line(value: dict[str, Any]) -> str:
    """`value` as one line of standard JSON, whatever its floats are."""

    def standard(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: standard(part) for key, part in item.items()}
        if isinstance(item, list):
            return [standard(part) for part in item]
        return json_number(item) if isinstance(item, float) else item

    return json.dumps(standard(value), allow_nan=False)


def _is_torn(last: bytes) -> bool:
    """Whether a last line without a line end is what a kill in mid-write leaves."""
    try:
        json.loads(last)
    except ValueError:
        return bool(last)
    return False
