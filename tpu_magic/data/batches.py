"""Batch arithmetic."""

import numpy as np
from numpy.typing import NDArray

Block = NDArray[np.int32]  # Steps of one batch size: a line of row numbers for each.


def cut_into_batches(order: NDArray[np.int32], batch_size: int) -> list[Block]:
    """The full batches, and the short one that remains."""
    full = len(order) - len(order) % batch_size
    blocks = [order[:full].reshape(-1, batch_size), order[None, full:]]
    return [block for block in blocks if block.size]


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
