"""One process of a training. Each of its questions ends a round, in which it waits for the rest."""

import io
import socket
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any

import ray

from tpu_magic.backends import load_backend
from tpu_magic.cluster.output import capturing_output
from tpu_magic.cluster.workers import Channel
from tpu_magic.common.notices import recording
from tpu_magic.training.job import Rank, Report, Stepper, TrainingJob


def take_part(channel: Channel, backend: str) -> None:
    load_backend(backend)  # Slow, so it comes before the port is chosen.
    rank: Rank = channel.ask(_free_address())
    if rank.trains:
        stepper = _stepper_for(rank, backend)  # It meets the others.
        for report in train_model(stepper, channel.ask(None), backend, leads=rank.index == 0):
            channel.ask(report)
    else:
        from tpu_magic.training.on_tensorflow import serve

        serve(rank)


def train_model(stepper: Stepper, job: TrainingJob, backend: str, leads: bool) -> Iterator[Report]:
    """Build the model, then run the epochs. Only the process that `leads` validates and saves."""
    from tpu_magic.training import models

    function, _ = job.build.load()
    with capturing_output(job.output_settings) as captured, recording() as notices:
        with redirect_stdout(io.StringIO()):  # The caller calls `build` too, and shows its output.
            model, plain = _prepare(stepper, function, job, backend, leads)
        yield Report(notices, captured.take())
        for epoch in range(len(job.start.history) + 1, job.epochs + 1):
            models.begin_epoch(model, job.start.seed, epoch)
            logs, checkpoint, state = stepper.run_epoch(epoch), None, None
            if leads:
                if plain is not model:
                    models.set_state(plain, models.get_state(model))
                if job.validation is not None:
                    logs |= models.validate(plain, job.validation, job.batch_size)
                checkpoint = models.to_file(plain) if job.saves else None
                state = models.get_state(plain) if epoch == job.epochs else None
            yield Report(notices, captured.take(), logs, checkpoint, state)


def _prepare(
    stepper: Stepper, function: Any, job: TrainingJob, backend: str, leads: bool
) -> tuple[Any, Any]:
    """The distributed model, and an ordinary one on one device that validates and is saved."""
    from tpu_magic.backends.settings import Settings
    from tpu_magic.training import models

    def build(function: Any = function) -> Any:
        models.start_afresh(job.start.build_seed)
        return models.build_model(function, job.training)

    def build_anew() -> Any:
        """With a new copy of what `build` captures, such as a generator that it draws from."""
        with Settings.current().applied():
            again, _ = job.build.load()
        return build(again)

    model = stepper.start(build, job)
    plain = model if backend == "jax" else build_anew()
    if leads:
        models.refuse_chance_constants(model, build_anew)
    if job.start.checkpoint is not None:
        models.restore(plain, job.start.checkpoint)
        models.set_state(model, models.get_state(plain))
    elif job.saves and leads:
        models.to_file(plain)  # Fail now, not after the first epoch.
    if job.validation is not None and leads:
        models.try_validating(plain, job.validation, job.batch_size)
    return model, plain


def _free_address() -> str:
    host = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as probe:
        return f"{f'[{host}]' if ':' in host else host}:{probe.getsockname()[1]}"


def _stepper_for(rank: Rank, backend: str) -> Stepper:
    if backend == "jax":
        from tpu_magic.training.on_jax import JaxStepper

        return JaxStepper(rank)
    from tpu_magic.training.on_tensorflow import AsynchronousStepper, TensorFlowStepper

    return AsynchronousStepper(rank) if rank.role == "chief" else TensorFlowStepper(rank)
