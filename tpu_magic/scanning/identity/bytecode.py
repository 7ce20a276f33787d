"""What a function's code does and reads, apart from its comments, docstrings and layout.

Bytecode is what really runs. Source text may be missing, or newer than the function.
"""

import dis
from bisect import bisect_left
from collections.abc import Iterator
from types import CodeType
from typing import Any

# Whether the compiler emits these depends on where lines break.
_PADDING = {"NOP", "EXTENDED_ARG", "NOT_TAKEN"}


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
