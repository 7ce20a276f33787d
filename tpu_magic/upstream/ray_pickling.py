"""The workings of the cloudpickle that comes with Ray."""

from types import ModuleType

from tpu_magic.upstream.names import PrivateName

_MODULE = "ray.cloudpickle.cloudpickle"
_SENT_CLASSES = PrivateName(_MODULE, "_DYNAMIC_CLASS_TRACKER_BY_CLASS")
_FILL_CLASS = PrivateName(_MODULE, "_class_setstate")
_GLOBALS = PrivateName(f"{_MODULE}.Pickler", "globals_ref")


def classes_sent_by_value() -> set[type]:
    """The classes that this process has pickled by value, such as a notebook's."""
    return set(_SENT_CLASSES.get())


def fills_a_class(function: object) -> bool:
    """Whether it is the function by which a pickle gives a class its methods."""
    return function is _FILL_CLASS.get()


def set_globals_to_send(pickler: object, module: ModuleType, scope: object) -> None:
    """Have the module's functions arrive with `scope` as their globals, and not a new dict."""
    _GLOBALS.of(pickler)[id(vars(module))] = scope
