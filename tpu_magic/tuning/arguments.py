"""The arguments of `search`, parted into the scan's data and the rest."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras_tuner import HyperModel

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.data.arrays import leaves
from tpu_magic.data.kinds import is_stream
from tpu_magic.data.splits import ScanData


class Call(NamedTuple):
    """A call of `search` without its rows, which each evaluation fills in from its own split.

    `search(x, y, epochs=3)` is `Call(None, (None, None), {"epochs": 3}, {"x": 0, "y": 1})`.
    """

    own_fit: Callable[..., Any] | None  # None where the hypermodel only calls `model.fit`.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    places: dict[str, int | str]  # Where x and y go: a position, or a keyword.
    is_weighted: bool = False  # Whether y comes with its `sample_weight`, to be split alike.
    is_validation_weighted: bool = False

    def with_rows(self, x: Any, y: Any, x_val: Any, y_val: Any) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = list(self.args), dict(self.kwargs)
        if self.is_weighted:
            y, kwargs["sample_weight"] = y
        for name, place in self.places.items():
            into: Any = args if isinstance(place, int) else kwargs
            into[place] = x if name == "x" else y
        if is_stream(x_val):
            kwargs["validation_data"] = x_val
        elif x_val is not None:
            targets = y_val if self.is_validation_weighted else [y_val]
            kwargs["validation_data"] = (x_val, *targets)
        return args, kwargs


def parted(
    hypermodel: HyperModel, args: tuple[Any, ...], kwargs: dict[str, Any], flags: Mapping[str, Any]
) -> tuple[ScanData, Call]:
    """Without `--cv`, `validation_split` is left to Keras, which holds out the last rows."""
    own_fit = None if type(hypermodel).fit is HyperModel.fit else hypermodel.fit
    if own_fit is None:
        names = list(inspect.signature(keras.Model.fit).parameters)[3:]
        args, kwargs = args[:2], dict(zip(names, args[2:], strict=False)) | kwargs
        kwargs.pop("verbose", None)  # The explorer shows the epochs.
    given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
    places: dict[str, int | str] = {"x": 0 if args else "x", "y": 1 if args[1:] else "y"}
    x, y = map(given.get, places.values())
    if own_fit and not (is_stream(x) and not callable(x)) and not _are_arrays(x):
        for flag in ("cv", "refit"):
            if flags.get(flag):
                raise TpuMagicError(
                    f"`--{flag}` needs the rows, and `search` is given none that it knows. Pass "
                    "them as `search(x, y)`, and take them in the hypermodel's `fit`."
                )
        return ScanData(np.zeros(1), None, None, None, None), Call(own_fit, args, kwargs, {})
    if y is None or (own_fit and (is_stream(x) or not _are_arrays(y))):
        y = None
        del places["y"]
    args = tuple(None if place in places.values() else each for place, each in enumerate(args))
    kwargs = {name: each for name, each in kwargs.items() if name not in places.values()}
    if is_weighted := kwargs.get("sample_weight") is not None and y is not None:
        y = y, kwargs.pop("sample_weight")

    x_val, y_val, is_validation_weighted = _validation(kwargs.pop("validation_data", None))
    if has_folds := "cv" in flags:
        if x_val is not None:
            raise TpuMagicError(
                "`--cv` and `validation_data` both say what to validate on. Remove one of them."
            )
        kwargs.pop("validation_split", None)
        is_validation_weighted = is_weighted
    call = Call(own_fit, args, kwargs, places, is_weighted, is_validation_weighted)
    if is_stream(x) and x_val is None and not has_folds:
        return ScanData(x, y, None, None, None), call
    # As with folds, nothing is split off.
    return ScanData.given(x, y, x_val, y_val, None, False, has_folds=x_val is None), call


def _validation(data: Any) -> tuple[Any, Any, bool]:
    """x and y, and whether y holds the weights too."""
    if not isinstance(data, list | tuple):
        return data, None, False
    x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
    return (x, y, False) if weights is None else (x, (y, weights), True)


def _are_arrays(value: Any) -> bool:
    parts = leaves(value)
    return bool(parts) and all(len(getattr(part, "shape", ())) > 0 for part in parts)
