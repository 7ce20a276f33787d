"""The checkpoint folder, which `train` writes and `follow` reads.

    checkpoints.json    {"format": 1, "settings": {...}, "ended": null | "finished" | ...}
    epoch-0001.json     that epoch's metrics
    epoch-0001.keras    the model after it; its arrival is what makes the epoch count

Each file is written aside and then renamed, so that no reader ever sees half of one.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.storage.disk import WriterLock, refuse_unmounted_drive, remove, replace_durably
from tpu_magic.storage.values import with_named_floats

FORMAT = 1
HEADER = "checkpoints.json"
_ENDS = (None, "finished", "failed", "interrupted")
_ASIDE = ".partial"
_WAY_OUT = "pass another `checkpoints` folder"
_MODEL_NAME = re.compile(r"epoch-(\d{4,})\.keras")


@dataclass(frozen=True, order=True)
class Checkpoint:
    epoch: int  # Counted from 1, so it is also the number of epochs done.
    path: Path


class CheckpointFolder:
    """One training's checkpoints. Reading works on a folder that does not exist yet."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "://" in str(path):
            raise TpuMagicError(
                f"`checkpoints` is {path!r}. Pass the path of a folder on a local or mounted disk."
            )
        self.path = Path(path).expanduser().absolute()
        self._lock: WriterLock | None = None
        if self.path.exists() and not self.path.is_dir():
            raise TpuMagicError(f"`checkpoints` names the file {self.path}. Pass a folder.")

    def checkpoints(self) -> list[Checkpoint]:
        """The finished epochs, oldest first."""
        matches = ((_MODEL_NAME.fullmatch(path.name), path) for path in self.path.glob("*.keras"))
        return sorted(Checkpoint(int(match[1]), path) for match, path in matches if match)

    def latest(self) -> Checkpoint | None:
        return max(self.checkpoints(), default=None)

    def history(self) -> dict[str, list[float]]:
        """Each metric of each epoch up to the latest, as in Keras's `History.history`."""
        latest = self.latest()
        # By number, not by model file: users delete old models to make room.
        epochs = [self._logs(epoch) for epoch in range(1, latest.epoch + 1 if latest else 1)]
        names = dict.fromkeys(name for logs in epochs for name in logs)
        return {name: [logs.get(name, math.nan) for logs in epochs] for name in names}

    def settings(self) -> dict[str, Any] | None:
        """The settings of the folder's training, or None if none has used it."""
        return self._header().get("settings")

    def ended(self) -> str | None:
        """How the last training ended: "finished", "failed", "interrupted", or None if not yet."""
        return self._header().get("ended")

    @contextmanager
    def training(self, settings: Mapping[str, Any] | None = None) -> Iterator[None]:
        """Hold the folder for one training, and mark its end for followers however it ends."""
        refuse_unmounted_drive(self.path.resolve())
        if not self._header() and any(self.path.glob("*.keras")):
            raise TpuMagicError(
                f"{self.path} holds .keras files that `train` did not write. "
                "Pass a new or empty folder as `checkpoints`."
            )
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                self._lock = stack.enter_context(WriterLock(self.path, "training", _WAY_OUT))
            except OSError as error:
                raise TpuMagicError(
                    f"Cannot write to {self.path}: {error.strerror}. Fix that, or {_WAY_OUT}."
                ) from None
            remove(self.path / _ASIDE)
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
                remove(self.path / _ASIDE)

    def save(
        self, epoch: int, model: bytes | Callable[[Path], object], logs: Mapping[str, float]
    ) -> Checkpoint:
        """Add an epoch. `model` is a .keras file's bytes, or a writer such as `model.save`."""
        self._write_json(f"epoch-{epoch:04d}.json", {k: float(v) for k, v in logs.items()})
        return Checkpoint(epoch, self._write(f"epoch-{epoch:04d}.keras", model))

    def _header(self) -> dict[str, Any]:
        """Empty if no training has used the folder."""
        if not (path := self.path / HEADER).exists():
            return {}
        with _reading(path) as header:
            match header:
                case {"format": int(version)} if version > FORMAT:
                    raise TpuMagicError(
                        f"{self.path} has checkpoint format {version}, and this tpu_magic reads "
                        f"up to format {FORMAT}. Upgrade tpu_magic."
                    )
                case {"format": 1, "settings": dict(), "ended": ended} if ended in _ENDS:
                    return header
            raise ValueError("it lacks a valid format, settings or ended entry")

    def _logs(self, epoch: int) -> dict[str, float]:
        with _reading(self.path / f"epoch-{epoch:04d}.json") as logs:
            return {name: float(value) for name, value in logs.items()}

    def _write_json(self, name: str, value: object) -> None:
        self._write(name, json.dumps(with_named_floats(value), indent=1).encode() + b"\n")

    def _write(self, name: str, content: bytes | Callable[[Path], object]) -> Path:
        if self._lock is not None:
            self._lock.check()
        # A subfolder rather than a suffix, because Keras insists on the extension.
        aside = self.path / _ASIDE / name
        aside.parent.mkdir(parents=True, exist_ok=True)
        replace_durably(self.path / name, content, aside)
        return self.path / name


@contextmanager
def _reading(path: Path) -> Iterator[dict[str, Any]]:
    """The file's JSON object. An error in the block counts as damage too."""
    try:
        if not isinstance(content := json.loads(path.read_bytes()), dict):
            raise ValueError("it holds no JSON object")
        yield content
    except (OSError, TypeError, ValueError) as error:
        raise TpuMagicError(
            f"Cannot read {path}: {error}. Restore the file, or {_WAY_OUT}."
        ) from None
