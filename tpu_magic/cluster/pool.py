"""A pool of long-lived workers that runs jobs, and runs one again if its worker dies."""

import pickle
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import ray

from tpu_magic.cluster.session import ray_session
from tpu_magic.cluster.workers import (
    START_SECONDS,
    Channel,
    Died,
    Failed,
    Message,
    Workers,
    plan_places,
)
from tpu_magic.common.errors import TpuMagicError

# A job that takes its worker down this often is the cause, not a victim.
ATTEMPTS = 3
# Entered once in each worker, with what all jobs share. It yields its `startup_info` for the pool,
# and the function that runs a job.
WorkerProgram = Callable[[Any], AbstractContextManager[tuple[Any, Callable[[Any, Channel], Any]]]]


@dataclass
class _Job:
    key: int
    packed: bytes
    deaths: int = 0


@dataclass(frozen=True)
class _Free:
    """A worker's request for a job."""

    result: Any  # Of its last job, or else its `startup_info`.


@contextmanager
def start_pool(
    program: WorkerProgram, shared: Any, *, workers: int | None, cluster: str | None, backend: str
) -> Iterator["Pool"]:
    """Yield a pool as soon as one worker is ready. Without `workers`, each node gets one."""
    with ray_session(cluster, workers or 1):
        places = {f"Worker {index}": place for index, place in enumerate(plan_places(workers))}
        with closing(Workers(places, backend)) as processes:
            yield Pool(processes, program, shared)


class Pool:
    """Workers that each run one job at a time.

    Everything happens on the caller's thread, inside `submit` and `wait`.
    """

    def __init__(self, workers: Workers, program: WorkerProgram, shared: Any) -> None:
        self.size = len(workers.places)
        self.startup_info: Any = None
        self._workers = workers
        # In the object store, so that it goes to each node once, for later workers too.
        self._program = _run_jobs, program, ray.put(shared)
        self._free: deque[str] = deque()
        self._waiting: deque[_Job] = deque()
        self._running: dict[str, _Job] = {}
        self._results: deque[tuple[int, Any]] = deque()
        self._failed_starts: Counter[str] = Counter()
        self._last_had_worker = time.monotonic()
        for name in workers.places:
            workers.start(name, *self._program)
        while not self._free:
            self._step(lambda key, content: None, lambda key: None)

    def submit(self, key: int, job: Any) -> None:
        self._waiting.append(_Job(key, ray.cloudpickle.dumps(job)))
        self._hand_out()

    def wait(
        self, on_message: Callable[[int, Any], Any], on_retry: Callable[[int], None]
    ) -> tuple[int, Any]:
        """Block until a job ends. Return its key and its result, or `Died` if no attempt lived.

        `on_message` gets what jobs tell or ask meanwhile, and returns the answer. `on_retry`
        hears of each job that is about to run again.
        """
        while not self._results:
            self._step(on_message, on_retry)
        return self._results.popleft()

    def _hand_out(self) -> None:
        # Only to workers that have started, so that no job waits for one that finds no room.
        while self._waiting and self._free:
            name = self._free.popleft()
            self._running[name] = self._waiting.popleft()
            self._workers.resume(name, self._running[name].packed)

    def _step(self, on_message: Callable[[int, Any], Any], on_retry: Callable[[int], None]) -> None:
        for name, event in self._workers.news():
            match event:
                case Message(_Free(result)):
                    self._free.append(name)
                    if name in self._running:
                        self._results.append((self._running.pop(name).key, result))
                    else:
                        self.startup_info, self._failed_starts[name] = result, 0
                case Message(content, awaits_answer):
                    answer = on_message(self._running[name].key, content)
                    if awaits_answer:
                        self._workers.resume(name, answer)
                case Failed():
                    raise event.error()
                case Died():
                    self._replace(name, event, on_retry)
        self._hand_out()
        if self._free or self._running:
            self._last_had_worker = time.monotonic()
        elif time.monotonic() - self._last_had_worker > START_SECONDS:
            raise TpuMagicError(
                f"No worker has started in {START_SECONDS} seconds. Other jobs may hold the "
                "cluster's devices, or its nodes are gone: look at `ray status`."
            )

    def _replace(self, name: str, death: Died, on_retry: Callable[[int], None]) -> None:
        if job := self._running.pop(name, None):
            self._last_had_worker = time.monotonic()
            job.deaths += 1
            if job.deaths == ATTEMPTS:
                self._results.append((job.key, death))
            else:
                self._waiting.appendleft(job)
                on_retry(job.key)
        else:
            self._failed_starts[name] += 1
            if self._failed_starts[name] == ATTEMPTS:
                raise TpuMagicError(
                    f"A worker died {ATTEMPTS} times while starting. Check that its node has the "
                    f"memory and the packages, or pass fewer `workers`. Ray said: {death.cause}"
                )
        self._workers.start(name, *self._program)


def _run_jobs(channel: Channel, program: WorkerProgram, shared: Any) -> None:
    """A worker's whole life, on one thread, because Keras's state is thread-local."""
    with program(shared) as (result, run):
        while True:
            job = pickle.loads(channel.ask(_Free(result)))
            result = run(job, channel)
