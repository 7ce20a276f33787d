"""The key of a parameter's value, by which a stored trial is matched with a point of the grid.

The user's code counts with everything that it reads. A library's code counts by name, and a
library's object by the arguments that it was made with.
"""

import dataclasses
import inspect
from argparse import Namespace
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tpu_magic.common.process import process_state
from tpu_magic.identity import bytecode
from tpu_magic.identity.objects import is_default, is_on_disk, is_row_order
from tpu_magic.identity.provenance import (
    PLAIN,
    is_routine,
    is_users,
    is_users_code,
    library_name,
)
from tpu_magic.identity.variables import variables_of
from tpu_magic.identity.walker import Description, Walker, hash_of
from tpu_magic.upstream import tf_data_steps


def digest_of(value: Any) -> str:
    """One digest for a value and for whatever its code reads, as it was before any trial."""
    if type(value) in PLAIN:
        return hash_of(value)
    return before_trials("", value, digest_as_it_is(value))


def digest_as_it_is(value: Any) -> str:
    rules = KeyRules()
    own = rules.walker.of(value)
    rules.walker.met.clear()  # It is in a cycle, and would hold large arrays until a collection.
    return hash_of(own, *sorted(rules.variables.items())) if rules.variables else own


def digest_of_data(value: Any) -> str:
    return KeyRules().walker.of(value)


def remember_change(name: str, value: Any, before: str, after: str) -> None:
    """Trials have taken `value` from the digest `before` to the digest `after`.

    Keras builds a layer on its first call and negates a callback's `min_delta`. After a restart
    the same cell makes the unchanged value again, so that is the one to store and to compare.
    """
    if before != after:
        _origins()[name, id(value), after] = before


def before_trials(name: str, value: Any, digest: str) -> str:
    return _origins().get((name, id(value), digest), digest)


def _origins() -> dict[tuple[str, int, str], str]:
    # By id, to keep nothing alive. Another object with that id would need that digest too.
    return process_state().setdefault("digests before trials", {})


class KeyRules:
    def __init__(self) -> None:
        self.walker = Walker(self._describe)
        self.variables: dict[str, str] = {}  # The digest of each that the code reads, by name.
        self._followed: set[tuple[str, int]] = set()

    def _describe(self, value: Any) -> Description:
        if isinstance(value, ModuleType):
            return ["module", value.__name__.partition(".")[0]]
        if is_users_code(value):
            self._follow_code(value)
        return self.walker.contents(value) or from_outside(self.walker, value)

    def _follow_code(self, owner: Any) -> None:
        for variable in variables_of(owner):
            name, value, use = variable.name, variable.value, variable.use
            if variable.only_collects or not use.is_load:
                continue
            self._follow(name, value, value)
            if use.attribute and not isinstance(value, ModuleType | type) and not callable(value):
                with suppress(Exception):  # Such as `earlier_scan.best_params`.
                    if not callable(taken := getattr(value, use.attribute)):
                        self._follow(f"{name}.{use.attribute}", taken, value)

    def _follow(self, name: str, value: Any, owner: Any) -> None:
        if (name, id(owner)) in self._followed:
            return
        self._followed.add((name, id(owner)))
        digest = self.walker.of(value)
        # Two modules or two closures may each have a variable of this name.
        earlier = self.variables.get(name, digest)
        self.variables[name] = digest if earlier == digest else hash_of(earlier, digest)


def from_outside(walker: Walker, value: Any) -> Description:
    """An object by what it wraps, by its name, as an array, or by what it was made from."""
    # Arbitrary objects: a property or a conversion of theirs may raise anything.
    with suppress(Exception):
        if not isinstance(value, type) and (wrapped := getattr(value, "__wrapped__", None)):
            return ["wrapper", walker.of(wrapped)]
    if isinstance(value, type) or is_routine(value):
        return [library_name(value)]
    if isinstance(value, SimpleNamespace | Namespace):
        return ["namespace", walker.of(vars(value))]
    with suppress(Exception):
        if hasattr(value, "__array__") and not is_users(type(value)):
            return walker.array(value if is_on_disk(value) else np.asarray(value))
    attributes: dict[str, Any] = {}
    with suppress(Exception):
        attributes = key_attributes(value)
    return ["object", walker.of(type(value)), walker.of(attributes)]


def key_attributes(instance: Any) -> dict[str, Any]:
    kinds = type(instance).__mro__[:-1]
    own = [kind for kind in kinds if is_users(kind)]
    if not own:
        return _library_arguments(instance)
    state = getattr(instance, "__dict__", {})
    if dataclasses.is_dataclass(instance):
        state = {one.name: getattr(instance, one.name) for one in dataclasses.fields(instance)}
    elif len(own) < len(kinds):
        methods = [item for kind in own for item in vars(kind).values() if inspect.isfunction(item)]
        used = set().union(*(bytecode.names(method.__code__) for method in methods))
        state = {name: value for name, value in state.items() if name in used}
    return {name: value for name, value in state.items() if not is_row_order(value)}


def _library_arguments(instance: Any) -> dict[str, Any]:
    bases = {kind.__name__ for kind in type(instance).__mro__}
    if "DatasetV2" in bases:
        return tf_data_steps.key_fields(instance)
    if "Model" in bases and hasattr(instance, "weights"):
        return {"shapes": [tuple(weight.shape) for weight in instance.weights]}
    if hasattr(instance, "tocoo"):
        sparse = instance.tocoo()
        return {"sparse": (sparse.shape, sparse.row, sparse.col, sparse.data)}
    config = instance.get_config() if hasattr(instance, "get_config") else vars(instance)
    # Defaults are left out, so that an argument which an upgrade adds changes nothing.
    return {
        name: config[name]
        for name, parameter in inspect.signature(type(instance).__init__).parameters.items()
        if name in config and name != "name" and not is_default(config[name], parameter.default)
    }
