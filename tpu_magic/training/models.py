"""Building the user's model, and moving its state between processes and files."""

import io
import json
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tpu_magic.backends.settings import set_seed
from tpu_magic.common.errors import TpuMagicError, first_cause
from tpu_magic.data.table import Table
from tpu_magic.storage.records import Logs
from tpu_magic.training.job import NEW_FOLDER, ModelState
from tpu_magic.upstream.keras_saving import file_content
from tpu_magic.upstream.keras_trainer import SYMBOLIC_BUILD, all_layers
from tpu_magic.upstream.worker_internals import RESET_NAMES, seed_generators

# Parts of a saved configuration that differ between two runs of the same code.
_INCIDENTAL = {"name", "shared_object_id", "keras_history", "input_layers", "output_layers"}


def start_afresh(seed: int) -> None:
    """Make the next `build()` repeat the first one's random draws and automatic names."""
    RESET_NAMES.get()()  # Or a second model's metrics are "auc_1" and the like.
    set_seed(seed)


def build_model(build: Callable[[], Any], rows: Table) -> Any:
    """The user's model with every variable made: weights, optimizer slots and metrics."""
    model = build()
    if not isinstance(model, keras.Model):
        raise TpuMagicError(
            f"`build()` returned {type(model).__name__}. Return a compiled Keras model."
        )
    if getattr(model, "optimizer", None) is None:
        raise TpuMagicError(
            "`build()` returned a model that is not compiled with an optimizer. "
            "Call `model.compile(optimizer, loss)` before returning it."
        )
    for name, value in vars(model).items():
        if isinstance(value, keras.Optimizer) and value is not model.optimizer:
            raise TpuMagicError(
                f"The model has a second optimizer, `{name}`, and `train` shares and saves the "
                "state of only the one passed to `compile`. Use one optimizer, or call `fit`."
            )
    for layer in all_layers(model):
        if getattr(layer, "stateful", False):
            raise TpuMagicError(
                f"The layer {layer.name!r} is stateful, and workers take their rows in shuffled "
                "order. Leave out `stateful=True`, and give it its context through `windows`."
            )
    SYMBOLIC_BUILD.of(model)(data_batch=batch_of(rows, slice(2)))
    return model


def batch_of(table: Table, rows: Any) -> Any:
    """As `fit` hands it to a step: without targets, an array is not wrapped in a tuple."""
    return keras.tree.lists_to_tuples(keras.utils.pack_x_y_sample_weight(*table.take(rows)))


def refuse_chance_constants(model: Any, build: Callable[[], Any]) -> None:
    """Only weights pass between processes, so all else must come out of each `build()` alike."""
    if not (ours := _constants(model)):
        return
    for (name, one), (_, other) in zip(ours, _constants(build()), strict=False):
        if one.shape != other.shape or one.tobytes() != other.tobytes():
            raise TpuMagicError(
                f"`{name}` differs between two calls of `build()`, so each worker would train "
                "another model. Draw it with a seed or with `numpy.random`'s own functions, or "
                "make it a weight with `add_weight(trainable=False)`."
            )


def _constants(model: Any) -> list[tuple[str, Any]]:
    return [
        (f"{type(layer).__name__}.{name}", array)
        for layer in all_layers(model)
        for name, value in vars(layer).items()
        if isinstance(value, np.ndarray) or keras.ops.is_tensor(value)
        if not isinstance(value, keras.Variable)
        and not (array := np.asarray(value)).dtype.hasobject
    ]


def get_state(model: Any) -> ModelState:
    return [keras.ops.convert_to_numpy(variable) for variable in _state_variables(model)]


def set_state(model: Any, state: ModelState) -> None:
    variables = _state_variables(model)
    if [tuple(variable.shape) for variable in variables] != [value.shape for value in state]:
        raise TpuMagicError(
            "`build()` made different models in two calls. Make it return the same layers and "
            "optimizer each time."
        )
    for variable, value in zip(variables, state, strict=True):
        variable.assign(value)


def _state_variables(model: Any) -> list[Any]:
    return [*model.weights, *model.optimizer.variables]


def begin_epoch(model: Any, seed: int, epoch: int) -> None:
    """Reset the metrics, and reseed dropout, whose state no checkpoint holds."""
    model.reset_metrics()
    for place, generator in enumerate(seed_generators(model)):
        draw = np.random.default_rng((seed, epoch, place, 1))
        # Small enough to leave room in 31 bits for an offset.
        generator.state.assign([int(draw.integers(2**30)), 0])


