"""Starting, watching and ending the processes of a training, from the caller's process."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tpu_magic.cluster.output import OutputReplayer
from tpu_magic.cluster.placement import WorkerPlace, actor_options, live_nodes, plan_places
from tpu_magic.cluster.session import START_SECONDS, end_actors
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify, say_again
from tpu_magic.common.words import counted
from tpu_magic.training.job import EpochResult, Rank, State, TrainingJob, WorkerOutput
from tpu_magic.training.member import Member

_Name = tuple[str, int]  # Role and index.
_TITLES = {"worker": "Worker {}", "ps": "Parameter server {}", "chief": "The chief"}
# How long Ray may take to report a death that a surviving process has already tripped over.
_NEWS_SECONDS = 3


class WorkerGroup:
    def __init__(self, ray: Any, backend: str, workers: int, servers: int) -> None:
        self._ray, self._backend = ray, backend
        self._places = place_members(plan_places(live_nodes(ray), workers), backend, servers)
        self._members: dict[_Name, Any] = {}
        # The processes that run the loop. With a parameter server, that is the chief alone.
        self._trainers = [("chief", 0)] if servers else list(self._places)
        self._serving: dict[Any, _Name] = {}  # Calls that return only when their process dies.
        self._training = False
        self._replayer = OutputReplayer()

    @contextmanager
    def started(self) -> Iterator[None]:
        """Start and connect the processes, and end them all after the block."""
        try:
            self._start()
            yield
        finally:
            end_actors(self._ray, list(self._members.values()))

    def prepare(self, job: TrainingJob) -> None:
        shared = self._ray.put(job)  # One copy of the data for each node.
        self._repeat(self._ask("prepare", shared)[0])
        self._training = True

    def run_epoch(self, epoch: int) -> EpochResult:
        result = self._ask("run_epoch", epoch)[0]
        self._repeat(result.output)
        return result

    def state(self) -> State:
        leader = self._trainers[0]
        return self._gather({self._members[leader].state.remote(): leader})[0]

    def _repeat(self, output: WorkerOutput) -> None:
        """Show the leader's output. The others run the same code, and would say the same."""
        self._replayer.replay(output.items)
        for notice in output.notices:
            say_again(notice)

    def _start(self) -> None:
        for (role, index), place in self._places.items():
            # The class's name is what `ps` and Ray's dashboard show.
            actor = self._ray.remote(type(f"Train{role.title()}", (Member,), {}))
            options = actor_options(place, self._backend)
            self._members[role, index] = actor.options(**options).remote(self._backend)
        calls = {member.address.remote(): name for name, member in self._members.items()}
        addresses: dict[str, list[str]] = {}
        for (role, _), address in zip(self._members, self._gather(calls, True), strict=True):
            addresses.setdefault(role, []).append(address)

        calls = {}
        for name, member in self._members.items():
            rank = Rank(*name, addresses, self._places["worker", 0].kind)
            if name in self._trainers:
                calls[member.join.remote(rank)] = name
            else:
                self._serving[member.serve.remote(rank)] = name
        replicas = self._gather(calls, True)
        if len(set(replicas)) > 1:
            raise TpuMagicError(
                f"The workers have {replicas} devices, and each needs the same number. Use nodes "
                "of one kind, or one worker for each device."
            )

    def _ask(self, method: str, *arguments: Any) -> list[Any]:
        return self._gather(
            {getattr(self._members[n], method).remote(*arguments): n for n in self._trainers}
        )

    def _gather(self, calls: dict[Any, _Name], starting: bool = False) -> list[Any]:
        """The results in order. The first failure ends the wait: the others would wait for ever."""
        deadline = time.monotonic() + START_SECONDS
        results: dict[Any, Any] = {}
        while pending := [call for call in calls if call not in results]:
            # Short waits, so that an interrupt is felt at once.
            for call in self._ray.wait([*self._serving, *pending], timeout=0.5)[0]:
                try:
                    results[call] = self._ray.get(call)
                except self._ray.exceptions.RayError as error:
                    if call in calls:
                        raise self._explain(calls[call], error) from error
                    self._lose(self._serving.pop(call), error)
            if starting and time.monotonic() > deadline:
                raise TpuMagicError(
                    f"The workers did not start and meet within {START_SECONDS} seconds. Check "
                    "with `ray status` that the cluster has free resources, and that its nodes "
                    "can reach each other on any port."
                )
        return [results[call] for call in calls]

    def _lose(self, name: _Name, error: Exception) -> None:
        left = sum(role == "worker" for role, _ in self._serving.values())
        if name[0] == "ps" or not left or not self._training:
            raise _failure(name, error) from error
        notify(f"{_title(name)} died. Training goes on with {counted(left, 'worker')}.")

    def _explain(self, name: _Name, error: Exception) -> TpuMagicError:
        """Blame a process that died, if there is one, and not the one that noticed."""
        cause = getattr(error, "cause", None)
        if cause is not None and not isinstance(cause, TpuMagicError):
            others = {call: n for call, n in self._serving.items() if n[0] == "ps"}
            others |= {self._members[n].__ray_ready__.remote(): n for n in self._trainers}
            ended, _ = self._ray.wait([*others], num_returns=len(others), timeout=_NEWS_SECONDS)
            for call in ended:
                try:
                    self._ray.get(call)
                except self._ray.exceptions.RayError as death:
                    return _failure(others[call], death)
        return _failure(name, error)


def place_members(
    workers: list[WorkerPlace], backend: str, servers: int
) -> dict[_Name, WorkerPlace]:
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
    places = {("worker", index): place for index, place in enumerate(workers)}
    for index in range(servers):
        places["ps", index] = WorkerPlace(workers[index % len(workers)].node, "CPU", 0)
    if servers:
        places["chief", 0] = WorkerPlace(workers[0].node, "CPU", 0)
    return places


def _title(name: _Name) -> str:
    return _TITLES[name[0]].format(name[1])


def _failure(name: _Name, error: Exception) -> TpuMagicError:
    cause = getattr(error, "cause", None)
    if isinstance(cause, TpuMagicError):
        return TpuMagicError(str(cause))
    if isinstance(cause, BaseException):
        return TpuMagicError(f"{_title(name)} failed with {type(cause).__name__}: {cause}")
    return ProcessLostError(
        f"{_title(name)} died: it was killed, ran out of memory or lost its node."
    )


class ProcessLostError(TpuMagicError):
    """A death that ends the training. The caller adds what was kept."""
