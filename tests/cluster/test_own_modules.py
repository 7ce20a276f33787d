"""The user's own modules. Forgetting one, and so importing it again, stands in for a worker."""

import importlib
import sys
import threading
from pathlib import Path

import pytest

from tpu_magic import TpuMagicError
from tpu_magic.cluster.pickling import pack, pack_function, unpack

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("error::tpu_magic.TpuMagicWarning")]

SOURCE = """
import abc, dataclasses, enum, functools

RATE, SIZES = 1, {"small": 1}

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

def by_name(name="RATE"):
    return globals()[name]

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
    return packed.load()[0]()


def imported_inside():
    def function():
        from mine import RATE

        return RATE

    return function


def assigning(mine):
    def function():
        mine.RATE = 7
        return mine.rate(), mine.cached()

    return function


USES = {
    "assigned in a trial": (assigning, (121, 107)),
    "by a name": (lambda mine: mine.by_name, 5),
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
    assert on_a_worker(lambda name="RATE": getattr(mine, name)) == 5


def test_the_code_of_the_data_sees_the_same_values(mine):
    mine.RATE = 5
    packed = pack_function(lambda: None, "model", data={"x": mine.rate})
    del sys.modules["mine"]
    assert packed.load()[1]["x"]() == 105


def test_a_class_comes_back_as_the_callers_own(mine):
    kind = mine.Options
    back = on_a_worker(lambda: pack(mine.Options), EDITED)
    sys.modules["mine"] = mine
    assert unpack(back) is kind


@pytest.mark.parametrize("use", ["a value", "imported inside"])
def test_a_module_with_a_value_that_cannot_travel_is_refused(mine, use):
    mine.LOCK = threading.Lock()
    with pytest.raises(TpuMagicError, match=r"`mine\.LOCK`.*cannot be pickled.*from MODULE import"):
        on_a_worker(USES[use][0](mine))


def test_a_function_needs_only_the_values_that_it_reads(mine):
    mine.LOCK, mine.RATE = threading.Lock(), 5
    assert on_a_worker(mine.rate) == 105
