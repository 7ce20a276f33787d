import enum
import http
import math
import sys
from dataclasses import make_dataclass
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_magic.explorer.labels import Levels, label, source, span_text
from tpu_magic.storage.values import decode, encode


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
        (partial(Schedule, rate=lambda: 0), "partial(Schedule, rate=<lambda>)"),
        (Schedule([Schedule(np.tanh)]), "Schedule(rate=[Schedule(rate=tanh)])"),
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


def labels_of(values):
    """As they read on one axis. A stored run must give the same."""
    shown = []
    for each in values, decode(encode(values)):
        levels = Levels()
        shown.append([levels.level_of(value, str(key)).label for key, value in enumerate(each)])
    assert shown[0] == shown[1]
    return shown[0]


def test_keras_objects_read_as_their_class_and_what_was_chosen(runtime):
    from keras import callbacks, layers, losses, metrics, optimizers, regularizers

    decay = optimizers.schedules.CosineDecay(0.1, 7)
    texts = {
        "MeanSquaredError()": losses.MeanSquaredError(),
        "MeanAbsoluteError()": losses.MeanAbsoluteError(),
        "BinaryCrossentropy(from_logits=True)": losses.BinaryCrossentropy(from_logits=True),
        "Precision(top_k=2)": metrics.Precision(top_k=2),
        "Recall(name='hits')": metrics.Recall(name="hits"),
        "L2(l2=0.01)": regularizers.L2(0.01),
        "Adam(learning_rate=0.001, amsgrad=True)": optimizers.Adam(1e-3, amsgrad=True),
        "SGD(learning_rate=CosineDecay(initial_learning_rate=0.1, decay_steps=7))": (
            optimizers.SGD(decay)
        ),
        "Dense(units=3, activation='relu')": layers.Dense(3, "relu"),
        "[EarlyStopping(patience=3)]": [callbacks.EarlyStopping(patience=3)],
    }
    assert labels_of(list(texts.values())) == list(texts)


def test_objects_of_one_class_read_apart_by_their_settings(runtime):
    from keras.optimizers import Adam

    assert labels_of([Adam(3e-4), Adam(3e-4, amsgrad=True)]) == [
        "Adam(learning_rate=0.0003)",
        "Adam(learning_rate=0.0003, amsgrad=True)",
    ]
    design = make_dataclass("Design", ["name", ("layers", int, 2)])
    assert labels_of([design("a"), design("a", 3)])[1] == "Design(name='a', layers=3)"


def test_an_object_that_holds_itself_or_raises_still_has_a_label():
    class Shy:
        def __repr__(self):
            raise RuntimeError

    loop = Schedule([])
    loop.rate += [loop] * 10_000
    assert label(loop).startswith("Schedule(rate=[Schedule(rate=[")
    assert len(label(loop)) <= 1000
    assert label(Shy()) == "Shy(...)"


def test_a_partial_is_copied_with_its_arguments():
    assert eval(source(partial(max, -3, key=abs)), {})(2) == -3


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
