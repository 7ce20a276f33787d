"""Evaluating a saved model on the CPU, without ever opening an accelerator."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from tpu_magic.backends import choose_backend, load_backend
from tpu_magic.backends.detection import find_tpu
from tpu_magic.common.errors import TpuMagicError, first_cause
from tpu_magic.common.notices import notify
from tpu_magic.connection import current_runtime
from tpu_magic.data.arrays import map_leaves
from tpu_magic.data.digest import digest_of
from tpu_magic.data.kinds import is_stream
from tpu_magic.data.table import Table
from tpu_magic.upstream.train_internals import custom_objects_in_scope, jax_has_opened_devices

# TensorFlow takes its devices as it is imported, which Keras may do on either backend.
_NO_ACCELERATOR = {
    "CUDA_VISIBLE_DEVICES": "",
    "TPU_LOAD_LIBRARY": "0",
    "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": "",
}


def read_data(x: Any, y: Any) -> Table:
    # Before NumPy sees it, which would read a whole dataset into memory.
    if x is None or is_stream(x):
        raise TpuMagicError(
            f"`x` is a {type(x).__name__}, and `follow` needs the same rows for every "
            "checkpoint. Pass arrays; `numpy.load(FILE, mmap_mode='r')` keeps one on disk."
        )
    table = Table.read({"x": x, "y": y})
    return replace(table, arrays=map_leaves(_in_native_order, table.arrays))


def fingerprint(data: Table) -> str:
    """A digest that names a follower's record, so it must never change for the same data."""
    arrays = sorted(dict(data.named_arrays()).items())
    return digest_of((f"{name} {a.dtype.str} {a.shape}", a) for name, a in arrays)[:16]


def _in_native_order(array: Any) -> Any:
    """IDX and FITS files are big-endian, which the backends refuse."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def objects_in_scope() -> dict[str, Any]:
    """The objects of the open `custom_object_scope`. Importing Keras to ask could take the chip."""
    return custom_objects_in_scope() if "keras" in sys.modules else {}


def evaluate(path: Path, data: Table, objects: dict[str, Any]) -> dict[str, Any]:
    """The metrics of the model in `path`, as floats, or as lists where there is one per class."""
    with _on_cpu():
        model = _load(path, objects | custom_objects_in_scope())
        try:
            logs = model.evaluate(*data.arrays, verbose=0, return_dict=True)
        except Exception as error:  # Each backend has its own errors for a wrong shape or type.
            raise TpuMagicError(
                f"Cannot evaluate {path.name} on this data. Pass `x` and `y` in the form that the "
                f"model was trained on. Keras said: {error}"
            ) from error
        return {name: np.asarray(value, float).tolist() for name, value in logs.items()}


def _load(path: Path, objects: dict[str, Any]) -> Any:
    import keras

    try:
        model = keras.saving.load_model(path, objects)
    except Exception as error:
        raise TpuMagicError(
            f"Cannot load {path.name}. If it has layers, losses or metrics of your own, call "
            "`follow` from Python, after registering them or inside "
            f"`keras.saving.custom_object_scope`. Keras said: {first_cause(error)}"
        ) from error
    if not getattr(model, "compiled", False):
        raise TpuMagicError(
            f"{path.name} has no loss or metrics to evaluate. Compile the model before saving it."
        )
    return model


@contextmanager
def _on_cpu() -> Iterator[None]:
    name = choose_backend()
    # Only for the block: a trainer that this process starts later must inherit its accelerator.
    with mock.patch.dict(os.environ, _NO_ACCELERATOR):
        load_backend(name)
        with _jax_on_cpu() if name == "jax" else _tensorflow_on_cpu():
            yield


@contextmanager
def _jax_on_cpu() -> Iterator[None]:
    import jax
    import keras

    from tpu_magic.backends.attention import correct_attention

    if keras.distribution.distribution() is not None:  # Under `%%tpu`, whose devices are ours.
        yield
        return
    # JAX opens every platform at its first operation, whichever device that is for.
    if not jax_has_opened_devices() and jax.config.jax_platforms != "cpu":
        jax.config.update("jax_platforms", "cpu")
        _say_tpu_is_left()
    with jax.default_device(jax.devices("cpu")[0]), correct_attention():
        yield


@contextmanager
def _tensorflow_on_cpu() -> Iterator[None]:
    tf = sys.modules["tensorflow"]
    if tf.distribute.has_strategy():  # Under `%%tpu`, whose devices are ours.
        yield
        return
    with tf.device("/CPU:0"):
        yield


def _say_tpu_is_left() -> None:
    if current_runtime() is None and (tpu := find_tpu()):
        notify(f"This process leaves the {tpu} to the trainer, and stays on the CPU until it ends.")
