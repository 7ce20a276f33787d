"""A model in parts, and how they are joined. Nothing here needs Keras, or the user's code.

The trial's own part is a `.keras` file with holes, whose notes say what fills each. The frozen
weights are in `.npz` files, each under the digest of its content.
"""

import json
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, cast

import h5py
import ml_dtypes
import numpy as np

from tpu_magic.common.errors import TpuMagicError

CONFIG, WEIGHTS = "config.json", "model.weights.h5"
# In the weights' file, which Keras reads past: an attribute with JSON, and a group with adapters.
NOTES = "tpu_magic"
Config = dict[str, Any]
Notes = dict[str, dict[str, Any]]
Frozen = Mapping[str, np.ndarray]  # By their digests.


@contextmanager
def reading_model_file(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zipfile, zlib and NumPy have many for a file that is spoilt.
        fault = f"may be damaged ({error})" if path.exists() else "is missing"
        raise TpuMagicError(
            f"The model's file {path} {fault}. Restore it, or run the scan's cell without it, "
            "which trains the trials that need it again."
        ) from error


def write_pack(frozen: Frozen, path: Path) -> None:
    with path.open("wb") as file:
        np.savez(file, **cast(Any, frozen))


def notes_in(weights: h5py.File) -> Notes:
    return dict(json.loads(weights.attrs.get(NOTES, "{}")))


def adapters_in(weights: h5py.File, layer: str) -> list[np.ndarray]:
    """The two LoRA factors of the layer at that path."""
    return [_read(weights[f"{NOTES}/{layer}/vars/{factor}"]) for factor in "ab"]


def write_joined(parts: Sequence[Path], target: Path, config: Config | None = None) -> None:
    """What `model.save` would have written, which merges each adapter into its kernel.

    A file for our own loading has `config` in place of the stored one, and its adapters stay apart.
    """
    own, *packs = parts
    with zipfile.ZipFile(own) as old, tempfile.TemporaryDirectory(prefix="tpu_magic-") as folder:
        path = old.extract(WEIGHTS, folder)
        with h5py.File(path, "r+") as weights:
            _fill(weights, packs)
            if config is None:
                _merge_adapters(weights)
        with zipfile.ZipFile(target, "w") as new:
            new.writestr(CONFIG, old.read(CONFIG) if config is None else json.dumps(config))
            new.write(path, WEIGHTS)
            for name in sorted(set(old.namelist()) - {CONFIG, WEIGHTS}):
                new.writestr(name, old.read(name))


def _fill(weights: h5py.File, packs: Sequence[Path]) -> None:
    holes = notes_in(weights).get("shared", {})
    for digest, array in chain.from_iterable(map(_read_pack, packs)):
        for place, (wanted, dtype) in holes.items():
            if wanted == digest and dtype == "bfloat16":  # NumPy's files and HDF5's lack its name.
                weights[place] = array.view(ml_dtypes.bfloat16)
                weights[place].attrs["dtype"] = dtype
            elif wanted == digest:
                weights[place] = array


def _merge_adapters(weights: h5py.File) -> None:
    for layer, lora in notes_in(weights)["lora"].items():
        if lora["is_quantized"]:
            raise TpuMagicError("Its adapters are on quantized layers. Use `best_model().save`.")
        place = f"{layer}/vars/0"
        kernel = _read(weights[place])
        a, b = (factor.astype(float) for factor in adapters_in(weights, layer))
        merged = kernel.astype(float) + lora["alpha"] / lora["rank"] * (a @ b)
        weights[place][...] = merged.astype(kernel.dtype)
    weights.pop(NOTES, None)
    del weights.attrs[NOTES]


def _read(dataset: h5py.Dataset) -> np.ndarray:
    is_bfloat16 = dataset.attrs.get("dtype") == "bfloat16"
    return np.array(dataset, ml_dtypes.bfloat16 if is_bfloat16 else None)


def _read_pack(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    with reading_model_file(path), path.open("rb") as file, np.load(file) as pack:
        yield from pack.items()
