"""A model stored in parts: what its trial changed, and frozen weights that the run holds once.

The trial's own part is a `.keras` file with holes, whose notes say what fills each. The frozen
weights are in `.npz` files, each under the digest of its content. Nothing here needs Keras, or the
user's code.
"""

import hashlib
import io
import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np

from tpu_magic.common.errors import TpuMagicError

CONFIG, WEIGHTS = "config.json", "model.weights.h5"
# In the weights' file, which Keras reads past: an attribute with JSON, and a group with adapters.
NOTES = "tpu_magic"
Notes = dict[str, dict[str, Any]]
Frozen = Mapping[str, np.ndarray]  # By their digests.


def pack_name(frozen: Frozen) -> str:
    return f"frozen-{hashlib.sha256(' '.join(sorted(frozen)).encode()).hexdigest()[:16]}.npz"


def write_pack(frozen: Frozen, path: Path) -> None:
    with path.open("wb") as file:
        np.savez(file, **cast(Any, frozen))


def digests_in(path: Path) -> frozenset[str] | None:
    """None if the file is missing, or any byte of it is damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = frozenset(name.removesuffix(".npy") for name in archive.namelist())
            return None if archive.testzip() else names
    except Exception:  # zipfile has many for a file that is cut or spoilt.
        return None


@contextmanager
def weights_in(path: Path) -> Iterator[Any]:
    """The HDF5 file inside a `.keras` file. It is read whole, as only that checks every byte."""
    import h5py

    with zipfile.ZipFile(path) as archive, h5py.File(io.BytesIO(archive.read(WEIGHTS))) as weights:
        yield weights


def notes_in(weights: Any) -> Notes:
    return dict(json.loads(weights.attrs.get(NOTES, "{}")))


def adapters_in(weights: Any, layer: str) -> list[np.ndarray]:
    """The two LoRA factors of the layer at that path."""
    return [_read(weights[f"{NOTES}/{layer}/vars/{factor}"]) for factor in "ab"]


def write_joined(
    own: Path, packs: Sequence[Path], target: Path, config: Mapping[str, Any] | None = None
) -> None:
    """A whole `.keras` file, in which adapters stay apart. `config` replaces the stored one."""
    with _rewriting(own, target, config) as weights:
        _fill(weights, packs)


def write_plain(own: Path, packs: Sequence[Path], target: Path) -> None:
    """What `model.save` would have written, which merges each adapter into its kernel."""
    with _rewriting(own, target, None) as weights:
        _fill(weights, packs)
        for layer, lora in notes_in(weights)["lora"].items():
            if lora["is_quantized"]:
                raise TpuMagicError(
                    "Its adapters are on quantized layers. Use `best_model().save`."
                )
            place = f"{layer}/vars/0"
            kernel = _read(weights[place])
            a, b = (factor.astype(float) for factor in adapters_in(weights, layer))
            merged = kernel.astype(float) + lora["alpha"] / lora["rank"] * (a @ b)
            weights[place][...] = merged.astype(kernel.dtype)
        weights.pop(NOTES, None)
        del weights.attrs[NOTES]


@contextmanager
def _rewriting(source: Path, target: Path, config: Mapping[str, Any] | None) -> Iterator[Any]:
    """Copy the archive, and let the block change its weights on the way."""
    import h5py

    with zipfile.ZipFile(source) as old, tempfile.TemporaryDirectory(prefix="tpu_magic-") as folder:
        path = old.extract(WEIGHTS, folder)
        with h5py.File(path, "r+") as weights:
            yield weights
        with zipfile.ZipFile(target, "w") as new:
            new.writestr(CONFIG, old.read(CONFIG) if config is None else json.dumps(config))
            new.write(path, WEIGHTS)
            for name in sorted(set(old.namelist()) - {CONFIG, WEIGHTS}):
                with old.open(name) as part, new.open(name, "w", force_zip64=True) as copy:
                    shutil.copyfileobj(part, copy)


def _fill(weights: Any, packs: Sequence[Path]) -> None:
    holes = notes_in(weights).get("shared", {})
    with ExitStack() as stack:
        homes: dict[str, tuple[Path, Any]] = {}
        for path in packs:
            with _naming(path):
                pack = stack.enter_context(np.load(stack.enter_context(path.open("rb"))))
                homes |= dict.fromkeys(pack.files, (path, pack))
        for place, (digest, dtype) in holes.items():
            path, pack = homes.get(digest, (packs[0], {}))
            with _naming(path):
                array = pack[digest]
            weights[place] = array.view(_bfloat16()) if dtype == "bfloat16" else array
            if dtype == "bfloat16":
                weights[place].attrs["dtype"] = dtype


def _read(dataset: Any) -> np.ndarray:
    return np.array(dataset, _bfloat16() if dataset.attrs.get("dtype") == "bfloat16" else None)


def _bfloat16() -> Any:
    """Neither NumPy's files nor HDF5's have a name for it."""
    import ml_dtypes

    return ml_dtypes.bfloat16


@contextmanager
def _naming(pack: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zipfile and NumPy have many for a file that is cut or spoilt.
        fault = f"damaged ({error})" if pack.exists() else "missing"
        raise TpuMagicError(
            f"The file {pack}, which holds frozen weights of this model, is {fault}. Restore it, "
            "or run the scan's cell again, which trains the trials that need it again."
        ) from error
