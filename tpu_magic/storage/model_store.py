"""A run's models/ folder: each frozen weight once, and no file that nothing needs.

A model may be stored in parts. The trial's own part is a `.keras` file with holes, whose notes say
what fills each. The frozen weights are in `.npz` files, each under the digest of its content.
Nothing here needs Keras, or the user's code.
"""

import hashlib
import json
import re
import tempfile
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

import h5py
import ml_dtypes
import numpy as np

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.storage.disk import remove
from tpu_magic.storage.records import MODEL_PART, EvaluationRecord, ModelsRemoved
from tpu_magic.storage.run_folder import MODELS, RunWriter, reporting_disk_errors

_OURS = re.compile(rf"\d+\.keras|{MODEL_PART}|\..*\.partial")
CONFIG, WEIGHTS = "config.json", "model.weights.h5"
# In the weights' file, which Keras reads past: an attribute with JSON, and a group with adapters.
NOTES = "tpu_magic"
Config = dict[str, Any]
Notes = dict[str, dict[str, Any]]
Frozen = Mapping[str, np.ndarray]  # By their digests.


class ModelStore:
    def __init__(self, writer: RunWriter) -> None:
        self._writer, self._run = writer, writer.run
        self._folder = writer.run.path / MODELS
        self._last_frozen: Frozen = {}  # While these live, `content_of` need not fetch them again.
        self.recurring_bytes = 0  # Written, but for the first frozen weights, which others share.

    def write(
        self, record: EvaluationRecord, content: bytes, frozen: Frozen | None
    ) -> EvaluationRecord:
        """The record with its model's files, which are on disk before the journal names them."""
        self.recurring_bytes += len(content)
        number = self._run.next_model
        self._run.next_model += 1
        if frozen is None:
            parts, own = [], f"{number}.keras"
        else:
            own, self._last_frozen = f"{number}.trained.zip", frozen
            parts = [own, *self._write_frozen(frozen)]
        self._writer.write_model_file(own, content)
        return replace(record, model=f"{number}.keras", model_parts=parts)

    def join(self, record: EvaluationRecord) -> None:
        """Write a model that is stored in parts as a plain file too, under its name."""
        path = self._folder / str(record.model)
        if record.model_parts and self._run.keeps_model(record) and not zipfile.is_zipfile(path):
            parts = [self._folder / name for name in record.model_parts]
            self._writer.write_model_file(path.name, partial(write_joined, parts))

    def remove(self, trials: Collection[int], keep_models: int) -> None:
        """Remove all models of those trials, and the frozen weights that no other has."""
        if names := {str(each.model) for each in self._kept() if each.number in trials}:
            # It is noted first, so that a missing file is never taken for a lost one.
            self._writer.add(ModelsRemoved(sorted(names), keep_models))
            self.tidy()

    def tidy(self, joined: Collection[EvaluationRecord] | None = None) -> None:
        """Remove the files of ours that no record needs, such as those that a kill left.

        With `joined`, only those of the models in parts keep a plain file.
        """
        kept = self._kept()
        needed = {name for each in kept for name in each.model_parts or [str(each.model)]}
        needed |= {str(each.model) for each in (kept if joined is None else joined)}
        with reporting_disk_errors(self._run.path):
            for path in list(self._folder.glob("*")):
                if _OURS.fullmatch(path.name) and path.name not in needed:
                    remove(path)

    def _write_frozen(self, frozen: Frozen) -> list[str]:
        """Write the weights that the run lacks, and return the files that hold them all."""
        packs = sorted(path.name for path in self._folder.glob("frozen-*.npz"))
        homes = {digest: pack for pack in packs for digest in self._run.frozen_in(pack) or ()}
        if new := {digest: array for digest, array in frozen.items() if digest not in homes}:
            self.recurring_bytes += sum(array.nbytes for array in new.values()) if homes else 0
            pack = f"frozen-{hashlib.sha256(' '.join(sorted(new)).encode()).hexdigest()[:16]}.npz"
            self._writer.write_model_file(pack, partial(write_pack, new))
            self._run.packs[pack] = frozenset(new)
            homes.update(dict.fromkeys(new, pack))
        return sorted({homes[digest] for digest in frozen})

    def _kept(self) -> list[EvaluationRecord]:
        return list(filter(self._run.keeps_model, self._run.current_evaluations()))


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
