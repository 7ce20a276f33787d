"""Parameter values survive the round trip, without pickles and without imports."""

import collections
import http
import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_magic.storage.values import StandIn, decode, encode

pytestmark = pytest.mark.once
PLAIN = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
VALUES = st.recursive(
    PLAIN,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(PLAIN, inner),
    max_leaves=8,
)


def round_trip(value):
    return decode(json.loads(json.dumps(encode(value), allow_nan=False)))


@given(VALUES)
def test_plain_values(value):
    assert repr(round_trip(value)) == repr(value)


def test_other_values():
    values = [{1, 2}, frozenset("a"), range(1, 9, 2), 1j, Path("a/b"), {"tuple": [1]}]
    assert round_trip(values) == values
    assert round_trip(np.float32(0.5)) == 0.5
    assert round_trip(np.array([[1, 2]], "int8")).dtype == "int8"


def test_classes_and_functions_come_back_as_themselves():
    import keras

    values = [collections.Counter, math.sqrt, float, np.tanh, np.mean, http.HTTPStatus.OK]
    for value in (*values, keras.optimizers.Adam, keras.activations.relu):
        assert round_trip(value) is value


def test_what_only_code_can_make_comes_back_as_its_name():
    import keras

    values = [lambda: 0, keras.regularizers.L2(0.5), object()]
    assert round_trip(values) == [StandIn("<lambda>"), StandIn("L2(l2=0.5)"), StandIn("object()")]


def test_reading_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "unseen.py").write_text("def run(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    assert decode({"name": ["unseen", "run"]}) == StandIn("run")
    assert "unseen" not in sys.modules


@pytest.mark.parametrize("stored", [{}, {"pickle": "80"}, {"range": "x"}, {"name": 1}])
def test_nonsense_is_a_value_error(stored):
    with pytest.raises(ValueError, match="not a stored value"):
        decode(stored)
