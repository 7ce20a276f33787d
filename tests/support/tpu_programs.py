"""The product's own programs, made as they would be for a TPU. Only the upload is left out."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import jax
import keras
import numpy as np
from jax import export
from keras import layers
from support.fitting import runtime_of
from support.keras_on_tpu import keras_sees_a_tpu
from support.libtpu import TPUS, mesh_of

from tpu_magic.data.batches import TableBatches
from tpu_magic.data.table import Table
from tpu_magic.fitting import device_memory
from tpu_magic.fitting.engine import build
from tpu_magic.fitting.on_jax import resident_rows
from tpu_magic.fitting.on_jax.planning import JaxPasses
from tpu_magic.fitting.on_jax.requests import Executor
from tpu_magic.fitting.on_jax.state import Placement

# Each is (the shape of x, its type), with one class label for each row.
TABLES = [
    ((50_000, 32, 32, 3), "float32"),
    ((12_000, 224, 224, 3), "uint8"),
    ((40_000_000, 10), "float32"),
]


class _NotUploaded:
    def __init__(self, placement, array):
        pass


@contextmanager
def on_tpu(tpu):
    """The scope, with Keras on its TPU branches. Yields the placement to compile for."""
    mesh = mesh_of(tpu)
    with (
        _as_for_a_tpu(mesh.size),
        mock.patch.object(jax.Device, "memory_stats", return_value={"bytes_limit": TPUS[tpu][1]}),
    ):
        yield Placement(mesh)


@contextmanager
def on_stand_ins(count):
    """The same without libtpu: virtual devices that the product takes for TPUs."""
    chip = SimpleNamespace(platform="tpu", memory_stats=lambda: {"bytes_limit": 16 * 10**9})
    with _as_for_a_tpu(count):
        placement = Placement()
        vars(placement)["device"] = chip
        yield placement


def exported_for_tpu(lower):
    """The text of the program that `lower()` makes, lowered by JAX's rules for a TPU."""
    jit = jax.jit

    def exporting(function, **options):
        return SimpleNamespace(lower=export.export(jit(function, **options), platforms=["tpu"]))

    with mock.patch.object(jax, "jit", exporting):
        exported = lower()
    assert exported.platforms == ("tpu",)
    return exported.mlir_module()


@contextmanager
def _as_for_a_tpu(count):
    with (
        keras_sees_a_tpu(),
        runtime_of(count).scope(),
        mock.patch.object(resident_rows, "_put", _NotUploaded),
    ):
        try:
            yield
        finally:
            device_memory.drop_tables()


def blank_table(shape, dtype):
    """Zeros that take no memory."""
    x = np.broadcast_to(np.zeros(shape[1:], dtype), shape)
    return Table((x, np.zeros(shape[0], "int32")), shape[0])


def fit_programs(model, placement, batch_size, training, validation=None):
    """Those of one `fit`: the whole batches first."""
    feeds = {"train": TableBatches(training, batch_size, None, 10, shuffle=True, continues=True)}
    if validation is not None:
        feeds["test"] = TableBatches(validation, batch_size, None, 10)
    build(model, feeds["train"].sample())
    passes = JaxPasses(model, placement)
    with mock.patch.object(Executor, "expect"):  # They could not be compiled for these devices.
        passes.prepare(feeds)
    return passes.programs()


def reader_of(shape, dtype):
    """A small model for one of `TABLES`."""
    if dtype == "uint8":  # A convolution over these images would take minutes to compile.
        hidden = [layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(8)]
    elif len(shape) == 4:
        hidden = [layers.Conv2D(16, 3, 2), layers.GlobalAveragePooling2D()]
    else:
        hidden = [layers.Dense(8)]
    model = keras.Sequential([keras.Input(shape[1:], dtype=dtype), *hidden])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def dense_in_bfloat16():
    keras.config.set_dtype_policy("mixed_bfloat16")
    inputs = keras.Input((64,))
    return inputs, layers.Dropout(0.2)(layers.Dense(32, "relu")(inputs))


def convolution_with_batch_normalisation():
    inputs = keras.Input((8, 8, 3))
    hidden = layers.BatchNormalization()(layers.Conv2D(8, 3, activation="relu")(inputs))
    return inputs, layers.GlobalAveragePooling2D()(hidden)


def embedding_attention_and_recurrence():
    inputs = keras.Input((128,), dtype="int32")  # The length at which Keras picks its kernel.
    hidden = layers.Embedding(50, 8)(inputs)
    return inputs, layers.GRU(8)(layers.MultiHeadAttention(1, 8)(hidden, hidden))


def frozen_convolutions_and_lora():
    inputs = keras.Input((16, 16, 3))
    hidden = layers.Conv2D(32, 3, activation="relu", trainable=False)(inputs)
    adapted = layers.Dense(24, lora_rank=2)
    return inputs, adapted(layers.GlobalAveragePooling2D()(hidden))


MODELS = [
    dense_in_bfloat16,
    convolution_with_batch_normalisation,
    embedding_attention_and_recurrence,
]


def classifier(body):
    inputs, hidden = body()
    model = keras.Model(inputs, layers.Dense(3, "softmax", dtype="float32")(hidden))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def rows_for(model, count):
    return blank_table((count, *model.input.shape[1:]), model.input.dtype)
