"""The processes of a training: first the caller's side, and then a member's.

They go in rounds. A member ends each with a question, and is answered when all have asked theirs.
"""

import io
import math
import socket
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, redirect_stdout
from typing import Any

import keras
import ray

from tpu_magic.backends.settings import Settings
from tpu_magic.cluster.output import capturing_output
from tpu_magic.cluster.workers import (
    START_SECONDS,
    Channel,
    Died,
    Failed,
    Message,
    WorkerPlace,
    Workers,
    plan_places,
    ray_session,
)
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import counted, notify, recording, say_again
from tpu_magic.storage.checkpoints import CheckpointFolder
from tpu_magic.storage.records import Logs
from tpu_magic.training import models
from tpu_magic.training.job import ModelState, Rank, Report, Stepper, TrainingJob

_NAMES = {"worker": "Worker {}", "ps": "Parameter server {}", "chief": "The chief"}
# How long Ray may take to report a death that a surviving process has already tripped over.
_NEWS_SECONDS = 3


def train_on_workers(
    job: TrainingJob,
    folder: CheckpointFolder | None,
    workers: int,
    servers: int,
    cluster: str | None,
) -> tuple[list[Logs], ModelState | None]:
    """Run, show and save the epochs that are left. Return all logs, and the model's last state."""
    history, began = list(job.start.history), time.monotonic()
    with closing(_reports(job, workers, servers, cluster)) as reports:
        for report in reports:
            for show in report.output:
                show()
            for notice in report.notices:
                say_again(notice)
            if report.logs is not None:
                history.append(report.logs)
                if folder is not None and report.checkpoint is not None:
                    folder.save(len(history), report.checkpoint, report.logs)
                seconds = time.monotonic() - began
                metrics = "".join(f" - {name}: {value:.4g}" for name, value in report.logs.items())
                print(f"Epoch {len(history)}/{job.epochs} - {seconds:.1f}s{metrics}", flush=True)
            began = time.monotonic()
    return history, report.state


def _reports(
    job: TrainingJob, workers: int, servers: int, cluster: str | None
) -> Generator[Report, None, None]:
    """Yield each report of the leader. The others run the same code, and would say the same."""
    with ray_session(cluster, workers):
        members = place_members(plan_places(workers), keras.backend.backend(), servers)
        names = {member: _NAMES[member[0]].format(member[1]) for member in members}
        places = {names[member]: place for member, place in members.items()}
        with closing(Workers(places, _take_part)) as group:
            addresses: dict[str, list[str]] = {}
            for (role, _), address in zip(members, _gather(group, places), strict=True):
                addresses.setdefault(role, []).append(address)

            device = members["worker", 0].kind
            ranks = {name: Rank(*member, addresses, device) for member, name in names.items()}
            for name, rank in ranks.items():
                group.resume(name, rank)
            trainers = [name for name, rank in ranks.items() if rank.trains]
            _gather(group, trainers)

            shared = ray.put(job)  # One copy of the data for each node.
            for name in trainers:
                group.resume(name, shared)
            yield _gather(group, trainers, math.inf)[0]

            spare = {n for n, rank in ranks.items() if rank.role == "worker" and not rank.trains}
            for _ in range(len(job.start.history), job.epochs):
                for name in trainers:
                    group.resume(name, None)
                yield _gather(group, trainers, math.inf, spare)[0]


def _gather(
    group: Workers,
    names: Iterable[str],
    seconds: float = START_SECONDS,
    spare: set[str] | None = None,
) -> list[Any]:
    """The next question of each, in order. All but one of the `spare` workers may die."""
    said: dict[str, Any] = {}
    failure, deadline = None, time.monotonic() + seconds
    while failure or said.keys() != set(names):
        if time.monotonic() > deadline:
            if failure is not None:
                raise failure.error()
            raise TpuMagicError(
                f"The workers did not start and meet within {seconds} seconds. Check with `ray "
                "status` that the cluster has free resources, and that its nodes can reach each "
                "other on any port."
            )
        for name, event in group.news():
            match event:
                case Message(content):
                    said[name] = content
                case Failed(is_refusal=True):
                    raise event.error()
                case Failed() if failure is None:  # Blame a process that died, if there is one.
                    failure, deadline = event, time.monotonic() + _NEWS_SECONDS
                case Died() if spare and name in spare and len(spare) > 1:
                    spare.remove(name)
                    notify(f"{name} died. Training goes on with {counted(len(spare), 'worker')}.")
                case Died(cause):
                    raise TpuMagicError(
                        f"{name} died: it was killed, ran out of memory or lost its node. With "
                        "`checkpoints=`, another call goes on from the last finished epoch."
                    ) from RuntimeError(cause)
    return [said[name] for name in names]


def place_members(
    workers: list[WorkerPlace], backend: str, servers: int
) -> dict[tuple[str, int], WorkerPlace]:
    """Each process's place, by its role and index."""
    if workers[0].kind == "TPU":
        if backend == "tensorflow":
            raise TpuMagicError(
                "TensorFlow's multi-worker strategies do not drive TPUs. Use the JAX backend."
            )
        if len({place.node for place in workers}) < len(workers):
            raise TpuMagicError(
                "Workers that train one model need a TPU host each. Pass as many `workers` as "
                "the slice has hosts."
            )
    if not servers and len(set(devices := [place.amount for place in workers])) > 1:
        raise TpuMagicError(
            f"The workers have {devices} devices, and each needs the same number. Use nodes of "
            "one kind, or one worker for each device."
        )
    places = {("worker", index): place for index, place in enumerate(workers)}
    for index in range(servers):
        places["ps", index] = WorkerPlace(workers[index % len(workers)].node, "CPU", 0)
    if servers:
        places["chief", 0] = WorkerPlace(workers[0].node, "CPU", 0)
    return places


def _take_part(channel: Channel) -> None:
    rank: Rank = channel.ask(_free_address())
    stepper = _meet_the_others(rank)
    for report in train_model(stepper, channel.ask(None), leads=rank.index == 0):
        channel.ask(report)


def _free_address() -> str:
    host = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as probe:
        return f"{f'[{host}]' if ':' in host else host}:{probe.getsockname()[1]}"


def _meet_the_others(rank: Rank) -> Stepper:
    if keras.backend.backend() == "jax":
        from tpu_magic.training.on_jax import JaxStepper

        return JaxStepper(rank)
    from tpu_magic.training.on_tensorflow import AsynchronousStepper, TensorFlowStepper, serve

    if not rank.trains:
        serve(rank)  # It never returns.
    return AsynchronousStepper(rank) if rank.role == "chief" else TensorFlowStepper(rank)


def train_model(stepper: Stepper, job: TrainingJob, leads: bool) -> Iterator[Report]:
    """Build the model, then run the epochs. Only the process that `leads` validates and saves."""
    function, _ = job.build.load()
    with capturing_output(job.output_settings) as captured, recording() as notices:
        with redirect_stdout(io.StringIO()):  # The caller calls `build` too, and shows its output.
            model, plain = _prepare(stepper, function, job, leads)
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


def _prepare(stepper: Stepper, function: Any, job: TrainingJob, leads: bool) -> tuple[Any, Any]:
    """The distributed model, and an ordinary one on one device that validates and is saved."""

    def build(function: Any = function) -> Any:
        models.start_afresh(job.start.build_seed)
        return models.build_model(function, job.training)

    def build_anew() -> Any:
        """With a new copy of what `build` captures, such as a generator that it draws from."""
        with Settings.current().applied():
            again, _ = job.build.load()
        return build(again)

    model = stepper.start(build, job)
    plain = model if keras.backend.backend() == "jax" else build_anew()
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
