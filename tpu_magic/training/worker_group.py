"""Leading the processes of a training through their rounds, from the caller's process."""

import math
import time
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

import ray

from tpu_magic.cluster.session import ray_session
from tpu_magic.cluster.workers import (
    START_SECONDS,
    Died,
    Failed,
    Message,
    WorkerPlace,
    Workers,
    plan_places,
)
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify
from tpu_magic.common.words import counted
from tpu_magic.storage.checkpoints import CheckpointFolder
from tpu_magic.training.job import Rank, Report, State, TrainingJob
from tpu_magic.training.member import take_part
from tpu_magic.training.resuming import Logs

_NAMES = {"worker": "Worker {}", "ps": "Parameter server {}", "chief": "The chief"}
# How long Ray may take to report a death that a surviving process has already tripped over.
_NEWS_SECONDS = 3


class _ProcessLostError(Exception):
    """A death that ends the training."""


def train_on_workers(
    job: TrainingJob,
    folder: CheckpointFolder | None,
    backend: str,
    workers: int,
    servers: int,
    cluster: str | None,
) -> tuple[list[Logs], State | None]:
    """Run, show and save the epochs that are left. Return all logs, and the model's last state."""
    history, began = list(job.start.history), time.monotonic()
    try:
        with closing(_reports(job, backend, workers, servers, cluster)) as reports:
            for report in reports:
                report.show_output()
                if report.logs is not None:
                    history.append(report.logs)
                    if folder is not None and report.checkpoint is not None:
                        folder.save(len(history), report.checkpoint, report.logs)
                    _print_epoch(f"{len(history)}/{job.epochs}", began, report.logs)
                began = time.monotonic()
    except _ProcessLostError as error:
        cure = "Call `train` again."
        if folder is None:
            cure = "Pass `checkpoints=` to be able to go on from the last finished epoch."
        elif history:
            cure = f"{folder.path} is kept up to epoch {len(history)}: call `train` again to go on."
        raise TpuMagicError(f"{error} {cure}") from error.__cause__
    return history, report.state


def _print_epoch(epoch: str, began: float, logs: Logs) -> None:
    metrics = "".join(f" - {name}: {value:.4g}" for name, value in logs.items())
    print(f"Epoch {epoch} - {time.monotonic() - began:.1f}s{metrics}", flush=True)


def _reports(
    job: TrainingJob, backend: str, workers: int, servers: int, cluster: str | None
) -> Generator[Report, None, None]:
    """Yield each report of the leader. The others run the same code, and would say the same."""
    with ray_session(cluster, workers):
        members = place_members(plan_places(workers), backend, servers)
        names = {member: _NAMES[member[0]].format(member[1]) for member in members}
        places = {names[member]: place for member, place in members.items()}
        with closing(Workers(places, backend)) as group:
            for name in places:
                group.start(name, take_part, backend)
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
                case Failed() if failure is None:  # Blame a process that died, if there is one.
                    failure, deadline = event, time.monotonic() + _NEWS_SECONDS
                case Died() if spare and name in spare and len(spare) > 1:
                    spare.remove(name)
                    notify(f"{name} died. Training goes on with {counted(len(spare), 'worker')}.")
                case Died(cause):
                    raise _ProcessLostError(
                        f"{name} died: it was killed, ran out of memory or lost its node."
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
