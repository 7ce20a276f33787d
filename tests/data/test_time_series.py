import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_magic import TpuMagicError, windows

pytestmark = pytest.mark.once


def test_two_steps_predict_the_third():
    x, y = windows([10, 11, 12, 13, 14], 2)
    assert x.tolist() == [[10, 11], [11, 12], [12, 13]]
    assert y.tolist() == [12, 13, 14]


@given(
    length=st.integers(1, 6),
    horizon=st.integers(1, 4),
    stride=st.integers(1, 7),
    spare=st.integers(0, 20),
    step_shape=st.sampled_from([(), (1,), (3,), (2, 3)]),
)
def test_windows_equal_a_plain_loop_and_copy_nothing(length, horizon, stride, spare, step_shape):
    series = np.random.default_rng(0).normal(size=(length + horizon + spare, *step_shape))
    x, y = windows(series, length, horizon=horizon, stride=stride)
    starts = range(0, spare + 1, stride)
    np.testing.assert_array_equal(x, [series[t : t + length] for t in starts], strict=True)
    np.testing.assert_array_equal(y, [series[t + length - 1 + horizon] for t in starts])
    assert np.shares_memory(x, series)
    assert np.shares_memory(y, series)


def test_the_series_cannot_be_changed_through_its_windows():
    series = np.arange(5.0)
    for view in windows(series, 2):
        with pytest.raises(ValueError, match="read-only"):
            view *= 2
    assert series.flags.writeable


def test_pandas_is_read_by_position():
    x, y = windows(pd.Series([1.0, 2.0, 3.0], index=[2, 1, 0]), 2)
    assert (x.tolist(), y.tolist()) == ([[1, 2]], [3])
    x, y = windows(pd.DataFrame({"load": [1.5, 2.5], "holiday": [True, False]}), 1)
    assert (x.tolist(), y.tolist(), x.dtype) == ([[[1.5, 1]]], [[2.5, 0]], float)


@pytest.mark.parametrize(
    ("series", "options", "message"),
    [
        ([1, 2], {}, "has 2 steps.*needs 3"),
        ([1, 2, 3], {"horizon": 2}, "needs 4"),
        ([1, 2, 3], {"horizon": 0}, "`horizon` is 0"),
        ([1, 2, 3], {"strides": 2}, "`stride`"),
        ([1, 2, 3], {"stride": 1.5}, "`stride` is 1.5"),
        (iter([1, 2, 3]), {}, "list_iterator.*has no rows"),
        ([[1], [2, 3], [4]], {}, "differ in length"),
        ([1, None, 3], {}, "holds text or objects"),
        (pd.DataFrame({"day": pd.date_range("2020", periods=3), "v": 1.0}), {}, "numeric columns"),
        (np.ma.masked_equal([1, -999, 3], -999), {}, "masked"),
    ],
)
def test_refusals(series, options, message):
    with pytest.raises(TpuMagicError, match=message):
        windows(series, 2, **options)
