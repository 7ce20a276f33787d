"""What the user's data is: a stream, or NumPy arrays that a device can compute with.

Keras is imported only when a device's type is asked for.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import issparse

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import counted, listed

# Tables that NumPy cannot read.
SHAPELESS_TENSORS = ("RaggedTensor", "SparseTensor", "BCOO")

SLAB_BYTES = 1 << 24
_NUMERIC_KINDS = "biufc"
_NUMBERS = (Real, Decimal, np.bool_)

# Large arrays that have passed a check, so that a scan reads them once and not in each trial.
_passed: WeakValueDictionary[tuple[int, Hashable], Any] = WeakValueDictionary()


def is_stream(value: Any) -> bool:
    """Whether it hands out batches: a PyDataset, a tf.data set, a generator or the like."""
    if _descends_from(value, "keras", "PyDataset"):
        return True
    if isinstance(value, Sequence | Mapping | set) or type(value).__name__ in SHAPELESS_TENSORS:
        return False
    if hasattr(value, "__array__") or hasattr(value, "tocsr"):
        return False
    return callable(value) or hasattr(value, "__iter__") or hasattr(value, "__getitem__")


def is_tf_dataset(value: Any) -> bool:
    return _descends_from(value, "tensorflow", "DatasetV2", "DistributedDatasetInterface")


def only_describes(value: Any) -> bool:
    """Whether it is a tf.data or grain set, which no reader changes, or a constant of one."""
    is_grain = _descends_from(value, "grain", "MapDataset", "IterDataset", "DataLoader")
    return is_grain or is_tf_dataset(value) or _descends_from(value, "tensorflow", "EagerTensor")


def _descends_from(value: Any, library: str, *names: str) -> bool:
    # By name, because importing TensorFlow only to ask would take seconds, and perhaps the TPU.
    return any(
        kind.__name__ in names and kind.__module__.startswith(library)
        for kind in type(value).__mro__
    )


def as_arrays(value: Any, name: str, *, text: bool = False) -> Any:
    """`value` with the same nesting and NumPy arrays as leaves. Arrays are not copied.

    A list of arrays is several inputs, as in Keras; a list of numbers, or of lists of numbers,
    is one array. A SciPy sparse matrix stays sparse. `name` is what refusals call the value.
    With `text`, an array of strings passes too, as objects.
    """
    if value is None:
        return None
    if isinstance(value, Mapping):
        return {key: as_arrays(item, f"{name}[{key!r}]", text=text) for key, item in value.items()}
    if isinstance(value, list | tuple) and _holds_several(value):
        items = [as_arrays(item, f"{name}[{place}]", text=text) for place, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if text and (strings := _as_text(value)) is not None:
        return strings
    return _as_array(value, name)


def named_leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each array of a nest, with the expression that selects it."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_leaves(item, f"{name}[{key!r}]")
    elif isinstance(value, list | tuple):
        for place, item in enumerate(value):
            yield from named_leaves(item, f"{name}[{place}]")
    elif value is not None:
        yield name, value


def leaves(value: Any) -> list[Any]:
    return [leaf for _, leaf in named_leaves(value, "")]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each array of a nest, in the order of `leaves`. None stays None."""
    if isinstance(value, Mapping):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_leaves(function, item) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return items if isinstance(value, list) else tuple(items)
    return None if value is None else function(value)


def nested_like(nest: Any, arrays: Iterable[Any]) -> Any:
    """The inverse of `leaves`: `arrays`, in the places of those of `nest`."""
    flat = iter(arrays)
    return map_leaves(lambda _: next(flat), nest)


def rows_of(nest: Any) -> int:
    """The rows of the first array in `nest`. 0 for None and for a stream."""
    first = next(iter(leaves(nest)), None)
    return 0 if is_stream(first) else int(next(iter(getattr(first, "shape", ())), 0) or 0)


