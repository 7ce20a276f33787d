"""What a function's code does with each global or enclosing variable: read it, or change it."""

import dis
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

from tpu_magic.scanning.identity.bytecode import nested

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_STORES = ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_SUBSCR", "DELETE_ATTR")
_METHODS_THAT_CHANGE = {
    *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "put"),
}


@dataclass(frozen=True)
class Use:
    """One place where the code names a variable."""

    name: str
    is_load: bool = True  # Otherwise the name is assigned or deleted.
    attribute: str | None = None  # The one taken from it, as in `config.rate`.
    method: str | None = None  # One that changes a container, as in `log[key].append(score)`.
    stores: bool = False  # Sets or deletes an item or attribute, as in `log[key] = score`.
    key: str | None = None  # The first item or attribute, if the code spells it out.
    is_statement: bool = False  # It changes the object and passes on nothing from it.


def uses(code: CodeType) -> Iterator[Use]:
    """In the order of the code, that of its inner functions and classes last."""
    for block in nested(code):
        steps = [s for s in dis.get_instructions(block) if s.opname not in ("EXTENDED_ARG", "NOP")]
        starting_at: dict[object, list[int]] = {}
        for index, step in enumerate(steps):
            starting_at.setdefault(_start(step), []).append(index)
        for index, step in enumerate(steps):
            action, _, scope = step.opname.partition("_")
            is_enclosed = scope == "DEREF" and step.argval in code.co_freevars
            if action == "LOAD" and (scope in ("GLOBAL", "NAME") or is_enclosed):
                # Whatever is done to `log[key].rows` begins in the source where `log` does.
                chain = [later for later in starting_at[_start(step)] if later > index]
                yield _load(steps, index, chain)
            elif action in ("STORE", "DELETE") and (scope == "GLOBAL" or is_enclosed):
                yield Use(step.argval, is_load=False)


def _load(steps: list[dis.Instruction], index: int, chain: list[int]) -> Use:
    following = steps[index + 1]
    done = [steps[later] for later in chain]
    taken = [step.argval for step in done if step.opname in _ATTRIBUTE_LOADS]
    method = next((name for name in taken if name in _METHODS_THAT_CHANGE), None)
    stores = any(step.opname in _STORES for step in done)
    is_dropped = any(step.opname == "POP_TOP" for step in done)
    return Use(
        name=steps[index].argval,
        attribute=following.argval if following.opname in _ATTRIBUTE_LOADS else None,
        method=method,
        stores=stores,
        key=_key(steps, index, chain),
        is_statement=stores or (method is not None and is_dropped),
    )


def _key(steps: list[dis.Instruction], index: int, chain: list[int]) -> str | None:
    following = steps[index + 1]
    if following.opname in ("STORE_ATTR", "DELETE_ATTR", *_ATTRIBUTE_LOADS):
        return None if following.argval in _METHODS_THAT_CHANGE else following.argval
    is_text = following.opname == "LOAD_CONST" and isinstance(following.argval, str)
    return following.argval if is_text and index + 2 in chain else None


def _start(step: dis.Instruction) -> object:
    where = step.positions
    if where is None or where.col_offset is None:
        return step.offset
    return where.lineno, where.col_offset
