"""What a function's code does and reads, apart from its comments, docstrings and layout.

Bytecode is what really runs. Source text may be missing, or newer than the function.
"""

import dis
from bisect import bisect_left
from collections.abc import Collection, Iterator
from itertools import islice, takewhile
from types import CodeType
from typing import Any, NamedTuple

# Whether the compiler emits these depends on where lines break.
_PADDING = {"NOP", "EXTENDED_ARG", "NOT_TAKEN"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class Use(NamedTuple):
    """One place where the code names a variable."""

    name: str
    is_load: bool = True  # Otherwise the name is assigned or deleted.
    path: tuple[str, ...] = ()  # The attributes taken from it, as in `config.data.rate`.


def operations(code: CodeType) -> list[tuple[str, Any]]:
    """The instructions, with jumps and `try` blocks counted in instructions, not in bytes."""
    steps = _steps(code)
    offsets = [offset for offset, _, _ in steps]
    listing = [
        (name, bisect_left(offsets, argument) if _is_jump(name) else argument)
        for _, name, argument in steps
    ]
    for block in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        bounds = [bisect_left(offsets, offset) for offset in (block.start, block.end, block.target)]
        listing.append(("try", bounds))
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [("arguments", arguments), *listing]


def imports(code: CodeType) -> list[str]:
    steps = (step for block in nested(code) for step in _steps(block))
    return [module for _, operation, module in steps if operation == "IMPORT_NAME" and module]


def import_statements(code: CodeType) -> Iterator[tuple[str, str, str | None]]:
    """For each name that an import binds: that name, the module, and the member taken from it."""
    for block in nested(code):
        steps = _steps(block)
        module = ""
        for index, (_, operation, argument) in enumerate(steps[:-1]):
            _, following, alias = steps[index + 1]
            if operation == "IMPORT_NAME":
                level, members = steps[index - 2][2], steps[index - 1][2]
                module = "." * level + argument
            if operation in ("IMPORT_NAME", "IMPORT_FROM") and following.startswith("STORE_"):
                if members:  # from a.b import c
                    yield alias, module, argument
                elif operation == "IMPORT_FROM":  # import a.b as c
                    yield alias, module, None
                else:
                    yield alias, module.partition(".")[0], None


def uses(code: CodeType, local_names: Collection[str] = ()) -> Iterator[Use]:
    """In the order of the code, inner functions last. Reads of `local_names` are included."""
    for block in nested(code):
        steps = [s for s in dis.get_instructions(block) if s.opname not in ("EXTENDED_ARG", "NOP")]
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
                    yield Use(step.argval, path=_path(steps, index))
            elif action in ("STORE", "DELETE") and (scope == "GLOBAL" or is_enclosed):
                yield Use(step.argval, is_load=False)


def texts(code: CodeType) -> list[str]:
    """The strings that the code uses, which a docstring is not."""
    steps = (step for block in nested(code) for step in _steps(block))
    constants = [argument for _, operation, argument in steps if operation.endswith("_CONST")]
    items = (item for each in constants for item in (each if type(each) is tuple else [each]))
    return [item for item in items if isinstance(item, str)]


def names(code: CodeType) -> set[str]:
    """Every name that could be an attribute."""
    return {name for block in nested(code) for name in block.co_names}


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _steps(code: CodeType) -> list[tuple[int, str, Any]]:
    steps: list[tuple[int, str, Any]] = []
    for step in dis.get_instructions(code):
        name, argument = step.opname.replace("_BORROW", ""), step.argval
        if step.opcode in dis.hasconst and step.arg is not None:
            argument = code.co_consts[step.arg]
        if name == "STORE_NAME" and argument in ("__firstlineno__", "__doc__"):
            steps.pop()
        elif name.count("_FAST") == 2:  # Two instructions that are fused only within a line.
            first, _, second = name.partition("_FAST_")
            steps += [
                (step.offset, f"{first}_FAST", argument[0]),
                (step.offset, second, argument[1]),
            ]
        elif name not in _PADDING:
            steps.append((step.offset, name, argument))
    return steps


def _is_jump(name: str) -> bool:
    return dis.opmap.get(name) in dis.hasjrel


def _path(steps: list[dis.Instruction], index: int) -> tuple[str, ...]:
    taken = takewhile(lambda step: step.opname in _ATTRIBUTE_LOADS, islice(steps, index + 1, None))
    return tuple(step.argval for step in taken)
