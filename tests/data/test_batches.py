import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_magic import TpuMagicError
from tpu_magic.data.batches import plan_batches

pytestmark = pytest.mark.once


@given(st.integers(4, 3000), st.integers(1, 600), st.integers(1, 8), st.integers(1, 4))
def test_every_row_is_read_and_every_replica_gets_an_equal_share(rows, size, replicas, workers):
    plan = plan_batches(rows, size, replicas, workers)
    lines = [plan.batches(plan.shard(worker)) for worker in range(workers)]

    assert {line.shape for line in lines} == {(plan.steps, plan.batch_size // workers)}
    assert plan.batch_size % (replicas * workers) == 0
    assert 0 <= plan.batch_size - min(size, rows) < replicas * workers
    assert sum(len(np.unique(line)) for line in lines) == len(np.unique(lines)) == rows
    assert 0 <= plan.filler_rows < plan.batch_size


@pytest.mark.parametrize(
    ("arguments", "sentence"),
    [
        ((96, 24, 8), None),
        ((96, 20, 8), "batch 20 became 24 for 8 devices, 4 steps an epoch."),
        ((16, 64, 8), "batch 64 became 16 for 16 rows on 8 devices, 1 step an epoch."),
        (
            (105, 20, 8),
            "batch 20 became 24 for 8 devices, 5 steps an epoch; "
            "the last is filled up with 15 repeated rows.",
        ),
        (
            (7, 4, 1),
            "batch 4 on 7 rows, 2 steps an epoch; the last is filled up with 1 repeated row.",
        ),
    ],
)
def test_a_change_is_one_sentence(arguments, sentence):
    assert plan_batches(*arguments).describe() == sentence


@pytest.mark.parametrize("size", [0, -8, 2.5, True, "32", float("nan")])
def test_a_batch_size_must_be_a_positive_whole_number(size):
    with pytest.raises(TpuMagicError, match=r"`batch_size` is .* whole number"):
        plan_batches(100, size)


def test_a_whole_float_from_a_talos_range_is_a_batch_size():
    assert plan_batches(100, np.float64(32)).batch_size == 32


def test_each_worker_needs_a_row():
    with pytest.raises(TpuMagicError, match="1 row for 2 workers"):
        plan_batches(1, 8, workers=2)
