"""The private parts of a model that Keras's own `fit`, `evaluate` and `predict` use."""

from typing import Any

from tpu_magic.upstream.names import PrivateName

_ASSERT_COMPILED = PrivateName("keras.Model", "_assert_compile_called")
_INITIAL_EPOCH = PrivateName("keras.Model", "_initial_epoch")
_IN_ORDER = PrivateName("keras.Model", "_flatten_metrics_in_order")
_SYMBOLIC_BUILD = PrivateName("keras.Model", "_symbolic_build")
_LAYERS = PrivateName("keras.Layer", "_flatten_layers")

# Keras's reader of a PyDataset, and its methods.
ADAPTER = PrivateName("keras.src.trainers.data_adapters.py_dataset_adapter", "PyDatasetAdapter")
BEGIN_EPOCH = PrivateName("keras.PyDatasetAdapter", "on_epoch_begin")
END_EPOCH = PrivateName("keras.PyDatasetAdapter", "on_epoch_end")
ITEMS = PrivateName("keras.PyDatasetAdapter", "_get_iterator")

_QUICK = "building metrics without a trace"
_FUNCTIONAL = PrivateName("keras.src.models.functional", "Functional", speeds_up=_QUICK)
_GRAPH = PrivateName("keras.Sequential", "_functional", speeds_up=_QUICK)
COMPILED_LOSS = PrivateName("keras.Model", "_compile_loss", speeds_up=_QUICK)
COMPILED_METRICS = PrivateName("keras.Model", "_compile_metrics", speeds_up=_QUICK)
_GIVEN_METRICS = [
    PrivateName("keras.CompileMetrics", name, speeds_up=_QUICK)
    for name in ("_user_metrics", "_user_weighted_metrics")
]


def assert_compiled(model: Any, method: str) -> None:
    _ASSERT_COMPILED.of(model)(method)


def restored_epoch(model: Any) -> int | None:
    """The epoch to start at, where a callback such as BackupAndRestore has set one."""
    return _INITIAL_EPOCH.of(model)


def in_metrics_order(model: Any, logs: dict[str, Any]) -> Any:
    """What `evaluate` returns without `return_dict`."""
    return _IN_ORDER.of(model)(logs)


def build_symbolically(model: Any, batch: Any) -> None:
    """Create the variables that the model, its loss, metrics and optimizer do not have yet."""
    _SYMBOLIC_BUILD.of(model)(data_batch=batch)


def all_layers(model: Any) -> list[Any]:
    """The model and every layer in it, however deep."""
    return list(_LAYERS.of(model)())


def graph_of(model: Any) -> Any:
    """The functional model that `model` is or wraps. None for a subclass."""
    import keras

    if type(model) is keras.Sequential:
        return _GRAPH.of(model)
    return model if type(model) is _FUNCTIONAL.get() else None


def given_metrics(metrics: Any) -> list[Any] | None:
    """The two arguments of `compile` behind `COMPILED_METRICS`. None if they cannot be read."""
    given = [name.of(metrics, if_gone=...) for name in _GIVEN_METRICS]
    return None if any(part is ... for part in given) else given
