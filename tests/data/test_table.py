"""The one table, the one digest and the one test for a stream."""

import hashlib
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from tpu_magic.data.arrays import is_stream
from tpu_magic.data.digest import digest_of
from tpu_magic.data.table import Table
from tpu_magic.data.time_series import windows

pytestmark = pytest.mark.once

ROWS = np.arange(24.0).reshape(6, 4)


@pytest.mark.parametrize(
    "array",
    [ROWS, np.asfortranarray(ROWS), ROWS[::2, ::-1], ROWS[:0], np.array(2.0), ROWS.astype("M8[s]")],
)
def test_a_digest_is_the_sha256_of_the_label_and_the_values_row_by_row(array, monkeypatch):
    monkeypatch.setattr("tpu_magic.data.arrays.SLAB_BYTES", 64)
    assert digest_of([("x", array)]) == hashlib.sha256(b"x" + array.tobytes()).hexdigest()


def test_a_digest_of_text_is_that_of_the_words_and_not_of_their_addresses():
    def of_words(*numbers):
        return digest_of([("", np.array([f"word {number}" for number in numbers], object))])

    assert of_words(1, 2) == of_words(1, 2) != of_words(1, 3)


def test_a_table_of_windows_is_pickled_as_its_series():
    series = np.arange(2000.0)
    x, y = windows(series, 100)
    sent = pickle.dumps(Table.read({"x": x, "y": y}))
    assert len(sent) < 3 * series.nbytes
    np.testing.assert_array_equal(pickle.loads(sent).arrays[0], x)


class Loader:
    shape = (224, 224)

    def __iter__(self):
        yield ROWS


def test_streams_are_told_from_tables():
    tables = [None, ROWS, [1], range(3), {"a": ROWS}, pd.Series([1]), scipy.sparse.eye(2), 1.5]
    assert not any(map(is_stream, tables))
    assert all(map(is_stream, [iter([]), (row for row in ROWS), Loader()]))


@pytest.mark.slow
def test_a_table_is_read_without_any_framework():
    code = (
        "import sys; from tpu_magic.data.table import Table; Table.read({'x': [1.0]}); "
        "assert not {'keras', 'jax', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
