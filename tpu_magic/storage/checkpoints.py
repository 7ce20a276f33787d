"""The checkpoint folder, which `train` writes and `follow` reads.

    checkpoints.json    {"format": 1, "settings": {...}, "ended": null | "finished" | ...}
    epoch-0001.json     that epoch's metrics
    epoch-0001.keras    the model after it; its arrival is what makes the epoch count

Each file is written aside and then renamed, so that no reader ever sees half of one.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.storage import disk
from tpu_magic.storage.values import with_named_floats

FORMAT = 1
HEADER = "checkpoints.json"
_ENDS = (None, "finished", "failed", "interrupted")
_ASIDE = ".partial"
_WAY_OUT = "pass another `checkpoints` folder"
_MODEL_NAME = re.compile(r"epoch-(\d{4,})\.keras")


class CheckpointFolder:
    """One training's checkpoints. Reading works on a folder that does not exist yet."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "://" in str(path):
            raise TpuMagicError(
                f"`checkpoints` is {path!r}. Pass the path of a folder on a local or mounted disk."
            )
        self.path = Path(path).expanduser().absolute()
        self._check_lock: Callable[[], None] = lambda: None  # Until a training holds the folder.
        if self.path.exists() and not self.path.is_dir():
            raise TpuMagicError(f"`checkpoints` names the file {self.path}. Pass a folder.")

    def models(self) -> dict[int, Path]:
        """The model after each finished epoch, from 1. Users may have deleted the older ones."""
        matches = ((_MODEL_NAME.fullmatch(path.name), path) for path in self.path.glob("*.keras"))
        return {int(match[1]): path for match, path in matches if match}

    def logs(self, epoch: int) -> dict[str, float]:
        with disk.reporting_damage(path := self.path / f"epoch-{epoch:04d}.json", _WAY_OUT):
            return {name: float(value) for name, value in disk.read_object(path).items()}

    def settings(self) -> dict[str, Any] | None:
        """The settings of the folder's training, or None if none has used it."""
        return self._header().get("settings")

    def ended(self) -> str | None:
        """How the last training ended: "finished", "failed", "interrupted", or None if not yet."""
        return self._header().get("ended")

    @contextmanager
    def training(self, settings: Mapping[str, Any] | None = None) -> Iterator[None]:
        """Hold the folder for one training, and mark its end for followers however it ends."""
        disk.refuse_unmounted_drive(self.path.resolve())
        if not self._header() and any(self.path.glob("*.keras")):
            raise TpuMagicError(
                f"{self.path} holds .keras files that `train` did not write. "
                "Pass a new or empty folder as `checkpoints`."
            )
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                self._check_lock = stack.enter_context(disk.locked(self.path, "training", _WAY_OUT))
            except OSError as error:
                raise TpuMagicError(
                    f"Cannot write to {self.path}: {error.strerror}. Fix that, or {_WAY_OUT}."
                ) from None
            disk.remove(self.path / _ASIDE)
            header = {"format": FORMAT, "settings": dict(settings or {})}
            self._write_json(HEADER, header | {"ended": None})
            ended = "failed"
            try:
                yield
                ended = "finished"
            except KeyboardInterrupt:
                ended = "interrupted"
                raise
            finally:
                self._write_json(HEADER, header | {"ended": ended})
                disk.remove(self.path / _ASIDE)

    def save(
        self, epoch: int, model: bytes | Callable[[Path], object], logs: Mapping[str, float]
    ) -> None:
        """Add an epoch. `model` is a .keras file's bytes, or a writer such as `model.save`."""
        self._write_json(f"epoch-{epoch:04d}.json", {k: float(v) for k, v in logs.items()})
        self._write(f"epoch-{epoch:04d}.keras", model)

    def _header(self) -> dict[str, Any]:
        """Empty if no training has used the folder."""
        if not (path := self.path / HEADER).exists():
            return {}
        with disk.reporting_damage(path, _WAY_OUT):
            header = disk.read_object(path)
            disk.checked_format(self.path, header, FORMAT, _WAY_OUT)
            if not isinstance(header.get("settings"), dict) or header.get("ended", "") not in _ENDS:
                raise ValueError("it lacks a valid settings or ended entry")
        return header

    def _write_json(self, name: str, value: object) -> None:
        self._write(name, json.dumps(with_named_floats(value), indent=1).encode() + b"\n")

    def _write(self, name: str, content: bytes | Callable[[Path], object]) -> None:
        self._check_lock()
        # A subfolder rather than a suffix, because Keras insists on the extension.
        aside = self.path / _ASIDE / name
        aside.parent.mkdir(parents=True, exist_ok=True)
        disk.replace_durably(self.path / name, content, aside)
