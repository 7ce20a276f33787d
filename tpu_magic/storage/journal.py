"""An append-only JSON Lines file that a kill or a full disk can only tear at its end."""

import codecs
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tpu_magic.storage.drive import remove


def read_journal(path: Path) -> tuple[list[tuple[int, dict[str, Any]]], int]:
    """The objects with their line numbers, and the count of bytes before a torn last line.

    Raises ValueError, naming the line, for damage that an unfinished write cannot explain.
    """
    content = path.read_bytes().rstrip(b"\0")  # After a power cut a file can end in zeros.
    end = len(content.rstrip(b"\0 \t\r\n"))
    offset = len(codecs.BOM_UTF8) if content.startswith(codecs.BOM_UTF8) else 0
    entries = []
    for number, line in enumerate(content[offset:].splitlines(keepends=True), start=1):
        if offset >= end:
            break
        if line.strip():
            try:
                entry = json.loads(line.decode())
            except ValueError:
                if offset + len(line) >= end and _is_torn(line):
                    break
                raise ValueError(f"line {number} is not JSON in UTF-8") from None
            if not isinstance(entry, dict):
                raise ValueError(f"line {number} is not a JSON object")
            entries.append((number, entry))
        offset += len(line)
    return entries, offset


def _is_torn(line: bytes) -> bool:
    """Whether an unfinished write explains `line`. A whole record that was spoilt is damage."""
    if b"\0" * 4 in line:  # Its blocks reached the disk out of order.
        return True
    with suppress(ValueError):
        json.JSONDecoder().raw_decode(line.decode(errors="replace"))
        return False
    return line.startswith(b"{") and not line.endswith((b"}\n", b"}\r\n"))


def mend_journal(path: Path, sound_bytes: int) -> None:
    """Cut off a torn last line, and see that the next record starts on a line of its own."""
    with path.open("r+b") as file:
        if file.seek(0, os.SEEK_END) > sound_bytes:
            file.truncate(sound_bytes)
        if sound_bytes:
            file.seek(sound_bytes - 1)
            if file.read(1) not in b"\r\n":
                file.write(b"\n")


def append_to_journal(path: Path, *entries: dict[str, Any]) -> None:
    lines = "".join(json.dumps(entry, allow_nan=False) + "\n" for entry in entries).encode()
    size = path.stat().st_size
    try:
        # Opened for each record, because a mounted cloud drive uploads a file when it is closed.
        write_durably(path, lines, mode="ab")
    except BaseException:
        with suppress(OSError):  # Otherwise the next record would continue the torn line.
            os.truncate(path, size)
        raise


def write_durably(path: Path, content: bytes, mode: str = "wb") -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def replace_durably(path: Path, content: bytes | Callable[[Path], object], aside: Path) -> None:
    """Write to `aside` and then rename, so that no reader sees half a file.

    `content` is the bytes, or a function that writes to the path that it is given.
    """
    try:
        if callable(content):
            content(aside)
            write_durably(aside, b"", mode="ab")
        else:
            write_durably(aside, content)
        aside.replace(path)
    except BaseException:
        with suppress(OSError):
            remove(aside)
        raise
