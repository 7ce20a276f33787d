"""The `config.json` of a `.keras` file: its lambdas, and what tells one model from another."""

from collections.abc import Container, Iterator
from typing import Any

Config = dict[str, Any]
# The only key for a model that Keras cannot describe. Its value lists the weights' shapes.
WEIGHTS_ONLY = "weights_only"
_SETTINGS = {"compile_config", "build_config"}


def lambdas_in(config: Config) -> dict[str, Config]:
    """Each lambda's entry, under a name made from its place in `config`."""
    return {
        f"<lambda at {place}>": entry
        for place, entry in _entries(config)
        if entry.get("class_name") == "__lambda__"
    }


def code_of(entry: Config) -> str:
    """A `Lambda` layer stores its function in one form, and everything else in another."""
    stored = entry["config"]
    return str(stored["code"] if "code" in stored else stored["value"][0])


def refer_by_name(entry: Config, name: str) -> None:
    """Replace a lambda's stored code by a reference to one of the `custom_objects`."""
    entry.clear()
    entry.update(module="builtins", class_name="function", config=name, registered_name=name)


def outline(config: Config) -> list[Any]:
    """What the same code gives each time, before and after training: no names, rates or flags."""
    parts: list[Any] = []
    for _, entry in _entries(config, skipped=_SETTINGS):
        parts += [entry[key] for key in ("class_name", "closure", WEIGHTS_ONLY) if key in entry]
    return parts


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
