"""What a function finds when it arrives. Refusals to send one are tested through `scan`."""

import sys
from types import ModuleType

import pytest

from tpu_magic import TpuMagicError
from tpu_magic.cluster import pickling
from tpu_magic.cluster.pickling import pack_function, unpack_function

pytestmark = pytest.mark.once


def test_a_module_that_the_worker_lacks_is_named(monkeypatch):
    helpers = ModuleType("my_helpers")
    helpers.__file__ = "my_helpers.py"
    with monkeypatch.context() as caller:
        caller.setitem(sys.modules, "my_helpers", helpers)
        packed = pack_function(lambda: helpers, "model")
    with pytest.raises(TpuMagicError, match=r"cannot import `my_helpers`.*every node"):
        unpack_function(packed)


def test_the_connection_travels_as_a_reference_to_the_workers_own(runtime, monkeypatch):
    strategy = runtime.strategy
    packed = pack_function(lambda: (runtime, strategy), "build")
    assert unpack_function(packed)() == (runtime, strategy)
    monkeypatch.setattr(pickling, "current_runtime", lambda: None)
    with pytest.raises(TpuMagicError, match="uses the notebook's `strategy`"):
        unpack_function(packed)
