"""The start of a local Ray, and the workings of the cloudpickle that comes with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from tpu_magic.common.patching import patched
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
