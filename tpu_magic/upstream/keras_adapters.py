"""Keras's reader of PyDatasets, which has the workers, the shuffling and the epoch hooks."""

from collections.abc import Iterator
from typing import Any

from tpu_magic.upstream.names import PrivateName

_ADAPTER = PrivateName("keras.src.trainers.data_adapters.py_dataset_adapter", "PyDatasetAdapter")
_LENGTH, _BEGIN, _END, _ITEMS = (
    PrivateName("keras.PyDatasetAdapter", name)
    for name in ("num_batches", "on_epoch_begin", "on_epoch_end", "_get_iterator")
)


class PyDatasetReader:
    def __init__(self, dataset: Any, shuffle: bool) -> None:
        self._adapter = _ADAPTER.get()(dataset, shuffle=shuffle)

    @property
    def length(self) -> int | None:
        return _LENGTH.of(self._adapter)

    def begin_epoch(self) -> None:
        _BEGIN.of(self._adapter)()

    def end_epoch(self) -> None:
        _END.of(self._adapter)()

    def items(self) -> Iterator[Any]:
        return iter(_ITEMS.of(self._adapter)())
