"""A pool of long-lived Ray workers that runs jobs, and runs one again if its worker dies."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from tpu_magic.cluster.placement import actor_options, live_nodes, plan_places
from tpu_magic.cluster.pool_worker import (
    Broken,
    Done,
    Message,
    PoolWorker,
    Ready,
    WorkerEvent,
    WorkerProgram,
)
from tpu_magic.cluster.session import START_SECONDS, end_actors, ray_session
from tpu_magic.common.errors import TpuMagicError

# A job that takes its worker down this often is the cause, not a victim.
ATTEMPTS = 3


@dataclass(frozen=True)
class JobLost:
    """The result of a job whose worker died in each attempt."""

    cause: str


@dataclass
class _PoolJob:
    key: int
    packed: bytes
    deaths: int = 0


@dataclass
class _Worker:
    """One worker, as the pool sees it."""

    options: dict[str, Any]
    actor: Any
    call: Any  # The `exchange` in flight. An idle worker has none.
    failed_starts: int = 0
    ready: bool = False
    job: _PoolJob | None = None


@contextmanager
def start_pool(
    program: WorkerProgram, shared: Any, *, workers: int | None, cluster: str | None, backend: str
) -> Iterator["Pool"]:
    """Yield a pool as soon as one worker is ready. Without `workers`, each node gets one."""
    with ray_session(cluster, workers or 1) as ray:
        options = [actor_options(place, backend) for place in plan_places(live_nodes(ray), workers)]
        pool = Pool(ray, program, shared)
        try:
            pool.start(options)
            yield pool
        finally:
            pool.close()


class Pool:
    """Workers that each run one job at a time.

    Everything happens on the caller's thread, inside `submit` and `wait`.
    """

    def __init__(self, ray: Any, program: WorkerProgram, shared: Any) -> None:
        self._ray = ray
        self._actor_class = ray.remote(PoolWorker)
        # In the object store, so that it goes to each node once, for later workers too.
        self._arguments = program, partial(ray.get, ray.put(shared))
        self._slots: list[_Worker] = []
        self._waiting: deque[_PoolJob] = deque()
        self._news: deque[tuple[int, Any]] = deque()
        self._last_had_worker = time.monotonic()
        self.startup_info: Any = None

    @property
    def size(self) -> int:
        return len(self._slots)

    def start(self, options: list[dict[str, Any]]) -> None:
        for one in options:
            self._slots.append(self._launch(one))
        while not any(slot.ready for slot in self._slots):
            self._step(lambda key, content: None, lambda key: None)

    def submit(self, key: int, job: Any) -> None:
        self._waiting.append(_PoolJob(key, self._ray.cloudpickle.dumps(job)))
        self._hand_out()

    def wait(
        self, on_message: Callable[[int, Any], Any], on_retry: Callable[[int], None]
    ) -> tuple[int, Any]:
        """Block until a job ends, and return its key and its result, or `JobLost`.

        `on_message` gets what jobs tell or ask meanwhile, and returns the answer. `on_retry`
        hears of each job that is about to run again.
        """
        while not self._news:
            self._step(on_message, on_retry)
        return self._news.popleft()

    def close(self) -> None:
        end_actors(self._ray, [slot.actor for slot in self._slots])

    def _launch(self, options: dict[str, Any], failed_starts: int = 0) -> _Worker:
        actor = self._actor_class.options(**options).remote(*self._arguments)
        return _Worker(options, actor, actor.exchange.remote(), failed_starts)

    def _hand_out(self) -> None:
        # Only to ready workers, so that no job waits for one that the cluster has no room for.
        for slot in self._slots:
            if self._waiting and slot.ready and slot.job is None:
                slot.job = self._waiting.popleft()
                slot.call = slot.actor.exchange.remote(slot.job.packed)

    def _step(self, on_message: Callable[[int, Any], Any], on_retry: Callable[[int], None]) -> None:
        calls = [slot.call for slot in self._slots if slot.call is not None]
        # With a time limit, because Python sees an interrupt only between calls.
        self._ray.wait(calls, timeout=0.5)
        # All that have news, so that a talkative worker cannot starve the others.
        answered, _ = self._ray.wait(calls, num_returns=len(calls), timeout=0)
        for index, slot in enumerate(self._slots):
            if slot.call is None or slot.call not in answered:
                continue
            try:
                events = self._ray.get(slot.call)
            except self._ray.exceptions.RayError as error:
                self._slots[index] = self._replace(slot, str(error), on_retry)
            else:
                self._receive(slot, events, on_message)
        self._hand_out()
        self._refuse_to_wait_for_ever()

    def _receive(
        self, slot: _Worker, events: list[WorkerEvent], on_message: Callable[[int, Any], Any]
    ) -> None:
        answers = []
        for event in events:
            match event, slot.job:
                case Broken(cause), _:
                    raise TpuMagicError(f"A worker cannot go on. {cause}")
                case Ready(startup_info), _:
                    slot.ready, self.startup_info = True, startup_info
                case Message(content, awaits_answer), _PoolJob(key):
                    answer = on_message(key, content)
                    if awaits_answer:
                        answers.append(answer)
                case Done(result), _PoolJob(key):
                    self._news.append((key, result))
                    slot.job = None
        slot.call = slot.actor.exchange.remote(*answers) if slot.job else None

    def _replace(self, slot: _Worker, cause: str, on_retry: Callable[[int], None]) -> _Worker:
        self._ray.kill(slot.actor)  # It may only be out of reach, and come back.
        failed_starts = 0 if slot.ready else slot.failed_starts + 1
        if failed_starts == ATTEMPTS:
            raise TpuMagicError(
                f"A worker died {ATTEMPTS} times while starting. Check that its node has the "
                f"memory and the packages, or pass fewer `workers`. Ray said: {cause}"
            )
        if job := slot.job:
            job.deaths += 1
            if job.deaths == ATTEMPTS:
                self._news.append((job.key, JobLost(cause)))
            else:
                self._waiting.appendleft(job)
                on_retry(job.key)
        return self._launch(slot.options, failed_starts)

    def _refuse_to_wait_for_ever(self) -> None:
        if any(slot.ready for slot in self._slots):
            self._last_had_worker = time.monotonic()
        elif time.monotonic() - self._last_had_worker > START_SECONDS:
            raise TpuMagicError(
                f"No worker has started in {START_SECONDS} seconds. Other jobs may hold the "
                "cluster's devices, or its nodes are gone: look at `ray status`."
            )
