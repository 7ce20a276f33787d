"""What a function finds when it arrives. Refusals to send one are tested through `scan`."""

import pickle
import sys
from types import ModuleType

import numpy as np
import pytest

from tpu_magic import TpuMagicError
from tpu_magic.cluster import pickling
from tpu_magic.cluster.pickling import pack_function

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
