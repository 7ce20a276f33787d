"""What a function's code does with each global or enclosing variable: read it, or change it."""

import dis
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from types import CodeType

from tpu_magic.identity.bytecode import nested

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
    path: tuple[str, ...] = ()  # The attributes taken from it, as in `config.data.rate`.
    method: str | None = None  # One that changes a container, as in `log[key].append(score)`.
    stores: bool = False  # Sets or deletes an item or attribute, as in `log[key] = score`.
    is_statement: bool = False  # It changes the object and passes on nothing from it.

    @property
    def attribute(self) -> str | None:
        return self.path[0] if self.path else None


def uses(code: CodeType, local_names: Collection[str] = ()) -> Iterator[Use]:
    """In the order of the code, inner functions last. Reads of `local_names` are included."""
    for block in nested(code):
        steps = [s for s in dis.get_instructions(block) if s.opname not in ("EXTENDED_ARG", "NOP")]
        starting_at: dict[object, list[int]] = {}
        for index, step in enumerate(steps):
            starting_at.setdefault(_start(step), []).append(index)
        for index, step in enumerate(steps):
            action, _, scope = step.opname.partition("_")
            is_enclosed = scope == "DEREF" and step.argval in code.co_freevars
            is_local = scope.startswith(("FAST", "DEREF"))
            if is_local and isinstance(step.argval, tuple):  # Two instructions in one.
                first, second = step.argval
                if action == "LOAD" and first in local_names:
                    yield Use(first)
                if "LOAD" in scope and second in local_names:
                    yield Use(second, path=_path(steps, index))
            elif action == "LOAD":
                is_asked_for = is_local and step.argval in local_names
                if scope in ("GLOBAL", "NAME") or is_enclosed or is_asked_for:
                    # Whatever is done to `log[key].rows` begins in the source where `log` does.
                    done = [steps[later] for later in starting_at[_start(step)] if later > index]
                    yield _load(step.argval, _path(steps, index), done)
            elif action in ("STORE", "DELETE") and (scope == "GLOBAL" or is_enclosed):
                yield Use(step.argval, is_load=False)


def _load(name: str, path: tuple[str, ...], done: list[dis.Instruction]) -> Use:
    taken = [step.argval for step in done if step.opname in _ATTRIBUTE_LOADS]
    method = next((each for each in taken if each in _METHODS_THAT_CHANGE), None)
    stores = any(step.opname in _STORES for step in done)
    is_dropped = method is not None and any(step.opname == "POP_TOP" for step in done)
    return Use(name, path=path, method=method, stores=stores, is_statement=stores or is_dropped)


def _path(steps: list[dis.Instruction], index: int) -> tuple[str, ...]:
    following = islice(steps, index + 1, None)
    return tuple(step.argval for step in takewhile(_takes_attribute, following))


def _takes_attribute(step: dis.Instruction) -> bool:
    return step.opname in _ATTRIBUTE_LOADS


def _start(step: dis.Instruction) -> object:
    where = step.positions
    if where is None or where.col_offset is None:
        return step.offset
    return where.lineno, where.col_offset
