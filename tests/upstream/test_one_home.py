"""Ruff finds private imports and attributes outside upstream/. This finds those given as text."""

import ast
import re
from pathlib import Path

import pytest

import tpu_magic

pytestmark = pytest.mark.once

PACKAGE = Path(tpu_magic.__file__).parent
BY_NAME = {"getattr", "hasattr", "setattr", "delattr", "patched", "wrapped", "import_module"}
PRIVATE = re.compile(r"_(?!_|fields$|tpu_magic)|keras\.src|jax\._src|tensorflow\.python")


def private_lookups(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in BY_NAME:
            for argument in node.args[:2]:
                if isinstance(argument, ast.Constant) and PRIVATE.match(str(argument.value)):
                    yield argument.value


def test_no_private_name_is_looked_up_outside_upstream():
    assert list(private_lookups("getattr(model, '_value', None)")) == ["_value"]
    found = {
        f"{path.relative_to(PACKAGE)}: {name}"
        for path in PACKAGE.rglob("*.py")
        if path.parent.name != "upstream"
        for name in private_lookups(path.read_text("utf-8"))
    }
    assert found == set()
