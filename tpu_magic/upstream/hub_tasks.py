"""The `fit` of KerasHub's tasks, which applies `validation_split` before Keras's `fit` sees it."""

from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tpu_magic.common.patching import patched
from tpu_magic.upstream.names import PrivateName

_SPLIT = PrivateName("keras_hub.src.utils.pipeline_model", "_train_validation_split")


def holding_no_rows_back() -> AbstractContextManager[None]:
    """In this block, `validation_split` leaves its rows among the training rows too."""
    if find_spec("keras_hub") is None:
        return nullcontext()
    split = _SPLIT.get()

    def keeping_all(arrays: Any, validation_split: float) -> tuple[Any, Any]:
        return arrays, split(arrays, validation_split)[1]

    return patched(import_module(_SPLIT.home), _SPLIT.name, keeping_all)
