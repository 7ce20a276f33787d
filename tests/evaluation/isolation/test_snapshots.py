"""The one way to copy, compare and restore."""

import subprocess
import sys
from collections import OrderedDict, deque

import numpy as np
import pytest

from tpu_magic.evaluation.snapshots import Snapshots

pytestmark = pytest.mark.once

# A value, a change to it, and a way to read it.
CHANGES = {
    "order": (lambda: OrderedDict(a=1, b=2), lambda v: v.move_to_end("a"), list),
    "dict": (lambda: {"a": 1, "b": 2}, lambda v: v.update(a=v.pop("a")), list),
    "deque": (lambda: deque([1, 2], 2), lambda v: v.append(3), list),
    "set": (lambda: {1, 2}, set.pop, sorted),
    "array": (lambda: np.array([np.nan, 1]), lambda v: v.fill(0), str),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_is_seen_and_undone(kind):
    make, change, read = CHANGES[kind]
    value, snapshots = make(), Snapshots()
    snapshots.add("value", value)
    assert not snapshots.changed()
    change(value)
    assert [one.name for one in snapshots.restore()] == ["value"]
    assert read(value) == read(make())


def test_asking_for_scan_loads_no_keras_before_its_backend_is_chosen():
    code = "import sys, tpu_magic; tpu_magic.scan; sys.exit('keras' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
