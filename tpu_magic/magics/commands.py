"""`%tpu`, `%%tpu` and `%%tpu_scan`. Their docstrings are what `%tpu?` shows."""

import ast
import inspect
import io
import platform
import sys
import tokenize
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from importlib.util import find_spec
from types import CodeType
from typing import Any

from tpu_magic.backends import installed
from tpu_magic.backends.choice import backend_set_too_late
from tpu_magic.backends.detection import find_tpu
from tpu_magic.common.arguments import ScanCell, scan_cell
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform, notify, notify_once_per_process
from tpu_magic.common.patching import patched
from tpu_magic.connection import Runtime, connect, describe_devices
from tpu_magic.magics import flags
from tpu_magic.magics.boilerplate import set_aside

_KERAS_BACKENDS = ("keras", "tensorflow", "tf", "tf.keras")
_TENSORFLOW = ("tensorflow-tpu", "tensorflow", "tensorflow-cpu", "tf-nightly")
_NO_SCAN = """\
This `%%tpu_scan` cell started no scan. It needs a KerasTuner's `search`, or this form:

    %%tpu_scan
    scan = talos.Scan(x, y, params=p, model=model_function, experiment_name="name")

To run any other code on the devices, use `%%tpu`."""

_NOT_CODE = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.DEDENT, tokenize.ENDMARKER)


def tpu_line(shell: Any, line: str) -> None:
    """Connect, once per kernel, and show the devices, the versions and anything that is wrong.

    Usage::

        %tpu [--emulate N]

    `--emulate N` rehearses on N virtual CPU devices. Run it before any model is built.
    """
    runtime = connect(**flags.parse(line, flags.TPU, "%tpu"))
    _bind_strategy(shell, runtime)
    print(report(runtime))


def tpu_cell(shell: Any, line: str, body: str) -> None:
    """Run the cell on every device, with safe `fit`, `evaluate` and `predict`.

    Usage::

        %%tpu
        model = keras.Sequential([...])
        model.compile("adam", "mse")
        model.fit(x, y, batch_size=20)
    """
    flags.parse(line, {}, "%%tpu")
    cell = CompiledCell(shell, "%%tpu", body)
    with _scope(shell):
        cell.run()


def tpu_scan_cell(shell: Any, line: str, body: str) -> None:
    """Like `%%tpu`, and each `talos.Scan(...)` or `tuner.search(...)` runs as a live scan.

    Usage::

        %%tpu_scan [--metric NAME] [--direction min|max] [--directory PATH] [--keep best]
                   [--cv N] [--repeats N] [--confirm N] [--search NAME] [--prune NAME]
                   [--time-limit 2h] [--round-limit N] [--seed N] [--keep-models N]
                   [--refit] [--constraints "COLUMN >= NUMBER, ..."]
                   [--retry] [--fresh] [--ignore-changes [NAME,NAME]]
                   [--together N] [--no-fast] [--workers N] [--cluster ADDRESS]
        scan = talos.Scan(x, y, params=p, model=model_function, experiment_name="name")

    Each option of `tpu_magic.scan` that is a number, a text or a switch has a flag, with hyphens.
    """
    options = flags.parse(line, flags.of_scan(), "%%tpu_scan")
    cell = CompiledCell(shell, f"%%tpu_scan {line}", body)
    with (
        _scope(shell),
        scan_cell(options) as scans,
        redirecting_talos(),
        _redirecting_tuners(body, scans),
    ):
        cell.run()
    if not scans.started_a_scan:
        notify(_NO_SCAN)


@contextmanager
def redirecting_talos() -> Iterator[None]:
    """Patch the class, not its names: that reaches every alias, and leaves none behind.

    `__new__` would be the natural hook, but CPython cannot take it off a class again.
    """
    from talos import Scan

    positional = list(inspect.signature(Scan.__init__).parameters.values())[1:]
    names = [each.name for each in positional if each.kind is each.POSITIONAL_OR_KEYWORD]

    @wraps(Scan.__init__)
    def become_result(self: Any, *args: Any, **kwargs: Any) -> None:
        from tpu_magic.scanning import scan

        if type(self) is not Scan:
            raise TpuMagicError(
                f"`{type(self).__name__}` is a subclass of `talos.Scan`, and `%%tpu_scan` would "
                "lose what it adds. Run it under `%%tpu`, or call `talos.Scan` itself."
            )
        if len(args) > len(names):
            raise TpuMagicError(f"`talos.Scan` takes at most {len(names)} positional arguments.")
        if kwargs.get("backend") in _KERAS_BACKENDS:  # A hint, which `AutoScan` passes on.
            del kwargs["backend"]
        result = scan(**dict(zip(names, args, strict=False)), **kwargs)
        self.__class__ = type(result)
        # Copied, because Python 3.13's collector can empty a `__dict__` that two objects share.
        vars(self).update(vars(result))

    with patched(Scan, "__init__", become_result):
        yield


