"""The rows of a training: checked, and cut into batches."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data.batches import cut_into_batches
from tpu_magic.data.inspection import refuse_wrapping
from tpu_magic.data.kinds import is_stream
from tpu_magic.data.table import Table


def read_rows(named: dict[str, Any], backend: str) -> Table:
    """x, y and the sample weights, in that order, under the names of their arguments."""
    for name, value in named.items():
        if is_stream(value):
            raise TpuMagicError(
                f"`{name}` is a {type(value).__name__}, and `train` shares out rows by their "
                "number. Pass arrays, or lists or dicts of arrays."
            )
    table = Table.read(named)
    if backend == "jax":  # Now, and not when a worker reaches the row.
        for name, array in table.named_arrays():
            refuse_wrapping(array, name, np.dtype("uint32" if array.dtype.kind == "u" else "int32"))
    return table


def validation_rows(validation_data: Any, backend: str) -> Table | None:
    if validation_data is None:
        return None
    if not isinstance(validation_data, tuple | list) or len(validation_data) not in (2, 3):
        raise TpuMagicError(
            "`validation_data` must be `(x, y)` or `(x, y, sample_weight)`, each holding arrays."
        )
    if len(validation_data) == 3 and validation_data[1] is None:
        raise TpuMagicError("`validation_data` has sample weights and no targets. Pass both.")
    named = {f"validation_data[{i}]": part for i, part in enumerate(validation_data)}
    return read_rows(named, backend)


def epoch_batches(rows: int, batch_size: int, seed: int, epoch: int) -> list[NDArray[np.int32]]:
    """The row numbers of each step. They do not depend on the workers."""
    order = np.random.default_rng([seed, epoch]).permutation(np.arange(rows, dtype=np.int32))
    return [line for block in cut_into_batches(order, batch_size) for line in block]
