"""The files of an evaluation in mid-training: nested numbers and arrays, in NumPy's own format."""

import io
import json
import math
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tpu_magic.data.weights import array_digest, is_large, on_host
from tpu_magic.evaluation.progress.callback_state import NotExact
from tpu_magic.storage.drive import remove
from tpu_magic.storage.journal import replace_durably

_INDEX = "index"


class ProgressStore(Protocol):
    """A worker may be on another machine, so this need not be a folder of its own disk."""

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, content: bytes) -> None:
        """Replace the file whole, or raise OSError and leave it as it was."""

    def clear(self) -> None: ...


class ProgressFolder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, name: str) -> bytes | None:
        try:
            return (self._path / name).read_bytes()
        except OSError:
            return None

    def write(self, name: str, content: bytes) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        replace_durably(self._path / name, content, aside=self._path / "unfinished")

    def clear(self) -> None:
        remove(self._path)


def pack(state: dict[str, Any], given: Container[str] = ()) -> bytes:
    """An .npz file, whose array "index" is JSON. Raises NotExact for what needs a pickle.

    Of an array whose digest is in `given`, it holds only that digest, wherever the array is.
    """
    arrays: dict[str, Any] = {}

    def encode(value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if isinstance(value, dict):
            return {"dict": {key: encode(item) for key, item in value.items()}}
        if isinstance(value, list | tuple):
            return [encode(item) for item in value]
        if (
            given
            and hasattr(value, "shape")
            and is_large(value)
            and (digest := array_digest(value)) in given
        ):
            return {"array": digest, "dtype": None}
        array, name = on_host(value), str(len(arrays))
        if array.dtype.hasobject:
            raise TypeError(f"a {type(value).__name__} is not a number or an array")
        arrays[name] = array
        return {"array": name, "dtype": str(array.dtype)}

    try:
        arrays[_INDEX] = np.frombuffer(json.dumps(encode(state)).encode(), np.uint8)
    except (TypeError, ValueError) as error:
        raise NotExact(f"its state cannot be saved: {error}") from None
    content = io.BytesIO()
    np.savez(content, **arrays)
    return content.getvalue()


def unpack(content: bytes, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` has arrays by their digests. The archive's checksums cover all others."""

    def decode(value: Any) -> Any:
        match value:
            case list():
                return [decode(item) for item in value]
            case {"dict": items}:
                return {key: decode(item) for key, item in items.items()}
            case {"float": name}:
                return float(name)
            case {"array": digest, "dtype": None}:
                if digest not in given:
                    raise NotExact("its frozen weights are not those that it had before")
                return np.array(on_host(given[digest]))
            case {"array": name, "dtype": dtype}:
                return arrays[name].view(dtype)[()]  # NumPy reads bfloat16 as plain bytes.
        return value

    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return dict(decode(json.loads(arrays[_INDEX].tobytes())))
    except NotExact:
        raise
    except Exception:  # NumPy, zipfile and zlib each have their own.
        raise NotExact("its saved state is damaged") from None
