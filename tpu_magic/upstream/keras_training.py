"""What Keras keeps privately about a training: its seeds, its first epoch, and a layer's books."""

from typing import Any

from tpu_magic.upstream.names import PrivateName

_STATE = "keras.src.backend.common.global_state"
_GET = PrivateName(_STATE, "get_global_attribute")
_SET = PrivateName(_STATE, "set_global_attribute")
_GENERATOR_KEY = PrivateName("keras.src.random.seed_generator", "GLOBAL_SEED_GENERATOR")
_INITIAL_EPOCH = PrivateName("keras.Model", "_initial_epoch")
_TRACKER = PrivateName("keras.Layer", "_tracker")
_CALLS = PrivateName("keras.Layer", "_inbound_nodes")


def global_seed_generator() -> Any:
    """The generator of the `keras.random` calls that name none. None until the first such call."""
    return _GET.get()(_GENERATOR_KEY.get())


def set_global_seed_generator(generator: Any) -> None:
    _SET.get()(_GENERATOR_KEY.get(), generator)


def set_initial_epoch(model: Any, epoch: int | None) -> None:
    """From `on_train_begin`, overrule the `initial_epoch` of this and every later `fit`."""
    _INITIAL_EPOCH.of(model)
    setattr(model, _INITIAL_EPOCH.name, epoch)


def tracker_of(owner: Any) -> Any:
    """What lists the variables and parts of a layer, an optimizer or a metric."""
    return _TRACKER.of(owner)


def calls_of(layer: Any) -> list[Any]:
    """The layer's list of the places where functional models use it."""
    return _CALLS.of(layer)


def profiles_batches(board: Any) -> bool:
    """Whether a TensorBoard callback has a `profile_batch`. Yes, if that cannot be told."""
    return bool(getattr(board, "_should_trace", True))
