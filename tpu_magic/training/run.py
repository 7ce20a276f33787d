"""`train`: checking the call, going on from a checkpoint, and returning the model."""

import inspect
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from tpu_magic.backends import choose_backend, load_backend
from tpu_magic.common.arguments import positive_integer, refusing_unknown_options
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import counted, inform, listed, saying_once
from tpu_magic.data.arrays import device_dtype, is_stream, leaves, refuse_wrapping
from tpu_magic.data.digest import digest_of
from tpu_magic.data.table import Table
from tpu_magic.identity import fingerprint
from tpu_magic.storage.checkpoints import CheckpointFolder
from tpu_magic.storage.records import Logs
from tpu_magic.training.job import NEW_FOLDER, Start, TrainingJob

_WEIGHTS_CURE = (
    "Put the weights into the loss that `build` compiles, as a further column of `y` if they are "
    "the rows' own. Or call `model.fit` under `%%tpu`, which takes them."
)
_CURES = {
    "callbacks": (
        "`checkpoints=` saves each epoch, a schedule varies the learning rate, and a call with "
        "more `epochs` goes on. For callbacks, call `model.fit` under `%%tpu`."
    ),
    "class_weight": _WEIGHTS_CURE,
    "sample_weight": _WEIGHTS_CURE,
    "validation_split": "Split the rows yourself, and pass `validation_data=(x_val, y_val)`.",
}
_IN_WORDS = {
    "data": "other data",
    "validation": "other `validation_data`",
    "build": "other code or values in `build`",
    "batch_size": "another `batch_size`",
    "seed": "another `seed`",
}