def _redirecting_tuners(body: str, scans: ScanCell) -> AbstractContextManager[None]:
    """KerasTuner is optional, and slow to import."""
    is_used = "keras_tuner" in sys.modules or "tuner" in body.lower()
    if not is_used or find_spec("keras_tuner") is None:
        return nullcontext()
    from tpu_magic.tuning import redirecting_tuners

    return redirecting_tuners(scans)


@contextmanager
def _scope(shell: Any) -> Iterator[None]:
    runtime = connect()
    _bind_strategy(shell, runtime)
    with runtime.scope():
        yield
    # Afterwards, because the cell itself may have set the variable.
    if problem := backend_set_too_late():
        notify_once_per_process(problem)


def _bind_strategy(shell: Any, runtime: Runtime) -> None:
    if shell.user_ns.setdefault("strategy", runtime.strategy) is not runtime.strategy:
        notify_once_per_process(
            "Your own variable `strategy` was left as it is. This kernel's strategy is "
            "`tpu_magic.connect().strategy`.",
            inform,
        )


def report(runtime: Runtime) -> str:
    """The devices, the versions and each problem again, because notebooks hide warnings."""
    tpu, use = find_tpu(), "in use" if runtime.kind == "tpu" else "NOT in use"
    rows = [
        ("Devices", describe_devices(runtime)),
        ("TPU", "none found" if tpu is None else f"{tpu}, {use}"),
        ("Backend", runtime.backend),
        ("Versions", _versions()),
    ]
    problems = [*runtime._problems, backend_set_too_late()]
    rows += [("Problem", text) for text in problems if text]
    return "\n".join(f"{label + ':':<10}{text}" for label, text in rows)


def _versions() -> str:
    versions = {
        "tpu_magic": installed.version("tpu_magic"),
        "Python": platform.python_version(),
        "Keras": installed.version("keras"),
        "JAX": installed.version("jax"),
        **{name: installed.version(name) for name in _TENSORFLOW},
        "libtpu": installed.version("libtpu", "libtpu-nightly"),
        "Talos": installed.version("talos"),
        "IPython": installed.version("ipython"),
    }
    return ", ".join(f"{name} {version}" for name, version in versions.items() if version)


class CompiledCell:
    """A magic's body, compiled at once so that a syntax error comes before connecting.

    `shell.run_cell` cannot be used: it swallows errors, so that Run All would carry on.
    """

    def __init__(self, shell: Any, header: str, body: str) -> None:
        self._shell = shell
        # For true line numbers: the magic's own line, and the blank lines that IPython drops.
        blank_lines = body[: len(body) - len(body.lstrip())].count("\n")
        source = f"# {header.strip()}\n" + "\n" * blank_lines + shell.transform_cell(body)
        name = shell.compile.cache(source, shell.displayhook.prompt_count, raw_code=source)
        tree = shell.compile.ast_parse(source, filename=name)
        self._notice = set_aside(tree, shell.user_ns)
        statements = shell.transform_ast(tree).body
        interactivity = "none" if _ends_in_semicolon(source) else shell.ast_node_interactivity
        shown = _shown(statements, interactivity)
        self._steps = [self._compile(each, name, each in shown) for each in statements]

    def run(self) -> None:
        if self._notice:
            inform(self._notice)
        for step in self._steps:
            exec(step, self._shell.user_global_ns, self._shell.user_ns)

    def _compile(self, statement: ast.stmt, name: str, show: bool) -> CodeType:
        compiler = self._shell.compile  # It remembers the notebook's `__future__` imports.
        with compiler.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
            if show:
                code = compiler(ast.Interactive([statement]), name, "single")
            else:
                code = compiler(ast.Module([statement], []), name, "exec")
        if code.co_flags & inspect.CO_COROUTINE:
            raise TpuMagicError(
                f"Line {statement.lineno} has a top-level `await`, which a cell magic cannot run. "
                "Move it to a cell of its own, or write `with tpu_magic.connect().scope():` in "
                "place of the magic."
            )
        return code


def _shown(statements: list[ast.stmt], interactivity: str) -> list[ast.stmt]:
    """The statements whose values are displayed. May add one to `statements`."""
    if interactivity == "all":
        return statements
    match statements[-1:]:
        case [ast.Assign([target]) | ast.AugAssign(target) | ast.AnnAssign(target, _, ast.expr())]:
            if interactivity == "last_expr_or_assign" and isinstance(target, ast.Name):
                statements += ast.parse(target.id).body
                return statements[-1:]
        case [ast.Expr()] if interactivity != "none":
            return statements[-1:]
    return statements[-1:] if interactivity == "last" else []


def _ends_in_semicolon(source: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    return [token.string for token in tokens if token.type not in _NOT_CODE][-1:] == [";"]
