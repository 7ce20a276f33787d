"""What the user's code itself shows to be unsafe beside other evaluations.

The rules go by names. A false alarm costs only speed.
"""

import ast
import dis
import functools
import inspect
import linecache
import traceback
from types import CodeType, FunctionType

import keras

from tpu_magic.identity import bytecode
from tpu_magic.identity.provenance import is_users_file
from tpu_magic.identity.variables import variables_of

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_TIMERS = ("time", "perf_counter", "monotonic", "process_time", "thread_time")
CLOCKS = {*_TIMERS, *(f"{name}_ns" for name in _TIMERS), "default_timer", "now", "utcnow", "today"}
# `with` blocks that hold nothing, or only what each evaluation has to itself.
_HARMLESS_BLOCKS = frozenset(
    {"TemporaryDirectory", "NamedTemporaryFile", "open", "nullcontext", "suppress"}
    | {"catch_warnings", "redirect_stdout", "redirect_stderr"}
    | {"scope", "name_scope", "custom_object_scope", "CustomObjectScope"}
)


def hazard_in(function: FunctionType) -> str | None:
    """Why evaluations that call `function` must run one at a time, if its bytecode shows it."""
    code = function.__code__
    values = {variable.name: variable.value for variable in variables_of(function)}
    steps = [step for block in bytecode.nested(code) for step in dis.get_instructions(block)]
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for place, step in enumerate(steps):
        (action, _, scope), name = step.opname.partition("_"), step.argval
        if step.opname in (*_ATTRIBUTE_LOADS, "IMPORT_FROM") and name in CLOCKS:
            return f"they read a clock, `{name}`, which would run on while others train"
        if scope == "GLOBAL" or (scope == "DEREF" and name in code.co_freevars):
            if name in ("eval", "exec", "globals"):
                return f"they call `{name}`, which can reach any global"
            if action != "LOAD" or _changes(values.get(name), steps[place + 1 :]):
                return f"they change `{name}`"
    return None


def _changes(value: object, steps: list[dis.Instruction]) -> bool:
    """Whether the steps after loading `value` append to it, or set an attribute in it."""
    if isinstance(value, list):  # A snapshot would show that too, but only after all the training.
        return steps[0].argval == "append"
    action = next(step.opname for step in steps if step.opname not in _ATTRIBUTE_LOADS)
    # Each evaluation has its own settings of a global layer, such as `trainable`.
    return action == "STORE_ATTR" and not isinstance(value, keras.Layer)


def open_block() -> str | None:
    """The innermost `with` block that the user's code is in, unless it is harmless."""
    frames = traceback.walk_stack(inspect.currentframe())
    blocks = (text for at, line in frames for lines, text in _blocks_of(at.f_code) if line in lines)
    return next(blocks, None)


@functools.lru_cache(1024)
def _blocks_of(code: CodeType) -> list[tuple[range, str]]:
    try:
        source = linecache.getlines(code.co_filename) if is_users_file(code.co_filename) else []
        nodes = ast.walk(ast.parse("".join(source)))
    except SyntaxError:
        return []
    blocks = []
    for node in nodes:
        if isinstance(node, ast.With) and node.lineno > code.co_firstlineno:
            lines = range(node.body[0].lineno, (node.end_lineno or 0) + 1)
            for item in node.items:
                name = ast.unparse(getattr(item.context_expr, "func", item.context_expr))
                if name.rpartition(".")[2] not in _HARMLESS_BLOCKS:
                    blocks.append((lines, name))
    return blocks
