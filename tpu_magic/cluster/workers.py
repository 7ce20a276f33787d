"""Workers: Ray actors that each run a program, which talks to the caller through a `Channel`.

A scan and `train` both place, start, watch and end their processes here.
"""

import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tpu_magic.backends import choose_backend, installed
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.words import counted

# How long a cluster may take to start a process before we give up on it.
START_SECONDS = 300
_END_SECONDS = 30


@dataclass(frozen=True)
class WorkerPlace:
    """A worker's node, and its share of that node's devices."""

    node: str
    kind: str  # Ray's name of the resource: "TPU", "GPU" or "CPU".
    amount: int

    def actor_options(self, backend: str) -> dict[str, Any]:
        """The arguments of `Actor.options`: node, accelerator and environment."""
        environment = {"KERAS_BACKEND": backend}
        if self.kind == "CPU":
            environment |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        return {
            "runtime_env": {"env_vars": environment},
            "num_cpus": self.amount if self.kind == "CPU" else 0,
            "num_gpus": self.amount if self.kind == "GPU" else 0,
            "resources": {"TPU": self.amount} if self.kind == "TPU" else {},
            # Soft, so that it runs on another node if this one has died.
            "scheduling_strategy": NodeAffinitySchedulingStrategy(self.node, soft=True),
        }


def plan_places(workers: int | None) -> list[WorkerPlace]:
    """Spread workers over the nodes with the best kind of device, and share those devices out.

    Without a number of workers, each of those nodes gets one.
    """
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    kind = next((k for k in ("TPU", "GPU") if any(n.get(k) for n in nodes.values())), "CPU")
    devices = {node: int(resources.get(kind, 0)) for node, resources in sorted(nodes.items())}
    workers = workers or sum(count > 0 for count in devices.values()) or 1
    turns = [n for turn in range(workers) for n, count in devices.items() if turn < count]
    if len(turns) < workers:
        raise TpuMagicError(
            f"The cluster has {counted(len(turns), kind)} for {counted(workers, 'worker')}, and "
            "each worker needs one. Pass fewer `workers`, or add nodes."
        )
    chosen = turns[:workers]
    return [WorkerPlace(n, kind, _share(kind, devices[n], chosen.count(n))) for n in chosen]


def _share(kind: str, devices: int, workers: int) -> int:
    if kind == "CPU":
        return 1
    if kind == "TPU" and workers > 1:
        # Ray can tell libtpu the shape of a part of a host only if that part is 1 or 2 chips.
        return min(devices // workers, 2)
    return devices // workers


class WorkerTraceback(Exception):
    """Shown as the cause of a worker's exception, whose own frames do not travel."""


@dataclass(frozen=True)
class Message:
    content: Any
    awaits_answer: bool


@dataclass(frozen=True)
class Failed:
    """The worker's program has raised an exception."""

    message: str
    traceback: str
    is_refusal: bool  # Whether it is one of ours, whose message has the cause.

    def error(self) -> TpuMagicError:
        error = TpuMagicError(self.message)
        error.__cause__ = WorkerTraceback(f"\n{self.traceback}")
        return error


@dataclass(frozen=True)
class Died:
    """The worker's process is gone, or out of reach."""

    cause: str  # Ray's account.


class Channel:
    """A program's connection to the process that started it."""

    def __init__(self) -> None:
        self.incoming: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.outgoing: queue.SimpleQueue[Message | Failed] = queue.SimpleQueue()

    def tell(self, content: Any) -> None:
        self.outgoing.put(Message(content, awaits_answer=False))

    def ask(self, content: Any) -> Any:
        self.outgoing.put(Message(content, awaits_answer=True))
        return self.incoming.get()


class Workers:
    """The caller's side of its workers, which it knows by names such as "Worker 0".

    Each runs `program`, on one thread for its whole life, as Keras's state is thread-local.
    """

    def __init__(
        self, places: Mapping[str, WorkerPlace], program: Callable[[Channel], None]
    ) -> None:
        self.places = places
        # In the object store, so that it goes to each node once, for later workers too.
        self._fetch_program = partial(ray.get, ray.put(program))
        self._actors: dict[str, Any] = {}
        self._listening: dict[ray.ObjectRef, str] = {}  # Each `exchange` in flight.
        for name in places:
            self.start(name)

    def start(self, name: str) -> None:
        # The class's name is what `ps` and Ray's dashboard show.
        kind: Any = ray.remote(type(name, (_Actor,), {}))
        placed = kind.options(**self.places[name].actor_options(choose_backend()))
        self._actors[name] = placed.remote(installed.version("keras"), self._fetch_program)
        self.resume(name)

    def resume(self, name: str, *answer: Any) -> None:
        """Listen to a worker again, with the answer to its question if it has asked one."""
        self._listening[self._actors[name].exchange.remote(*answer)] = name

    def news(self) -> Iterator[tuple[str, Message | Failed | Died]]:
        """What the workers have to report, by name, after a short wait for the first."""
        calls = list(self._listening)
        ray.wait(calls, timeout=0.5)  # Python sees an interrupt only between calls.
        # All that have news, so that a talkative worker cannot starve the others.
        for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0]:
            name = self._listening.pop(call)
            try:
                events = ray.get(call)
            except RayError as error:
                ray.kill(self._actors[name])  # It may only be out of reach, and come back.
                yield name, Died(str(error))
                continue
            if not any(isinstance(event, Message) and event.awaits_answer for event in events):
                self.resume(name)
            for event in events:
                yield name, event

    def close(self) -> None:
        """Kill them, and wait until they have let go of their accelerators."""
        for actor in self._actors.values():
            ray.kill(actor)
        # A kill is only a request. Calls fail once it has been carried out.
        deadline = time.monotonic() + _END_SECONDS
        for actor in self._actors.values():
            with suppress(RayError):
                while (seconds := deadline - time.monotonic()) > 0:
                    ray.get(actor.__ray_ready__.remote(), timeout=seconds)


class _Actor:
    """Runs the program on a thread of its own, which leaves the actor free to answer calls."""

    def __init__(self, *arguments: Any) -> None:
        self._channel = Channel()
        threading.Thread(target=self._run, args=arguments, daemon=True).start()

    def exchange(self, *answers: Any) -> list[Message | Failed]:
        """Pass on an answer, if there is one, and return all news as soon as there is any."""
        for answer in answers:
            self._channel.incoming.put(answer)
        events = [self._channel.outgoing.get()]
        while not self._channel.outgoing.empty():
            events.append(self._channel.outgoing.get())
        return events

    def _run(self, callers_keras: str, fetch_program: Callable[[], Any]) -> None:
        try:
            # Ray itself refuses a node with another Python or Ray.
            if (keras := installed.version("keras")) != callers_keras:
                raise TpuMagicError(
                    f"The node at {ray.util.get_node_ip_address()} has Keras {keras} and this "
                    f"process has Keras {callers_keras}. Functions and models do not travel "
                    "between versions: install the same one on both."
                )
            fetch_program()(self._channel)
        except BaseException as error:  # SystemExit too: a silent end would hang the caller.
            is_refusal = isinstance(error, TpuMagicError)
            who = (
                "" if is_refusal else f"{type(self).__name__} failed with {type(error).__name__}: "
            )
            self._channel.outgoing.put(Failed(f"{who}{error}", traceback.format_exc(), is_refusal))
