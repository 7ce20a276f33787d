"""Ray's processes: a connection for the length of a block, and workers on it.

A worker is an actor that runs a program, which talks to the caller through a `Channel`. A scan and
`train` both place, start, watch and end their workers here.
"""

import logging
import os
import queue
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tpu_magic.backends import choose_backend, installed
from tpu_magic.backends.detection import find_tpu
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import counted, inform
from tpu_magic.upstream.worker_internals import staying_local

_PACKAGE = Path(__file__).parents[1]
# How long a cluster may take to start a process before we give up on it.
START_SECONDS = 300
_END_SECONDS = 30


def ray_session(address: str | None, workers: int) -> AbstractContextManager[None]:
    """A block with Ray connected to `address`, or to a new local Ray for `workers`.

    Every process of a local Ray has ended when the block is left. A connection that the user
    made is borrowed and stays open.
    """
    if address is not None and not (isinstance(address, str) and address.strip()):
        raise TpuMagicError(f"`cluster` is {address!r}. Pass a Ray address, such as 'host:6379'.")
    if address is None and os.environ.get("JAX_PLATFORMS") != "cpu" and find_tpu() is not None:
        raise TpuMagicError(
            "This machine has a TPU, which one process owns at a time, so local workers would "
            "fight over it. Use it from this process, without workers; or pass `cluster=` with "
            "TPU nodes of its own; or set JAX_PLATFORMS=cpu to keep the workers on the CPU."
        )
    if not ray.is_initialized():
        return _local(workers) if address is None else _joined(address)
    connected = ray.get_runtime_context().gcs_address
    if address is None:
        inform(f"Ray is already connected to {connected}, so the workers run there.")
    elif address != "auto" and "://" not in address and _resolved(address) != _resolved(connected):
        raise TpuMagicError(
            f"Ray is already connected to {connected}, not to {address}. "
            "Call `ray.shutdown()` first."
        )
    return nullcontext()


def _resolved(address: str) -> tuple[str, str]:
    host, _, port = address.split("://")[-1].rpartition(":")
    with suppress(OSError):
        host = socket.gethostbyname(host)
    return host.strip("[]"), port


@contextmanager
def _joined(address: str) -> Iterator[None]:
    try:
        try:
            if address != "auto":  # Ray itself keeps trying a closed port for minutes.
                host, port = _resolved(address)
                socket.create_connection((host, int(port)), timeout=10).close()
            _init(address, runtime_env={"py_modules": [str(_PACKAGE)]})
        except (OSError, OverflowError, RuntimeError, ValueError) as error:
            raise TpuMagicError(
                f"Cannot join the Ray cluster at {address!r}. Pass the 'host:port' that `ray start "
                f"--head` printed, with the same Python and Ray on both sides. The cause: {error}"
            ) from error
        yield
    finally:
        ray.shutdown()


@contextmanager
def _local(workers: int) -> Iterator[None]:
    me = psutil.Process()
    earlier = set(me.children())
    # Not under TMPDIR: the paths of Ray's sockets must stay below 104 characters.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as logs:
        try:
            try:
                _start_on_loopback(workers, logs)
            finally:
                servers = set(me.children()) - earlier
            yield
        finally:
            _shut_down(servers)


def _start_on_loopback(workers: int, logs: str) -> None:
    """Start servers that listen on loopback, call nobody, and import what this process does."""
    environment = {
        "PYTHONPATH": os.pathsep.join([*map(os.path.abspath, sys.path), str(_PACKAGE.parent)]),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    with mock.patch.dict(os.environ, environment), staying_local(), warnings.catch_warnings():
        # JAX warns of any fork, but each of Ray's starts another program at once.
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called")
        no_tpu = {"TPU": 0}
        _init("local", num_cpus=workers, resources=no_tpu, include_dashboard=False, _temp_dir=logs)


def _init(address: str, **options: Any) -> None:
    """`ray.init`, quietly, and without the handler of SIGTERM that it installs for good."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _shut_down(servers: set[psutil.Process]) -> None:
    """Ray's own shutdown returns before its workers end, and loses track after an interrupt."""
    processes = set(servers)
    for server in servers:
        with suppress(psutil.NoSuchProcess):
            processes.update(server.children(recursive=True))
    try:
        ray.shutdown()
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=5)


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
