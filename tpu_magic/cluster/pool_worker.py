"""The worker's side of a pool: a Ray actor that runs one job at a time and talks while it does."""

import pickle
import queue
import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from tpu_magic.common.errors import TpuMagicError


@dataclass(frozen=True)
class Ready:
    startup_info: Any


@dataclass(frozen=True)
class Message:
    content: Any
    awaits_answer: bool


@dataclass(frozen=True)
class Done:
    result: Any


@dataclass(frozen=True)
class Broken:
    cause: str


WorkerEvent = Ready | Message | Done | Broken


class Channel:
    """A job's connection to whoever waits for the pool."""

    def __init__(self) -> None:
        self.incoming: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.outgoing: queue.SimpleQueue[WorkerEvent] = queue.SimpleQueue()

    def tell(self, content: Any) -> None:
        self.outgoing.put(Message(content, awaits_answer=False))

    def ask(self, content: Any) -> Any:
        self.outgoing.put(Message(content, awaits_answer=True))
        return self.incoming.get()


# Entered once in each worker, with what all jobs share. It yields its `startup_info` for the pool,
# and the function that runs a job.
WorkerProgram = Callable[[Any], AbstractContextManager[tuple[Any, Callable[[Any, Channel], Any]]]]


class PoolWorker:
    """Runs the program on a thread of its own, which leaves the actor free to answer calls.

    It is one thread for the worker's whole life, because Keras's state is thread-local.
    """

    def __init__(self, program: WorkerProgram, fetch_shared: Callable[[], Any]) -> None:
        self._channel = Channel()
        threading.Thread(target=self._serve, args=(program, fetch_shared), daemon=True).start()

    def exchange(self, *incoming: Any) -> list[WorkerEvent]:
        """Take a job or an answer, if there is one, and return all news as soon as there is any."""
        for item in incoming:
            self._channel.incoming.put(item)
        events = [self._channel.outgoing.get()]
        while not self._channel.outgoing.empty():
            events.append(self._channel.outgoing.get())
        return events

    def _serve(self, program: WorkerProgram, fetch_shared: Callable[[], Any]) -> None:
        channel = self._channel
        try:
            with program(fetch_shared()) as (startup_info, run):
                channel.outgoing.put(Ready(startup_info))
                while True:
                    channel.outgoing.put(Done(run(pickle.loads(channel.incoming.get()), channel)))
        except TpuMagicError as error:
            channel.outgoing.put(Broken(str(error)))
        except BaseException:  # SystemExit too: a thread that ends in silence hangs the pool.
            channel.outgoing.put(Broken(traceback.format_exc()))
