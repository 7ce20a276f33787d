"""`train`: checking the call, going on from a checkpoint, and collecting the epochs."""

import inspect
import os
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from numbers import Integral
from typing import Any

from tpu_magic.backends import choose_backend, load_backend
from tpu_magic.cluster.output import OutputSettings
from tpu_magic.cluster.pickling import pack_function
from tpu_magic.cluster.session import ray_session
from tpu_magic.common.arguments import positive_integer, refusing_unknown_options
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import saying_once
from tpu_magic.storage.checkpoints import CheckpointFolder
from tpu_magic.training.job import Logs, TrainingJob
from tpu_magic.training.resuming import first_start, resuming, settings_of
from tpu_magic.training.rows import read_rows, validation_rows
from tpu_magic.training.worker_group import ProcessLostError, WorkerGroup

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
    _check_call(build, x, backend, servers)
    training = read_rows({"x": x, "y": y}, backend)
    validation = validation_rows(validation_data, backend)
    folder = None if checkpoints is None else CheckpointFolder(checkpoints)
    packed = pack_function(build, "build")

    starting = (
        nullcontext(first_start(seed))
        if folder is None
        else resuming(folder, settings_of(build, training, validation, batch_size), seed, epochs)
    )
    with saying_once(), starting as start:
        state, history = None, list(start.history)
        if len(history) < epochs:
            job = TrainingJob(
                build=packed,
                training=training,
                validation=validation,
                batch_size=batch_size,
                seed=start.seed,
                build_seed=start.build_seed,
                saves=folder is not None,
                resumes_from=start.checkpoint,
                output_settings=OutputSettings.current(),
            )
            with ray_session(cluster, workers) as ray:
                group = WorkerGroup(ray, backend, workers, servers)
                try:
                    with group.started():
                        group.prepare(job)
                        history += _run_epochs(group, len(history), epochs, folder)
                        state = group.state()
                except ProcessLostError as error:
                    raise TpuMagicError(f"{error} {_what_is_kept(folder)}") from error.__cause__

        # Only now: a model in this process would take an accelerator that the workers need.
        from tpu_magic.backends.seeding import seeded
        from tpu_magic.training import models

        with seeded(start.build_seed):  # As on the workers, for what it draws beside weights.
            model = models.build_model(build, training)
        if state is not None:
            models.set_state(model, state)
        elif start.checkpoint is not None:
            models.restore(model, start.checkpoint)
    model.optimizer.finalize_variable_values(model.trainable_weights)
    return models.attach_history(model, history, -(-training.rows // batch_size)), model


def _run_epochs(
    group: WorkerGroup, done: int, epochs: int, folder: CheckpointFolder | None
) -> Iterator[Logs]:
    for epoch in range(done + 1, epochs + 1):
        began = time.monotonic()
        result = group.run_epoch(epoch)
        if folder is not None and result.checkpoint is not None:
            folder.save(epoch, result.checkpoint, result.logs)
        metrics = "".join(f" - {name}: {value:.4g}" for name, value in result.logs.items())
        print(f"Epoch {epoch}/{epochs} - {time.monotonic() - began:.1f}s{metrics}", flush=True)
        yield result.logs


def _what_is_kept(folder: CheckpointFolder | None) -> str:
    if folder is None:
        return "Pass `checkpoints=` to be able to go on from the last finished epoch."
    if latest := folder.latest():
        return f"{folder.path} is kept up to epoch {latest.epoch}: call `train` again to go on."
    return "No epoch had finished: call `train` again."


def _check_call(build: Any, x: Any, backend: str, servers: int) -> None:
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
    if x is None:
        raise TpuMagicError("`x` is None. Pass the training inputs.")
    if backend not in ("jax", "tensorflow"):
        load_backend(backend)  # Refuses it.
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
