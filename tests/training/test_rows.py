"""What reaches each worker. Pure NumPy, so it needs no processes."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from tpu_magic import TpuMagicWarning, windows
from tpu_magic.training.follower import data_digest, read_data
from tpu_magic.training.job import epoch_batches
from tpu_magic.training.run import read_rows, stored_digest

pytestmark = pytest.mark.once


def sent(rows):
    return pickle.loads(pickle.dumps(rows))


@given(st.integers(1, 300), st.integers(1, 64))
def test_an_epoch_reads_each_row_once_in_batches_of_the_size_asked_for(rows, size):
    *full, last = epoch_batches(rows, size, 7, 1)
    assert {len(batch) for batch in full} <= {size}
    assert 0 < len(last) <= size
    assert sorted(np.concatenate([*full, last])) == list(range(rows))


def test_each_seed_and_epoch_has_its_own_order_and_repeats_it():
    def order(seed, epoch):
        return tuple(np.concatenate(epoch_batches(200, 20, seed, epoch)))

    assert len({order(0, 1), order(1, 1), order(0, 2)}) == 3
    assert order(0, 1) == order(0, 1)


LAYOUTS = {
    "flat": lambda table: table[:, 0].copy(),
    "column": lambda table: table[:, 1],
    "table": lambda table: table,
    "frame": pd.DataFrame,
    "by column": np.asfortranarray,
    "reversed": lambda table: table[::-1],
}


@given(st.sampled_from(list(LAYOUTS)), st.integers(1, 9), st.integers(1, 3), st.integers(1, 11))
def test_windows_arrive_whole(layout, length, horizon, stride):
    series = LAYOUTS[layout](np.arange(180.0).reshape(60, 3))
    x, y = windows(series, length, horizon=horizon, stride=stride)
    for part in (slice(None), slice(2, None), slice(None, None, -1), slice(1)):
        arrived = sent(read_rows({"x": x[part], "y": y[part]})).arrays
        np.testing.assert_array_equal(arrived[0], x[part])
        np.testing.assert_array_equal(arrived[1], y[part])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_windows_travel_and_stay_as_the_series(layout):
    series = LAYOUTS[layout](np.random.default_rng(0).normal(size=(5_000, 3)))
    x, _ = windows(series, 100)
    rows = read_rows({"x": {"past": x[:4_000, :, None]}})
    assert len(pickle.dumps(rows)) < np.asarray(series).nbytes
    assert len(pickle.dumps(sent(rows))) < np.asarray(series).nbytes


def test_a_batch_keeps_its_nesting_and_rows_aligned():
    ids = np.arange(6)
    x = {"dense": pd.DataFrame({"a": ids * 1.0}), "sparse": scipy.sparse.coo_matrix(ids[:, None])}
    (inputs, targets) = sent(read_rows({"x": x, "y": [ids, ids * 0.5]})).take([4, 1])
    assert inputs["dense"].tolist() == inputs["sparse"].tolist() == [[4], [1]]
    assert [target.tolist() for target in targets] == [[4, 1], [2, 0.5]]
    assert [target.dtype for target in targets] == [np.int32, np.float32]


def test_the_digest_follows_values_and_not_layout():
    x, _ = windows(np.arange(50.0), 5)
    changed = x.copy()
    changed[-1, -1] += 1
    assert stored_digest(read_rows({"x": x})) == stored_digest(
        read_rows({"x": np.asfortranarray(x)})
    )
    assert stored_digest(read_rows({"x": x})) != stored_digest(read_rows({"x": changed}))


def test_stored_digests_keep_the_values_of_the_first_release():
    x = {"b": np.arange(12, dtype=">f4").reshape(6, 2), "a": scipy.sparse.csr_matrix(np.eye(6))}
    assert stored_digest(read_rows({"x": x, "y": np.arange(6)})).startswith("381e83b015bcc13f")
    assert data_digest(read_data(x, np.arange(6))) == "28b3f2a1d13a6154"


def test_nan_is_warned_of_as_in_fit():
    with pytest.warns(TpuMagicWarning, match="`y` contains NaN"):
        read_rows({"x": np.zeros(2), "y": np.array([0, np.nan])})
