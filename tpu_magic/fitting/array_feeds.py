"""Earlier names of `TableBatches`, for the files that still use them."""

from typing import Any

from tpu_magic.fitting.table_batches import TableBatches

ArrayFeed = ScoringRows = TableBatches


def TrainingRows(table: Any, size: int, shuffle: Any, steps: Any, epochs: int) -> TableBatches:
    return TableBatches(table, size, steps, epochs, shuffle=shuffle, continues=True)
