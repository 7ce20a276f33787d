"""Running a magic's body as IPython runs any cell.

`shell.run_cell` cannot be used: it swallows errors, so that Run All would carry on.
"""

import ast
import inspect
import io
import tokenize
from types import CodeType
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform
from tpu_magic.magics.boilerplate import set_aside

_NOT_CODE = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.DEDENT, tokenize.ENDMARKER)


class CompiledCell:
    """A magic's body, compiled at once so that a syntax error comes before connecting."""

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
