"""What a model function can reach."""

import sys

import pytest

from tpu_magic.identity.reach import reach

pytestmark = pytest.mark.once
SOURCE = """
import functools, types

class Thing: pass
a, b, c, d, e, f, g, unused = (Thing() for _ in range(8))
BASES = {"small": [b]}
CONFIG = types.SimpleNamespace(base=c, log=[])

class Builder:
    def __init__(self, part): self.part = part
    @staticmethod
    def build(): return g

@functools.cache
def helper(): return d

def enclosing(inner):
    calls = 0
    def wrapped():
        nonlocal calls
        calls += 1
        return inner
    return wrapped

builder, wrapped = Builder(e), enclosing(Thing())
def model(params, default=f):
    return a, BASES, CONFIG, helper(), builder, wrapped()
"""


def cell(source):
    namespace = {"__name__": "__main__"}
    exec(SOURCE + source, namespace)
    return namespace


def test_objects_are_found_under_readable_names():
    names = cell("")
    found = reach(names["model"], {"params['base']": [names["Thing"]()]})
    assert {name for name, value in found if isinstance(value, names["Thing"])} == {
        *("a", "BASES['small'][0]", "CONFIG.base", "d", "builder.part", "default", "g", "inner"),
        "params['base'][0]",
    }


@pytest.mark.parametrize(
    ("body", "found"), [("zoo.small", ["zoo.small"]), ("getattr(zoo, p)", ["zoo.small", "zoo.big"])]
)
def test_a_module_that_is_handed_on_is_reached_whole(body, found, tmp_path, monkeypatch):
    (tmp_path / "zoo.py").write_text("small, big = [1], [2]")
    monkeypatch.syspath_prepend(tmp_path)
    objects = reach(cell(f"import zoo\ndef model(p): return {body}")["model"])
    del sys.modules["zoo"]
    assert [name for name, value in objects if isinstance(value, list)] == found
