import linecache
import threading

import pytest

from tpu_magic.cluster.pickling import pack, unpack
from tpu_magic.cluster.workers import with_source

pytestmark = pytest.mark.once


def test_a_class_that_returns_still_sees_live_variables():
    factor = 2

    class Scale:
        def apply(self):
            return factor

    assert unpack(pack({"Scale": Scale})) == {"Scale": Scale}
    factor = 3
    assert Scale().apply() == 3


def test_what_cannot_leave_or_cannot_arrive_is_none():
    class Picky(Exception):
        def __init__(self, code, reason):
            super().__init__(f"{code}: {reason}")

    assert pack(ValueError(threading.Lock())) is None
    assert unpack(None) is None
    assert unpack(pack(Picky(1, "no"))) is None


def test_only_missing_lines_are_added_to_a_traceback(monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, ["def f():\n", "  1 / 0\n"], "<cell>"))
    frame, unknown = '  File "<cell>", line 2, in f\n', '  File "<gone>", line 2, in g\n'
    whole = f"{frame}    1 / 0\n"
    assert with_source(f"{whole}{unknown}{frame}Error\n") == f"{whole}{unknown}{whole}Error\n"
