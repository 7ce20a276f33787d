"""Every kind of stream, made from a list of batches."""

import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import NamedTuple

import keras
import pytest


class Listed(keras.utils.PyDataset):
    def __init__(self, batches, **options):
        super().__init__(**options)
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, number):
        return self.batches[number]


class Loader:
    """As PyTorch's is: it can be iterated over again and again, and not indexed."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def looping(batches):
    yield from itertools.cycle(batches)


def tf_data(batches):
    import tensorflow as tf

    return functools.reduce(tf.data.Dataset.concatenate, map(tf.data.Dataset.from_tensors, batches))


def grain_data(batches):
    import grain

    return grain.MapDataset.source(batches)


def torch_loader(batches):
    import torch

    return torch.utils.data.DataLoader(batches, batch_size=None)


class Kind(NamedTuple):
    make: Callable
    is_endless: bool = False

    def steps(self, batches):
        return len(batches) if self.is_endless else None


def needs(library):
    return pytest.mark.skipif(not importlib.util.find_spec(library), reason=f"needs {library}")


def _kind(name, make, library="keras", is_endless=False):
    return pytest.param(Kind(make, is_endless), id=name, marks=needs(library))


KINDS = [
    _kind("PyDataset", Listed),
    _kind("workers", lambda batches: Listed(batches, workers=2)),
    _kind("generator", looping, is_endless=True),
    _kind("loader", Loader),
    _kind("tf.data", tf_data, "tensorflow"),
    _kind("repeated", lambda batches: tf_data(batches).repeat(), "tensorflow", is_endless=True),
    _kind("filtered", lambda batches: tf_data(batches).filter(lambda *_: True), "tensorflow"),
    _kind("grain", grain_data, "grain"),
    _kind("grain iterator", lambda batches: grain_data(batches).to_iter_dataset(), "grain"),
    _kind("torch", torch_loader, "torch"),
]


def in_batches(arrays, size):
    return [tuple(a[at : at + size] for a in arrays) for at in range(0, len(arrays[0]), size)]
