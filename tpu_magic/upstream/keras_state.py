"""Keras's thread-local state, and its backend's attention."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from tpu_magic.common.patching import patched
from tpu_magic.upstream.names import PrivateName

_STATE = "keras.src.backend.common.global_state"
_GET = PrivateName(_STATE, "get_global_attribute")
_SET = PrivateName(_STATE, "set_global_attribute")
_THREADING = PrivateName(_STATE, "threading")
_SESSION = PrivateName(_STATE, "GLOBAL_STATE_TRACKER", speeds_up="training together")
_NN = PrivateName("keras.src.backend", "nn")
_ATTENTION = PrivateName("keras.src.backend.nn", "dot_product_attention")

# What users set, as opposed to name counters, seeds and open calls. The public getters will not
# do: some settings have none, and that of the dtype policy fixes a policy that was still open.
_SETTINGS = (
    "dtype_policy",
    "flash_attention",
    "interactive_logging",
    "traceback_filtering",
    "safe_mode_saving",
    "custom_objects_scope_dict",
)


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.distributions: list[Any] = []  # One for each open scope of the thread.


_scopes = _Scopes()


class _State(threading.local):
    """One thread's `clear_session()` blanks the state of all. Each gets its own scope back."""

    def __init__(self) -> None:
        self.distribution = _scopes.distributions[-1] if _scopes.distributions else None


def session() -> Any:
    """The layer names in use, the global seed generator and any open scopes. None if it is gone."""
    return _SESSION.get()


def use_session(state: threading.local) -> None:
    setattr(sys.modules[_STATE], _SESSION.name, state)


def copy_of_session() -> threading.local:
    """Its lists are stacks of open scopes, which must not be shared."""
    state = threading.local()
    for name, value in vars(session()).items():
        setattr(state, name, list(value) if type(value) is list else value)
    return state


def thread_settings() -> dict[str, Any]:
    """The settings that belong to this thread, and that `clear_session()` forgets."""
    get = _GET.get()
    return {name: get(name) for name in _SETTINGS}


def set_thread_settings(settings: Mapping[str, Any]) -> None:
    assign = _SET.get()
    for name, value in settings.items():
        assign(name, value)


@contextmanager
def surviving_clear_session(distribution: Any = None) -> Iterator[None]:
    """Keep the thread's settings, and `distribution`, through each `clear_session()` of a block.

    This stands in for the `threading` module, from which that function takes its blank state.
    Wrapping the function itself would miss every `from keras.backend import clear_session`.
    """
    _THREADING.get()
    _scopes.distributions.append(distribution)
    try:
        with patched(import_module(_STATE), _THREADING.name, SimpleNamespace(local=_blank_state)):
            yield
    finally:
        _scopes.distributions.pop()


def _blank_state() -> threading.local:
    state = _State()
    vars(state).update(thread_settings())
    return state


def wrapping_attention(
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]],
) -> AbstractContextManager[None]:
    """Wrap the backend's function behind `keras.ops.dot_product_attention` for a block."""
    backend = import_module(_NN.home)
    nn = _NN.of(getattr(backend, "ops", backend))  # Later releases moved it down a level.
    return patched(nn, _ATTENTION.name, wrap(_ATTENTION.of(nn)))
