"""What workers and followers need of Ray, Keras and JAX to run in processes of their own."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from tpu_magic.common.patching import patched
from tpu_magic.upstream.keras_state import thread_settings
from tpu_magic.upstream.keras_trainer import all_layers
from tpu_magic.upstream.names import PrivateName

_CLUSTER_SWITCH = PrivateName("ray._private.ray_constants", "ENABLE_RAY_CLUSTER")
_NODE = PrivateName("ray._private.node", "Node")
_API_SERVER = PrivateName("ray._private.node.Node", "start_api_server")
_CLOUDPICKLE = "ray.cloudpickle.cloudpickle"
_GLOBALS = PrivateName(f"{_CLOUDPICKLE}.Pickler", "globals_ref")
# The classes that this process has pickled by value, such as a notebook's.
SENT_CLASSES = PrivateName(_CLOUDPICKLE, "_DYNAMIC_CLASS_TRACKER_BY_CLASS")
# The function by which a pickle gives such a class its methods.
FILL_CLASS = PrivateName(_CLOUDPICKLE, "_class_setstate")

# The function that starts the automatic names of layers and metrics anew.
RESET_NAMES = PrivateName("keras.src.utils.naming", "reset_uids")
# The public `iterations` is a quotient of it where gradients accumulate.
STEP_COUNTER = PrivateName("keras.Optimizer", "_iterations")
JAX_HAS_OPENED_DEVICES = PrivateName("jax._src.xla_bridge", "backends_are_initialized")
_GENERATORS = PrivateName("keras.Layer", "_seed_generators")
_VALUE = PrivateName("keras.Variable", "_value")
_ASSIGN = PrivateName("keras.Variable", "_direct_assign")
_HISTORY = PrivateName("keras.KerasTensor", "_keras_history")
_JAXLIB = PrivateName("jax._src.lib", "_jax")
_GLOO = PrivateName("jax._src.lib._jax", "make_gloo_tcp_collectives")


@contextmanager
def staying_local() -> Iterator[None]:
    """A block in which `ray.init` stays small, and neither listens nor calls beyond loopback."""
    node = _NODE.get()
    # Patching a name that Ray no longer reads would fail in silence.
    _API_SERVER.of(node)
    _CLUSTER_SWITCH.get()
    with (
        # Ray read this from RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER when it was imported.
        patched(import_module(_CLUSTER_SWITCH.home), _CLUSTER_SWITCH.name, False),
        # Without a dashboard, this server's one job is to ask three clouds' metadata addresses
        # where it runs, even with usage statistics off.
        patched(node, _API_SERVER.name, lambda *_, **__: None),
        # An autoscaler and a forwarder of logs, which a Ray of ours never uses, are half of what
        # it takes to start one. Should Ray rename them, they only start again.
        patched(node, "start_monitor", lambda *_, **__: None),
        patched(node, "start_log_monitor", lambda *_, **__: None),
    ):
        yield


def set_globals_to_send(pickler: object, module: ModuleType, scope: object) -> None:
    """Have the module's functions arrive with `scope` as their globals, and not a new dict."""
    _GLOBALS.of(pickler)[id(vars(module))] = scope


def custom_objects_in_scope() -> dict[str, Any]:
    """The objects of the open `custom_object_scope`. Importing Keras to ask could take the chip."""
    if "keras" not in sys.modules:
        return {}
    return dict(thread_settings()["custom_objects_scope_dict"] or {})


def is_input(tensor: Any) -> bool:
    """Whether a symbolic tensor was made by hand or by `keras.Input`, and not by a layer."""
    history = getattr(tensor, _HISTORY.name, None)
    return history is None or type(history.operation).__name__ == "InputLayer"


def seed_generators(model: Any) -> list[Any]:
    return [generator for layer in all_layers(model) for generator in _GENERATORS.of(layer)]


@contextmanager
def standing_in(variable: Any, start: Any, cast: Callable[[Any], Any]) -> Iterator[None]:
    """For a block, the variable reads and assigns a tensor."""
    _VALUE.of(variable)
    _ASSIGN.of(variable)
    with (
        patched(variable, _VALUE.name, start),
        patched(variable, _ASSIGN.name, lambda value: setattr(variable, _VALUE.name, cast(value))),
    ):
        yield


def gloo_listening_on(host: str) -> AbstractContextManager[None]:
    """A block in which JAX opens its devices."""
    jaxlib = _JAXLIB.get()
    return patched(jaxlib, _GLOO.name, functools.partial(_GLOO.of(jaxlib), hostname=host))
