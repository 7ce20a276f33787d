"""What a function's code does and reads, apart from its comments, docstrings and layout.

Bytecode is what really runs. Source text may be missing, or newer than the function.
"""

import dis
from bisect import bisect_left
from collections.abc import Iterator
from itertools import count
from types import CodeType
from typing import Any, NamedTuple

# Whether the compiler emits these depends on where lines break.
_PADDING = {"NOP", "EXTENDED_ARG", "NOT_TAKEN"}
_JUMPS = {dis.opname[code] for code in dis.hasjrel}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")


class NameUse(NamedTuple):
    """One place where the code names a variable."""

    name: str
    is_load: bool  # Otherwise the name is assigned or deleted.
    path: tuple[str, ...]  # The attributes taken from it, as in `config.data.rate`.
    sets_attribute: bool  # As `config.data.rate = 1` does.


def operations(code: CodeType) -> list[tuple[str, Any]]:
    """The instructions, with jumps and `try` blocks counted in instructions, not in bytes."""
    steps = _steps(code)
    offsets = [offset for offset, _, _ in steps]
    listing = [
        (name, bisect_left(offsets, argument) if name in _JUMPS else argument)
        for _, name, argument in steps
    ]
    for block in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        bounds = [bisect_left(offsets, offset) for offset in (block.start, block.end, block.target)]
        listing.append(("try", bounds))
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [("arguments", arguments), *listing]


def imports(code: CodeType) -> Iterator[tuple[str, str | None]]:
    """The module and the member of each import: ("a.b", None), or (".a", "b") after a `from`."""
    steps = _all_steps(code)
    for index, (_, operation, module) in enumerate(steps):
        if operation == "IMPORT_NAME":
            level, members = steps[index - 2][2], steps[index - 1][2]
            for member in members or [None]:
                yield "." * level + module, member


def uses(code: CodeType) -> Iterator[NameUse]:
    """The uses of global and enclosing variables, in the code's order and inner functions last."""
    steps = _all_steps(code)
    for index, (_, operation, name) in enumerate(steps):
        is_enclosed = operation.endswith("DEREF") and name in code.co_freevars
        if is_enclosed or "GLOBAL" in operation or operation == "LOAD_NAME":
            end = next(at for at in count(index + 1) if steps[at][1] not in _ATTRIBUTE_LOADS)
            path = tuple(attribute for _, _, attribute in steps[index + 1 : end])
            yield NameUse(name, operation.startswith("LOAD"), path, steps[end][1] == "STORE_ATTR")


def texts(code: CodeType) -> list[str]:
    """The strings that the code uses, which a docstring is not."""
    constants = [value for _, operation, value in _all_steps(code) if operation.endswith("_CONST")]
    items = (item for each in constants for item in (each if type(each) is tuple else [each]))
    return [item for item in items if isinstance(item, str)]


def names(code: CodeType) -> set[str]:
    """Every name that could be an attribute."""
    return {name for block in _nested(code) for name in block.co_names}


def attributes_read(code: CodeType) -> set[str]:
    return {name for _, operation, name in _all_steps(code) if operation in _ATTRIBUTE_LOADS}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _all_steps(code: CodeType) -> list[tuple[int, str, Any]]:
    return [step for block in _nested(code) for step in _steps(block)]


def _steps(code: CodeType) -> list[tuple[int, str, Any]]:
    """The offset, operation and argument of each instruction that the layout has no say in."""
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