@refusing_unknown_options(_CURES)
def train(
    build: Callable[[], Any],
    x: Any,
    y: Any,
    *,
    epochs: int,
    batch_size: int,
    validation_data: Any = None,
    workers: int = 2,
    parameter_servers: int = 0,
    cluster: str | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
    seed: int | None = None,
) -> tuple[Any, Any]:
    """Train the compiled Keras model that `build()` returns, and return `(history, model)`.

    `batch_size` is global. The workers take each step together, or with `parameter_servers`
    (TensorFlow only) each at its own pace. They run on a local Ray, or on the one at `cluster`.
    Every epoch is written to the folder `checkpoints`, and the same call goes on from the last.
    `seed` fixes the initial weights, the shuffling and dropout.
    """
    backend = choose_backend()
    epochs = positive_integer("epochs", epochs)
    batch_size = positive_integer("batch_size", batch_size)
    workers = positive_integer("workers", workers)
    servers = _count("parameter_servers", parameter_servers)
    seed = None if seed is None else _count("seed", seed)
    _check_call(build, backend, servers)
    training, validation = read_rows({"x": x, "y": y}), _validation_rows(validation_data)
    load_backend(backend)
    for table in filter(None, [training, validation]):  # Now, and not when a worker reaches a row.
        for name, array in table.named_arrays():
            refuse_wrapping(array, name, device_dtype(array.dtype))

    # These import Ray and Keras, which `follow` must not.
    from tpu_magic.backends.settings import seeded
    from tpu_magic.cluster.output import OutputSettings
    from tpu_magic.cluster.pickling import pack_function
    from tpu_magic.training import models
    from tpu_magic.training.worker_group import train_on_workers

    folder = None if checkpoints is None else CheckpointFolder(checkpoints)
    packed = pack_function(build, "build")
    with (
        saying_once(),
        _resuming(folder, build, training, validation, batch_size, seed, epochs) as start,
    ):
        history, state = start.history, None
        if len(history) < epochs:
            saves, output = folder is not None, OutputSettings.current()
            job = TrainingJob(
                packed, training, validation, batch_size, start, epochs, saves, output
            )
            history, state = train_on_workers(job, folder, workers, servers, cluster)

        # Only now: a model in this process would take an accelerator that the workers need.
        with seeded(start.build_seed):  # As on the workers, for what it draws beside weights.
            model = models.build_model(build, training)
        if state is not None:
            models.set_state(model, state)
        elif start.checkpoint is not None:
            models.restore(model, start.checkpoint)
    model.optimizer.finalize_variable_values(model.trainable_weights)
    return models.attach_history(model, history, -(-training.rows // batch_size)), model


def read_rows(named: dict[str, Any]) -> Table:
    """x, y and the sample weights, in that order, under the names of their arguments."""
    for place, (name, value) in enumerate(named.items()):
        # Before NumPy sees it, which would read a whole dataset into memory.
        if is_stream(value) or (value is None and place == 0):
            raise TpuMagicError(
                f"`{name}` is a {type(value).__name__}, and `train` and `follow` pick rows by "
                "number. Pass arrays; `numpy.load(FILE, mmap_mode='r')` keeps one on disk."
            )
    return Table.read(named)


def _validation_rows(data: Any) -> Table | None:
    if data is None:
        return None
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise TpuMagicError(
            "`validation_data` must be `(x, y)` or `(x, y, sample_weight)`, each holding arrays."
        )
    if len(data) == 3 and data[1] is None:
        raise TpuMagicError("`validation_data` has sample weights and no targets. Pass both.")
    return read_rows({f"validation_data[{i}]": part for i, part in enumerate(data)})


def _check_call(build: Any, backend: str, servers: int) -> None:
    if not callable(build) or hasattr(build, "compile"):
        raise TpuMagicError(
            f"`build` is a {type(build).__name__}. Pass a function that returns a compiled Keras "
            "model, so that each worker can make its own."
        )
    try:
        inspect.signature(build).bind()
    except TypeError as error:
        raise TpuMagicError(
            f"`build` is called without arguments ({error}). Bind them with `functools.partial`."
        ) from None
    if servers and backend != "tensorflow":
        raise TpuMagicError(
            f"Parameter servers need the TensorFlow backend, and Keras runs on {backend}. Leave "
            "out `parameter_servers` to train synchronously, or restart with "
            "KERAS_BACKEND=tensorflow set before Keras is imported."
        )


def _count(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or not 0 <= int(value) < 2**32:
        raise TpuMagicError(f"`{name}` is {value!r}. Pass a whole number from 0 to 2**32 - 1.")
    return int(value)


def stored_digest(table: Table) -> str:
    """A digest that checkpoint folders hold, so it must never change for the same data."""
    return digest_of((f"{array.shape}{array.dtype}", array) for array in leaves(table.arrays))


@contextmanager
def _resuming(
    folder: CheckpointFolder | None,
    build: Callable[[], Any],
    training: Table,
    validation: Table | None,
    batch_size: int,
    seed: int | None,
    epochs: int,
) -> Iterator[Start]:
    """Hold the folder, if there is one and no other training has used it. Yield where to begin."""
    stored = (folder and folder.models() and folder.settings()) or {}
    if seed is None:
        seed = int(stored.get("seed", secrets.randbelow(2**31)))
    if folder is None:
        yield Start(seed, seed)
        return
    settings = {
        "data": stored_digest(training),
        "validation": None if validation is None else stored_digest(validation),
        "build": fingerprint.digest_of(build),
        "batch_size": batch_size,
        "seed": seed,
    }
    if changes := [_IN_WORDS[k] for k, value in settings.items() if stored.get(k, value) != value]:
        raise TpuMagicError(
            f"The model in {folder.path} was trained with {listed(changes)}. {NEW_FOLDER}"
        )
    with folder.training(stored or settings):
        yield Start(seed, stored.get("build_seed", seed), *_finished_epochs(folder, epochs))


def _finished_epochs(folder: CheckpointFolder, epochs: int) -> tuple[list[Logs], bytes | None]:
    files = folder.models()
    if not files:
        return [], None
    done = min(max(files), epochs)
    held = f"{folder.path} holds {counted(max(files), 'epoch')}"
    if done not in files:
        raise TpuMagicError(
            f"{held}, but no longer the model of epoch {epochs}. Pass `epochs={max(files)}` or "
            "more, or a new `checkpoints` folder."
        )
    if done == epochs:
        inform(f"{held}, so nothing is trained: this is the model of epoch {done}.")
    else:
        inform(f"{held}, so training goes on with epoch {done + 1}.")
    return [folder.logs(epoch) for epoch in range(1, done + 1)], files[done].read_bytes()
