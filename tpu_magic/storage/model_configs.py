"""The `config.json` of a `.keras` file: its lambdas, and what tells one model from another."""

import base64
import copy
import marshal
from collections.abc import Container, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

Config = dict[str, Any]
# The only key for a model that Keras cannot describe. Its value lists the weights' shapes.
WEIGHTS_ONLY = "weights_only"
# Before the name of a user's function that Keras would take for one of its own.
OWN = "own>"
_SETTINGS = {"compile_config", "build_config"}
_INCIDENTAL = {"code", "seed", "shared_object_id"}


def lambdas_in(config: Config) -> dict[str, Config]:
    """Each lambda's entry, under a name made from its place in `config`."""
    return {
        f"<lambda at {place}>": entry
        for place, entry in _entries(config)
        if entry.get("class_name") == "__lambda__"
    }


def functions_in(config: Config) -> set[str]:
    """The names of the functions and lambdas that it refers to."""
    entries = (entry for _, entry in _entries(config) if entry.get("class_name") == "function")
    return {str(entry.get("config")) for entry in entries} | lambdas_in(config).keys()


def classes_in(config: Config, *, compiled: bool) -> set[str]:
    """The names of the classes that it refers to, and that are not Keras's own."""
    entries = (entry for _, entry in _entries(config, skipped=() if compiled else _SETTINGS))
    own = (entry for entry in entries if not str(entry.get("module")).startswith("keras"))
    return {
        str(each.get("registered_name")) for each in own if each.get("class_name") != "function"
    }


def under_stored_names(definitions: Mapping[str, Any], config: Config) -> dict[str, Any]:
    named = functions_in(config)
    return {OWN + name if OWN + name in named else name: it for name, it in definitions.items()}


def parts_of(entry: Config) -> list[Any]:
    """A lambda's code, defaults and closure. A `Lambda` layer stores them in a form of its own."""
    stored = entry["config"]
    return list(stored.get("value") or map(stored.get, ("code", "defaults", "closure")))


def is_stored_as(function: FunctionType, entry: Config) -> bool:
    """Whether the entry has the function's instructions. It is read, and never run."""

    def essence(code: CodeType) -> tuple[Any, ...]:
        constants = [value for value in code.co_consts if not isinstance(value, CodeType)]
        return code.co_code, code.co_names, constants

    try:
        stored = marshal.loads(base64.b64decode(parts_of(entry)[0]))
        return essence(stored) == essence(function.__code__)
    except (AttributeError, EOFError, TypeError, ValueError):
        return False


def with_lambdas_by_name(config: Config, names: Container[str]) -> Config:
    """A copy in which those lambdas refer to `custom_objects`, in place of their stored code."""
    config = copy.deepcopy(config)
    for name, entry in lambdas_in(config).items():
        if name in names:
            entry.clear()
            entry.update(
                module="builtins", class_name="function", config=name, registered_name=name
            )
    return config


def outline(config: Config) -> list[Any]:
    """What the same code gives each time, before and after training: kinds and sizes, not rates."""
    parts: list[Any] = []
    for _, entry in _entries(config, skipped=_SETTINGS):
        sizes = {k: v for k, v in entry.items() if type(v) is int and k not in _INCIDENTAL}
        parts += [entry.get("class_name"), entry.get(WEIGHTS_ONLY), sizes]
        if entry.get("class_name") == "__lambda__":
            parts += parts_of(entry)[1:]
    return [part for part in parts if part]


def _entries(
    value: Any, place: str = "", skipped: Container[str] = ()
) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield place, value
        for key, item in value.items():
            if key not in skipped:
                yield from _entries(item, f"{place}/{key}", skipped)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _entries(item, f"{place}/{index}", skipped)