def count_rows(named: Mapping[str, Any]) -> int:
    """The number of rows that all arrays of the named nests must share."""
    lengths: dict[str, int] = {}
    for argument, nest in named.items():
        lengths |= {name: array.shape[0] for name, array in named_leaves(nest, argument)}
    if len(set(lengths.values())) > 1:
        found = listed([f"`{name}` has {counted(n, 'row')}" for name, n in lengths.items()])
        raise TpuMagicError(
            f"The lengths differ: {found}. Pass the same rows in each. A list of arrays means "
            "several inputs or outputs; `np.stack` makes one array of a list of rows."
        )
    rows = next(iter(lengths.values()), 0)
    if not rows:
        raise TpuMagicError(f"`{next(iter(named))}` has no rows. Pass at least one.")
    return int(rows)


def is_sparse(value: Any) -> bool:
    return bool(issparse(value))


def dense(array: Any) -> NDArray[Any]:
    return np.asarray(array.toarray() if is_sparse(array) else array)


def slabs(array: Any) -> Iterator[NDArray[Any]]:
    """The array in pieces, because windows and memory maps would be huge as one copy."""
    step = max(1, SLAB_BYTES // max(1, math.prod(array.shape[1:]) * array.dtype.itemsize))
    for start in range(0, array.shape[0], step):
        yield dense(array[start : start + step])


def _holds_several(items: list[Any] | tuple[Any, ...]) -> bool:
    """Whether a sequence is a nest of inputs, and not the rows of one input."""
    if not items:
        return False
    first = items[0]
    if isinstance(first, list | tuple):
        return _holds_several(first)
    if first is None:
        return any(_holds_several([item]) for item in items if item is not None)
    return isinstance(first, Mapping) or len(getattr(first, "shape", ())) > 0


def _as_text(value: Any) -> NDArray[Any] | None:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        return None
    is_text = array.dtype.kind in "USO" and all(isinstance(v, str | bytes) for v in array.flat)
    if not (is_text and array.ndim):
        return None
    return (array[:, None] if isinstance(value, pd.Series) else array).astype(object)


def _as_array(value: Any, name: str) -> Any:
    if isinstance(value, pd.DataFrame):
        columns = [
            _from_column(column, f"Column {label!r} of `{name}`") for label, column in value.items()
        ]
        if not columns:
            raise TpuMagicError(f"`{name}` has no columns. Pass at least one.")
        if len(set(value.dtypes)) == 1 and value.dtypes.iloc[0] == columns[0].dtype:
            return value.to_numpy()  # A view, where pandas holds the frame as one block.
        return np.stack(columns, axis=1)
    if isinstance(value, pd.Series):
        return _from_column(value, f"`{name}`")[:, None]  # One column, as Keras reads it.
    if is_sparse(value):
        return value.tocsr()
    if type(value).__name__ in SHAPELESS_TENSORS:
        raise TpuMagicError(
            f"`{name}` is a {type(value).__name__}, which has no static shape. Pass a dense "
            "array, padded where rows differ in length."
        )
    return as_numbers(value, name)


def as_rows(value: Any, name: str) -> NDArray[Any]:
    """One array of any type, with a first axis and rows of one shape."""
    try:
        array = np.asanyarray(value)
    except ValueError:
        raise TpuMagicError(
            f"The rows of `{name}` differ in length. Pad them, as keras.utils.pad_sequences does. "
            "For several inputs, pass a list of arrays, and to a scan `multi_input=True`."
        ) from None
    if not array.ndim:
        raise TpuMagicError(
            f"`{name}` is {value!r:.60}, which has no rows. Pass an array, a list or a frame."
        )
    return array


def as_numbers(value: Any, name: str) -> NDArray[Any]:
    """One array that a device can compute with."""
    array = as_rows(value, name)
    if np.ma.is_masked(array):
        raise TpuMagicError(f"`{name}` has masked values. Fill them in with .filled(value).")
    if isinstance(array, np.ma.MaskedArray | np.matrix):
        array = np.asarray(array)
    return _of_numbers(array, f"`{name}`")


def _from_column(column: Any, label: str) -> NDArray[Any]:
    dtype = column.dtype
    if isinstance(dtype, np.dtype):
        return _of_numbers(np.asarray(column), label)
    # Nullable, Arrow, sparse and categorical columns: find the plain type behind each.
    plain = getattr(dtype, "numpy_dtype", None) or getattr(dtype, "subtype", None)
    if hasattr(dtype, "categories"):
        plain = dtype.categories.dtype
    _require_numbers(plain if isinstance(plain, np.dtype) else dtype, label)
    if missing := int(column.isna().sum()):
        raise TpuMagicError(
            f"{label} has {counted(missing, 'missing value')}. "
            "Fill in with .fillna(value), or remove those rows with .dropna()."
        )
    return np.asarray(column.to_numpy(dtype=plain))


def _of_numbers(array: NDArray[Any], label: str) -> NDArray[Any]:
    """Objects pass if each is a number, as in a column from which the gaps were dropped."""
    if array.dtype == object and all(isinstance(item, _NUMBERS) for item in array.flat):
        array = np.array(array.tolist())
        array = array.astype(float) if array.dtype == object else array
    _require_numbers(array.dtype, label)
    return array


def _require_numbers(dtype: Any, label: str) -> None:
    if isinstance(dtype, np.dtype) and (dtype.kind in _NUMERIC_KINDS or is_float(dtype)):
        return
    raise TpuMagicError(
        f"{label} holds text or objects (dtype {dtype}), and devices compute on numbers. Pass "
        "only numeric columns, encode it, as pandas.get_dummies and keras.layers.StringLookup do, "
        'or convert it with .astype("float32").'
    )


def is_float(dtype: np.dtype[Any]) -> bool:
    # NumPy gives bfloat16 and the 8-bit floats no kind of their own.
    return dtype.kind == "f" or "float" in dtype.name


def device_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    import keras

    if is_float(dtype):
        return np.dtype(keras.config.floatx())
    if keras.config.backend() == "jax" and not keeps_64_bits():
        import jax

        return np.dtype(jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")))
    return dtype.newbyteorder("=")


def keeps_64_bits() -> bool:
    """Whether Keras is in its mode "explicit_x64", which older releases lack."""
    import keras

    return hasattr(keras.config, "x64_mode") and keras.config.x64_mode() == "explicit_x64"


def for_device(array: Any, name: str) -> NDArray[Any]:
    array, target = dense(array), device_dtype(array.dtype)
    refuse_wrapping(array, name, target)
    return array.astype(target, copy=False)


def has_nan(array: Any) -> bool:
    return is_float(array.dtype) and _first_fault(array, "NaN", np.isnan) is not None


def refuse_wrapping(array: Any, name: str, target: np.dtype[Any], owner: str = "device") -> None:
    integers = array.dtype.kind in "iu" and target.kind in "iu"
    if not integers or np.can_cast(array.dtype, target):
        return
    limits = np.iinfo(target)
    value = _first_fault(array, target, lambda slab: (slab < limits.min) | (slab > limits.max))
    if value is not None:
        raise TpuMagicError(
            f"`{name}` holds {value}, which would wrap around in the {owner}'s {target}. "
            "Scale the values and convert them to floats, or number the distinct ones from 0."
        )


def _first_fault(array: Any, check: Hashable, is_fault: Callable[[Any], Any]) -> Any:
    """The first value that `is_fault` marks, or None."""
    if (id(array), check) in _passed:
        return None
    values = array.data if is_sparse(array) else array
    for slab in slabs(values):
        if (faults := is_fault(slab)).any():
            return slab[faults][0]
    if values.nbytes > SLAB_BYTES:
        _passed[id(array), check] = array
    return None