def epoch_logs(model: Any, last_step: dict[str, Any]) -> Logs:
    """What `train_step` logs: over the epoch where a metric tracks it, else from the last step."""
    tracked = _scalars(model.get_metrics_result())
    # A step of the user's own may log a loss and leave the model's tracker of it at 0.
    return {name: tracked.get(name) or log for name, log in _scalars(last_step).items()}


def _scalars(logs: dict[str, Any], prefix: str = "") -> Logs:
    """Metrics as floats. One with a value for each class becomes `name_0`, `name_1`, ..."""
    flat = {}
    for name, value in sorted(logs.items()):
        # A metric may return its distributed variable, which NumPy cannot read.
        values = np.ravel(value.numpy() if hasattr(value, "numpy") else value)
        for place, number in enumerate(values):
            flat[prefix + (name if len(values) == 1 else f"{name}_{place}")] = float(number)
    return flat


def validate(model: Any, rows: Table, batch_size: int) -> Logs:
    # Batches are cut on demand, because Keras would first copy an array of windows whole.
    steps = -(-rows.rows // batch_size)
    data: Any = (batch_of(rows, slice(i * batch_size, (i + 1) * batch_size)) for i in range(steps))
    if len(rows.arrays) == 1:  # A stream would wrap inputs without targets in a tuple.
        data = rows.take(slice(None))[0]
    try:
        logs = model.evaluate(data, batch_size=batch_size, steps=steps, verbose=0, return_dict=True)
    except Exception as error:  # Each backend has its own errors for a wrong shape or type.
        raise TpuMagicError(
            "The model cannot be evaluated on `validation_data`. Pass it in the form of `x` and "
            f"`y`. Keras said: {first_cause(error)}"
        ) from error
    return _scalars(logs, "val_")


def try_validating(model: Any, rows: Table, batch_size: int) -> None:
    """On the first batch, so that rows of a wrong form cost no epoch."""
    state = get_state(model)  # A layer may change its weights in any call.
    first = Table(rows.take(slice(batch_size)), min(batch_size, rows.rows))
    validate(model, first, batch_size)
    set_state(model, state)


def attach_history(model: Any, epochs: list[Logs], steps: int) -> Any:
    """The `History` that `fit` would return, which it also leaves in `model.history`."""
    history = keras.callbacks.History()
    history.set_model(model)
    history.set_params({"epochs": len(epochs), "steps": steps, "verbose": 2})
    history.on_train_begin()
    # A metric that only some calls asked for has NaN in the other epochs.
    missing = dict.fromkeys((name for logs in epochs for name in logs), float("nan"))
    for epoch, logs in enumerate(epochs):
        history.on_epoch_end(epoch, missing | logs)
    return history


def to_file(model: Any) -> bytes:
    try:
        return file_content(model)
    except (NotImplementedError, TypeError) as error:
        raise TpuMagicError(
            "The model cannot be saved as a checkpoint. Give its own layers, losses and "
            f"metrics a `get_config`, or leave out `checkpoints`. Keras said: {error}"
        ) from error


def restore(model: Any, checkpoint: bytes) -> None:
    """Load a checkpoint's weights and optimizer state, if it is one of this model."""
    fresh = to_file(model)
    other = f"`build()` now makes another model or optimizer than the checkpoint's. {NEW_FOLDER}"
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("error", "Skipping variable loading")
        path = Path(folder, "model.keras")
        path.write_bytes(checkpoint)
        try:
            model.load_weights(path)
        except (zipfile.BadZipFile, OSError) as error:
            raise TpuMagicError(
                f"The last checkpoint is damaged ({error}). Delete its .keras file to go on from "
                "the one before."
            ) from error
        except (ValueError, UserWarning) as error:
            raise TpuMagicError(f"{other} Keras said: {error}") from error
    # The digest of `build` misses what it reads from outside, and a folder of 0.1 has none.
    if not _agree(_config_in(fresh), _config_in(checkpoint)):
        raise TpuMagicError(other)


def _config_in(file: bytes) -> Any:
    with zipfile.ZipFile(io.BytesIO(file)) as archive:
        return json.loads(archive.read("config.json"))


def _agree(ours: Any, theirs: Any) -> bool:
    """Compare only the keys that both have, since a release of Keras may add an argument."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        keys = (ours.keys() & theirs.keys()) - _INCIDENTAL
        if ours.get("class_name") == "__lambda__":  # Its stored code has its file's name and lines.
            keys.discard("config")
        return all(_agree(ours[key], theirs[key]) for key in keys)
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_agree, ours, theirs))
    return bool(ours == theirs)
