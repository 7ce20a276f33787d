"""Keeping the distribution and the dtype policy through `clear_session()`."""

import threading
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

from keras.src.backend.common import global_state

from tpu_magic.common.patching import patched


def surviving_clear_session(distribution: Any = None) -> AbstractContextManager[None]:
    """Stand in for the `threading` module, from which `clear_session` takes its blank state.

    Wrapping the function itself would miss every `from keras.backend import clear_session`.
    """

    def blank_state() -> threading.local:
        state = threading.local()
        state.dtype_policy = global_state.get_global_attribute("dtype_policy")
        state.distribution = distribution  # Newer Keras has unset it in the old state by now.
        return state

    return patched(global_state, "threading", SimpleNamespace(local=blank_state))
