"""What counts as a change of code or data, and what does not."""

import os
import subprocess
import sys
import textwrap
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from tpu_magic.identity.fingerprint import digest_of

SOURCE = '''
import collections, dataclasses, functools, pathlib, re, types
import keras, numpy as np

RATES = {"low": 0.1, "high": [1, 2]}
TABLE = np.arange(6.0)
CONFIG = types.SimpleNamespace(width=8)
PLACE = pathlib.Path("data")
STOP = keras.callbacks.EarlyStopping(patience=3)
PENALTY = keras.regularizers.L2(0.25)
FROZEN = types.MappingProxyType({"sizes": collections.deque([23]), "skip": re.compile("bias")})
UNUSED = 1
log = []
get_ipython = functools.partial(dict, notebook="In[1]")

class Stack:
    def add(self, x):
        return x + 29

stack = Stack()

@dataclasses.dataclass
class Settings:
    depth: int = 2

class Block(keras.layers.Layer):
    """A block."""
    gain = 5
    def call(self, x):
        return x * self.gain + OFFSET

OFFSET = 7
SETTINGS = Settings(4)

@functools.cache
def cached(n):
    return n if n < 9 else cached(n - 1)

def make(factor):
    return lambda value: value * factor

scaled = make(11)
power = functools.partial(pow, exp=13)

def model(x, y, params, extra=17):
    """Train."""
    class Inner:
        size = 19
    log.append(params)
    stack.add(FROZEN)
    get_ipython().system("ls")
    first, second = x, y
    try:
        first = max(first, second)
        second += 1
    except KeyError:
        pass
    if params in {"relu", "elu", "tanh"}:
        return [RATES[name] for name in x], TABLE, CONFIG.width, PLACE, STOP, PENALTY
    return Block(), SETTINGS, cached(3), scaled(2), power(2), np.sum(x)
'''


def digest(source=SOURCE):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return digest_of(namespace["model"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import collections", "\n\n# Moved down.\nimport collections"),
        ("In[1]", "In[2]"),
        ('"""Train."""', "# No docstring."),
        ('"""A block."""', '"""Other words."""'),
        ("max(first, second)", "max(\n first,\n second,\n)"),
        ("first, second = x, y", "first, second = (\n x,\n y)"),
        ("UNUSED = 1", "UNUSED = 2"),
        ("patience=3", "patience=3, verbose=0"),
    ],
)
def test_no_change(old, new):
    assert old in SOURCE
    assert digest(SOURCE.replace(old, new)) == digest()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[1, 2]", "[1, 2.0]"),
        ("arange(6.0)", "arange(6.0)[::-1]"),
        ("width=8", "width=9"),
        ('Path("data")', 'Path("other")'),
        ("patience=3", "patience=4"),
        ("L2(0.25)", "L2(0.5)"),
        ("gain = 5", "gain = 6"),
        ("OFFSET = 7", "OFFSET = 8"),
        ("Settings(4)", "Settings(5)"),
        ("n < 9", "n <= 9"),
        ("make(11)", "make(12)"),
        ("exp=13", "exp=14"),
        ("extra=17", "extra=18"),
        ("size = 19", "size = 20"),
        ("[23]", "[24]"),
        ("bias", "kernel"),
        ("x + 29", "x + 30"),
        ("np.sum", "np.mean"),
        ("def model(x, y,", "def model(y, x,"),
        ("try:\n        first = max(first, second)", "first = max(first, second)\n    try:"),
    ],
)
def test_a_change(old, new):
    assert old in SOURCE
    assert digest(SOURCE.replace(old, new)) != digest()


@pytest.mark.slow
@pytest.mark.once
def test_another_process_agrees():
    program = f"""
        from tpu_magic.identity.fingerprint import digest_of
        exec({SOURCE!r})
        print(digest_of(model))
    """
    other = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)],
        env={**os.environ, "PYTHONHASHSEED": "123"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert other.stdout.strip() == digest()


@pytest.mark.parametrize(
    "source",
    [
        "import helpers\ndef model(): return helpers.build()",
        "from helpers import build\ndef model(): return build()",
        "def model():\n from helpers import build\n return build()",
    ],
)
@pytest.mark.parametrize(("folder", "is_noticed"), [("project", True), ("site-packages", False)])
def test_own_modules_count_and_installed_ones_do_not(
    source, folder, is_noticed, tmp_path, monkeypatch
):
    (tmp_path / folder).mkdir()
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    digests = []
    for units in (8, 16):
        (tmp_path / folder / "helpers.py").write_text(f"UNITS = {units}\ndef build(): return UNITS")
        monkeypatch.syspath_prepend(tmp_path / folder)
        digests.append(digest(source))
        sys.modules.pop("helpers", None)
    assert (digests[0] != digests[1]) == is_noticed


def test_values_that_differ():
    import keras

    values = [1, 1.0, True, "1", None, (1,), [1], {1}, np.array([1]), np.array([1.0])]
    values += [np.array([[1]]), np.array(["a"], dtype=object), np.array(["b"], dtype=object)]
    values += [pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]}), pd.DataFrame({"a": [2]})]
    values += [keras.optimizers.Adam, keras.optimizers.SGD, keras.activations.relu]
    values += [keras.ops.ones(2), keras.ops.zeros(2)]
    values += [keras.layers.LeakyReLU(0.1), keras.layers.LeakyReLU(0.2)]
    assert len(set(map(digest_of, values))) == len(values)


def test_values_that_are_the_same():
    import keras

    table = np.arange(12.0).reshape(3, 4)
    assert digest_of(np.asfortranarray(table)) == digest_of(table)
    assert digest_of(np.int64(3)) == digest_of(3)
    assert digest_of(keras.layers.LeakyReLU(0.1)) == digest_of(keras.layers.LeakyReLU(0.1))


@pytest.mark.once
def test_a_large_array_is_read_whole_but_not_copied():
    array = np.zeros((4000, 4000), "float32").T
    tracemalloc.start()
    before = digest_of(array)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    array[-1, -1] = 1
    assert digest_of(array) != before
    assert peak < array.nbytes / 2


@pytest.mark.tensorflow
def test_tf_data_counts_by_its_rows_and_steps():
    import tensorflow as tf

    def dataset(rows=10, batch=4, function=lambda row: row + 1):
        return (
            tf.data.Dataset.from_tensor_slices(np.arange(rows))
            .map(function)
            .shuffle(9)
            .batch(batch)
        )

    others = [dataset(rows=11), dataset(batch=5), dataset(function=lambda row: row + 2)]
    assert digest_of(dataset()) == digest_of(dataset())
    assert digest_of(dataset()) not in map(digest_of, others)
