"""A model function that changes its data in place changes no other trial's."""

from types import SimpleNamespace

import pandas as pd
import pytest
from scipy import sparse
from support.scans import X, Y, noticing, quick_scan

from tpu_magic import TpuMagicError
from tpu_magic.evaluation import isolation

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("runtime")]
THRICE = {"unused": [1, 2, 3]}


def halve(x):
    x /= 2
    return x.sum().sum()


def drop_a_column(frame):
    frame.drop(columns=0, inplace=True)
    return frame.sum().sum()


# The data, what the function does to it, and the score that it then gives.
CHANGES = {
    "array": (X.copy, halve, X.sum() / 2),
    "frame": (lambda: pd.DataFrame(X.copy()), halve, X.sum() / 2),
    "columns": (lambda: pd.DataFrame(X.copy()), drop_a_column, X[:, 1:].sum()),
    "sparse": (lambda: sparse.csr_array(X), halve, X.sum() / 2),
    "dict": (lambda: {"a": X.copy(), "b": X}, lambda x: halve(x.pop("a")), X.sum() / 2),
    "list": (lambda: [X, X.copy()], lambda x: halve(x.pop()), X.sum() / 2),
}


def scoring(change):
    return lambda x_train, *rest: {"val_loss": float(change(x_train))}


@pytest.mark.parametrize("kind", CHANGES)
def test_each_call_gets_the_original_values(kind):
    make, change, score = CHANGES[kind]
    given = {"x": make(), "x_val": make(), "y_val": Y}
    result, said = noticing(scoring(change), THRICE, **given)
    assert result.data["val_loss"].tolist() == pytest.approx([score] * 3, abs=1e-4)
    assert "changes `x_train` in place. Each call gets the original values." in said
    assert noticing(scoring(change), THRICE, **given)[0].details["reused"] == 3


def test_each_fold_is_the_same_for_every_trial():
    changing = noticing(scoring(halve), THRICE, cv=2, seed=0)[0]
    copying, said = noticing(scoring(lambda x: halve(x.copy())), THRICE, cv=2, seed=0)
    assert changing.folds["val_loss"].tolist() == copying.folds["val_loss"].tolist()
    assert "in place" not in said


@pytest.mark.parametrize("kind", ["array", "dict", "frame", "sparse"])
def test_a_change_of_data_that_is_too_large_to_copy_is_refused(kind, monkeypatch):
    monkeypatch.setattr(isolation, "_LARGEST_COPIED_ARRAY", 100)
    memory = SimpleNamespace(virtual_memory=lambda: SimpleNamespace(available=400))
    monkeypatch.setattr(isolation, "psutil", memory)
    make, change, _ = CHANGES[kind]
    assert len(quick_scan(scoring(lambda x: 1), THRICE, make(), name="read").data) == 3
    with pytest.raises(TpuMagicError, match=r"in place.*Change a copy"):
        quick_scan(scoring(change), THRICE, make())


def test_a_refused_change_leaves_the_users_array_as_it_was(monkeypatch):
    monkeypatch.setattr(isolation, "_LARGEST_COPIED_ARRAY", 100)
    x = X.copy()
    with pytest.raises(TpuMagicError, match="in place"):
        quick_scan(scoring(halve), THRICE, x, x_val=X, y_val=Y)
    assert x.flags.writeable
    assert (x == X).all()


def test_a_generator_is_refused_as_validation_and_once_it_ends():
    with pytest.raises(TpuMagicError, match=r"`x_val` is an iterator.*PyDataset"):
        quick_scan(x_val=iter([(X, Y)]))
    with pytest.raises(TpuMagicError, match=r"has ended.*while True"):
        quick_scan(scoring(sum), THRICE, (row for row in range(3)), None, x_val=X, y_val=Y)


def test_sorting_a_sparse_matrix_as_scipy_does_on_reading_is_no_change():
    unsorted = sparse.csr_array(X)[:, ::-1]
    given = {"x": unsorted, "x_val": unsorted, "y_val": Y}
    result, said = noticing(scoring(lambda x: x.max()), THRICE, **given)
    assert result.data["val_loss"].tolist() == [X.max()] * 3
    assert "in place" not in said
