"""The private parts of Keras and KerasHub that a training uses: loops, seeds and layers."""

from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tpu_magic.common.patching import patched
from tpu_magic.upstream.names import PrivateName

ASSERT_COMPILED = PrivateName("keras.Model", "_assert_compile_called")
# A callback such as BackupAndRestore sets it, to overrule `initial_epoch` in this and later fits.
RESTORED_EPOCH = PrivateName("keras.Model", "_initial_epoch")
IN_METRICS_ORDER = PrivateName("keras.Model", "_flatten_metrics_in_order")  # From logs to a list.
# Creates the variables that a model, its loss, metrics and optimizer do not have yet.
SYMBOLIC_BUILD = PrivateName("keras.Model", "_symbolic_build")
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

_STATE = "keras.src.backend.common.global_state"
_GET = PrivateName(_STATE, "get_global_attribute")
_SET = PrivateName(_STATE, "set_global_attribute")
_GENERATOR_KEY = PrivateName("keras.src.random.seed_generator", "GLOBAL_SEED_GENERATOR")

TRACKER = PrivateName("keras.Layer", "_tracker")  # Lists the parts, also of an optimizer.
CALLS = PrivateName("keras.Layer", "_inbound_nodes")  # Where functional models use the layer.
LAYOUT = PrivateName("keras.Variable", "_layout")  # On JAX, where each assigned value goes.

_SPLIT = PrivateName("keras_hub.src.utils.pipeline_model", "_train_validation_split")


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


def global_seed_generator() -> Any:
    """The generator of the `keras.random` calls that name none. None until the first such call."""
    return _GET.get()(_GENERATOR_KEY.get())


def set_global_seed_generator(generator: Any) -> None:
    _SET.get()(_GENERATOR_KEY.get(), generator)


def profiles_batches(board: Any) -> bool:
    """Whether a TensorBoard callback has a `profile_batch`. Yes, if that cannot be told."""
    return bool(getattr(board, "_should_trace", True))


def holding_no_rows_back() -> AbstractContextManager[None]:
    """KerasHub's tasks apply `validation_split` themselves. Here they train on its rows too."""
    if find_spec("keras_hub") is None:
        return nullcontext()
    split = _SPLIT.get()

    def keeping_all(arrays: Any, validation_split: float) -> tuple[Any, Any]:
        return arrays, split(arrays, validation_split)[1]

    return patched(import_module(_SPLIT.home), _SPLIT.name, keeping_all)
