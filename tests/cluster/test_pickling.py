"""What arrives on a worker, and what comes back. Refusals are tested through `scan`."""

import linecache
import pickle
import sys
import threading
import traceback
from types import ModuleType
from unittest import mock

import numpy as np
import pytest

from tpu_magic import TpuMagicError
from tpu_magic.cluster import pickling
from tpu_magic.cluster.pickling import pack, pack_function, unpack

pytestmark = pytest.mark.once


def test_a_module_that_the_worker_lacks_is_named(monkeypatch):
    helpers = ModuleType("my_helpers")
    helpers.__file__ = "my_helpers.py"
    with monkeypatch.context() as caller:
        caller.setitem(sys.modules, "my_helpers", helpers)
        packed = pack_function(lambda: helpers, "model")
    with pytest.raises(TpuMagicError, match=r"cannot import `my_helpers`.*every node"):
        packed.load()


def test_only_the_datas_arrays_stay_in_rays_store():
    captured, data = np.zeros(3), np.arange(100_000)
    stored = []
    packed = pack_function(lambda: captured, "model", data=data)
    content = pickle.dumps(packed, 5, buffer_callback=stored.append)
    function, there = pickle.loads(content, buffers=[b.raw().toreadonly() for b in stored]).load()
    assert np.shares_memory(there, data)
    assert (there.flags.writeable, function().flags.writeable) == (False, True)


def test_the_connection_travels_as_a_reference_to_the_workers_own(runtime, monkeypatch):
    strategy = runtime.strategy
    packed = pack_function(lambda: (runtime, strategy), "build")
    assert packed.load()[0]() == (runtime, strategy)
    monkeypatch.setattr(pickling, "current_runtime", lambda: None)
    with pytest.raises(TpuMagicError, match="uses the notebook's `strategy`"):
        packed.load()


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


def test_a_traceback_on_a_worker_has_the_functions_lines_and_no_others_travel():
    lines = ["TOKEN = 'secret'\n", "def f():\n", "    return 1 / 0\n", "KEY = 'secret'\n"]
    names = {"__name__": "__main__"}
    exec(compile("".join(lines), "<cell>", "exec"), names)
    with mock.patch.dict(linecache.cache, {"<cell>": (0, None, lines, "<cell>")}):
        packed = pack_function(names["f"], "model")
    with pytest.raises(ZeroDivisionError) as caught:
        packed.load()[0]()
    assert "return 1 / 0" in "".join(traceback.format_exception(caught.value))
    assert b"secret" not in pickle.dumps(packed)
