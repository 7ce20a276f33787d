"""The user's own modules. Forgetting one, and so importing it again, stands in for a worker."""

import importlib
import sys
import threading
from pathlib import Path

import pytest

from tpu_magic import TpuMagicError, TpuMagicWarning
from tpu_magic.cluster.pickling import pack_function, unpack, unpack_function

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("error::tpu_magic.TpuMagicWarning")]

SOURCE = """
import abc, dataclasses, enum, functools, threading

RATE, SIZES, UNUSED, LOCK = 1, {"small": 1}, threading.Lock(), threading.Lock()

class Kind(enum.Enum):
    ONE = 1

@dataclasses.dataclass
class Options(abc.ABC):
    depth = 1
    names: list = dataclasses.field(default_factory=list)

    def width(self):
        return 10 * self.depth + len(self.names) + Kind.ONE.value

def doubled(function):
    @functools.wraps(function)
    def wrapper():
        return 2 * function()
    return wrapper

@doubled
def decorated():
    return 100 + RATE

@functools.cache
def cached():
    return 100 + RATE

def rate(offset=100):
    return offset + RATE * SIZES["small"]
"""


@pytest.fixture
def mine(monkeypatch, tmp_path):
    Path("mine.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield importlib.import_module("mine")
    sys.modules.pop("mine", None)


def on_a_worker(function, file=SOURCE):
    packed = pack_function(function, "model")
    Path("mine.py").write_text(file)
    del sys.modules["mine"]
    return unpack_function(packed)()


def imported_inside():
    def function():
        from mine import RATE

        return RATE

    return function


USES = {
    "a value": (lambda mine: lambda: mine.RATE, 5),
    "imported inside": (lambda mine: imported_inside(), 5),
    "its function": (lambda mine: mine.rate, 115),
    "decorated": (lambda mine: lambda: (mine.decorated(), mine.cached()), (210, 105)),
    "its class": (lambda mine: lambda: mine.Options().width(), 41),
    "an instance": (lambda mine: mine.Options(["a"]).width, 42),
}
EDITED = SOURCE.replace("10", "70").replace("2 *", "9 *")


@pytest.mark.parametrize("file", [SOURCE, EDITED], ids=["as imported", "edited since"])
@pytest.mark.parametrize("use", USES)
def test_a_worker_has_the_module_as_this_process_does(mine, use, file):
    make, expected = USES[use]
    mine.RATE, mine.SIZES["small"], mine.Options.depth = 5, 3, 4
    assert on_a_worker(make(mine), file) == expected


def test_a_module_that_is_used_as_a_whole_arrives_whole(mine):
    mine.RATE = 5
    del mine.LOCK, mine.UNUSED
    assert on_a_worker(lambda name="RATE": getattr(mine, name)) == 5


def test_the_code_of_the_data_sees_the_same_values(mine):
    mine.RATE = 5
    packed = pack_function(lambda: None, "model", data={"x": mine.rate})
    del sys.modules["mine"]
    unpack(packed)
    assert sys.modules["mine"].rate() == 105


def test_a_method_that_only_the_file_has_is_not_there(mine):
    file = SOURCE.replace("    depth = 1\n", "    depth = 1\n    def __len__(self): return 0\n")
    assert on_a_worker(lambda: bool(mine.Options()), file)


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("def width", "def size", "Options.width"),
        ("(abc.ABC)", "", "Options"),
        ("ONE = 1", "ONE = 2", "Kind"),
    ],
)
def test_a_file_that_cannot_be_put_right_is_refused_by_name(mine, old, new, name):
    with pytest.raises(TpuMagicError, match=rf"{name}`.*Reload the module"):
        on_a_worker(lambda: mine.Options().width(), SOURCE.replace(old, new))


def test_what_cannot_travel_is_the_workers_own_and_is_named(mine):
    with pytest.warns(TpuMagicWarning, match=r"`mine\.LOCK` is too large to send or cannot be"):
        lock = on_a_worker(lambda: mine.LOCK)
    assert type(lock) is type(threading.Lock())
