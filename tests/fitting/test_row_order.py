"""Which rows each epoch reads."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_magic.data.batches import TableBatches
from tpu_magic.data.table import Table

pytestmark = pytest.mark.once

EPOCHS = 4
CALLS = st.fixed_dictionaries(
    {
        "rows": st.integers(1, 60),
        "size": st.integers(1, 20),
        "shuffle": st.sampled_from([False, True, "batch"]),
        "steps": st.none() | st.integers(1, 12),
    }
)


def feed_of(rows, size, shuffle, steps):
    np.random.seed(0)
    table = Table((np.arange(rows),), rows)
    return TableBatches(table, size, steps, EPOCHS, shuffle=shuffle, continues=True)


def batches(feed, epoch):
    feed.go_to_epoch(epoch)
    return [line.tolist() for block in feed.blocks() for line in block]


@given(CALLS, st.integers(0, EPOCHS - 1))
def test_an_epoch_depends_on_the_seed_and_its_number_alone(call, epoch):
    unbroken = feed_of(**call)
    expected = [batches(unbroken, number) for number in range(EPOCHS)]
    resumed = feed_of(**call)
    np.random.seed(1)
    assert [batches(resumed, number) for number in range(epoch, EPOCHS)] == expected[epoch:]


@given(CALLS)
def test_each_pass_reads_each_row_once_in_batches_of_the_announced_shapes(call):
    feed, rows = feed_of(**call), call["rows"]
    longest = {size: steps for steps, size in feed.shapes}
    read = []
    for epoch in range(EPOCHS):
        lines = batches(feed, epoch)
        assert len(lines) == feed.steps
        assert all(len(block) <= longest[block.shape[1]] for block in feed.blocks())
        read += [row for line in lines for row in line]
    for start in range(0, len(read) - rows + 1, rows):
        assert sorted(read[start : start + rows]) == list(range(rows))
