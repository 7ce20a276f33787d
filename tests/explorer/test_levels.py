import enum
import http
import math
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_magic.explorer.labels import digits_to_tell_apart, label, span_text
from tpu_magic.explorer.levels import Levels
from tpu_magic.explorer.python_text import source


class Schedule:
    def __init__(self, rate):
        self.rate = rate


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "None"),
        (np.float32(0.1), "0.1"),
        (0.1 + 0.2, "0.3"),
        (Schedule, "Schedule"),
        (Schedule(0.5), "Schedule(rate=0.5)"),
        (math.tanh, "tanh"),
        ((5,), "(5,)"),
        ((64, "relu", [Schedule]), "(64, relu, [Schedule])"),
    ],
)
def test_values_read_as_people_say_them(value, text):
    assert label(value) == text


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda items: (
            st.lists(items) | st.lists(items).map(tuple) | st.dictionaries(st.text(), items)
        ),
        max_leaves=6,
    )
)
def test_copied_source_gives_the_value_back(value):
    assert repr(eval(source(value))) == repr(value)


def test_keras_classes_are_copied_by_their_public_path(runtime):
    import keras

    for value in (keras.optimizers.Adam, keras.activations.relu):
        assert eval(source(value), {"keras": keras}) is value


def test_keras_objects_are_copied_with_their_settings(runtime):
    import keras

    for value in (keras.regularizers.L2(0.5), keras.optimizers.schedules.CosineDecay(0.1, 7)):
        assert eval(source(value), {}).get_config() == value.get_config()


@pytest.mark.parametrize(
    "value", [np.tanh, math.tanh, len, Path("a b"), http.HTTPStatus.OK, {1, 2}, range(3), 2j]
)
def test_copied_source_needs_no_import(value):
    assert eval(source(value), {}) == value


def test_copied_source_uses_the_notebooks_own_names_and_tells_what_has_none(monkeypatch):
    notebook = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    vars(notebook).update(np=np, Path=Path, Size=enum.Enum("Size", "BIG"), decay=lambda step: 1)
    gaps = []
    values = [np.tanh, Path("a"), notebook.Size.BIG, notebook.decay, lambda: 0, Schedule(2)]
    assert source(values, gaps).startswith("[np.tanh, Path('a'), Size.BIG, decay, <lambda>")
    assert gaps == ["<lambda>", "Schedule(rate=2)"]


@pytest.mark.parametrize(
    ("scores", "digits"),
    [([0.1, 0.2, math.nan], 4), ([0.12471, 0.5, 0.12473], 5), ([0.9887005, 0.9887006, 0.98], 4)],
)
def test_scores_get_the_digits_that_tell_them_apart_beyond_rounding(scores, digits):
    assert digits_to_tell_apart(scores) == digits


def test_a_large_array_is_not_written_out():
    level = Levels().level_of(np.zeros((1000, 300)), "key")
    assert len(repr(level)) < 1000
    assert not level.runs


def test_values_that_read_alike_stay_apart_and_equal_ones_do_not():
    levels = Levels()
    values = [1, "1", True, 0.1, 0.1 + 1e-9, "", math.nan, float("nan"), 1, np.int64(1)]
    labels = [levels.level_of(value, None).label for value in values]
    assert labels == ["1", "'1'", "True", "0.1", "0.100000001", '""', "nan", "nan", "1", "1"]
    lambdas = [levels.level_of(lambda x: x, key).label for key in "aba"]
    assert lambdas == ["<lambda>", "<lambda> #2", "<lambda>"]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0.25, "0.25 s"), (9.99, "10 s"), (59.7, "1 min 00 s"), (7800, "2 h 10 min")],
)
def test_spans_round_without_a_sixtieth_second(seconds, text):
    assert span_text(seconds) == text
