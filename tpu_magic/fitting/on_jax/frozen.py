"""A model's frozen weights: known by their content, and held once however many models have them.

Keras's own steps delete the arrays that they are given. So a variable borrows another's array
only inside a call of the fast path, and gets one of its own back before anything else runs a step.
"""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import jax

from tpu_magic.data.weights import array_digest, copy_on_device
from tpu_magic.upstream.keras_variables import set_values, values_of

# Less than this is not worth holding once. It stays in the state, where it may differ by trial.
MIN_BYTES = 1 << 20
_MIN_LENT_BYTES = 16 << 10


@dataclass(eq=False)
class _SharedArray:
    key: Hashable
    array: jax.Array
    holders: dict[int, Any] = field(default_factory=dict)  # Variables, by id.


_by_content: dict[Hashable, _SharedArray] = {}
_by_holder: dict[int, _SharedArray] = {}


def digests_of(variables: list[Any]) -> tuple[str, ...]:
    return tuple(map(array_digest, values_of(variables)))


def hold_once(variables: list[Any], but: Collection[int]) -> None:
    """Let go of each array whose equal another model holds, until `take_back`.

    `but` has the ids of the variables that nothing would take back.
    """
    for variable, array in zip(variables, values_of(variables), strict=True):
        is_lent = id(variable) in _by_holder and _by_holder[id(variable)].array is array
        if is_lent or array.nbytes < _MIN_LENT_BYTES or id(variable) in but:
            continue
        take_back([variable])
        key = array_digest(array), array.sharding
        if key not in _by_content or _by_content[key].array.is_deleted():
            _by_content[key] = _SharedArray(key, array)
        shared = _by_holder[id(variable)] = _by_content[key]
        shared.holders[id(variable)] = variable
        set_values([variable], [shared.array])


def unshare(model: Any) -> None:
    if _by_holder:  # Listing a model's variables takes longer than a small step.
        take_back(model.variables)


def take_back(variables: Iterable[Any]) -> None:
    """Give each of these an array that no other variable has."""
    for variable in variables:
        if shared := _by_holder.pop(id(variable), None):
            del shared.holders[id(variable)]
            if not shared.holders and _by_content.get(shared.key) is shared:
                del _by_content[shared.key]
            elif values_of([variable])[0] is shared.array and not shared.array.is_deleted():
                set_values([variable], [copy_on_device(shared.array)])
