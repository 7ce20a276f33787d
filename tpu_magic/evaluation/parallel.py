"""Running a scan's evaluations on Ray workers: first the scan's side, and then a worker's.

The run folder may be on a disk that a worker does not have, so only the scan's process writes it.
"""

import tempfile
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial, partialmethod
from operator import methodcaller
from pathlib import Path
from typing import Any

from tpu_magic.cluster.output import CapturedOutput, OutputItem, OutputSettings, capturing_output
from tpu_magic.cluster.pickling import (
    PackedFunction,
    pack,
    pack_function,
    refuse_unpicklable,
    unpack,
)
from tpu_magic.cluster.workers import (
    START_SECONDS,
    Channel,
    Died,
    Failed,
    Message,
    Workers,
    WorkerTraceback,
    plan_places,
    ray_session,
)
from tpu_magic.common.activity import Activity
from tpu_magic.common.arguments import positive_integer
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import counted, muted, notify, recording, say_again
from tpu_magic.connection import connect, describe_devices
from tpu_magic.evaluation.evaluating import Evaluator
from tpu_magic.evaluation.progress.saving import ProgressFolder
from tpu_magic.evaluation.runner import Evaluation, Event, Listener, Outcome, Runner, Setup
from tpu_magic.identity import file_access
from tpu_magic.storage import Result
from tpu_magic.storage.run_folder import HEADER

# A trial that takes its worker down this often is the cause, not a victim.
ATTEMPTS = 3
_KILLS_WORKERS = (
    f"The trial's worker died {ATTEMPTS} times. The usual cause is too little memory: "
    "try a smaller model or batch, or fewer `workers`."
)
_NAME_IT = "Put a name in `params`, and make the object from it inside the model function."
_PLAIN = (type(None), int, float, str)


@dataclass(frozen=True)
class _SentValue:
    """Stands for a parameter's value that went with the function.

    A fresh copy in each trial would fail `params["loss"] is my_loss`, and compile anew.
    """

    index: int


@dataclass(frozen=True)
class _Started:
    """A worker's request for its first evaluation."""

    devices: str
    notices: list[str]


@dataclass(frozen=True)
class _Report:
    """How an evaluation ended, and a worker's request for the next."""

    outcome: Outcome
    output: list[OutputItem]
    # The user's own objects, apart from the outcome, which must arrive even if they cannot.
    exception: bytes | None
    custom_objects: bytes | None
    files: dict[str, bytes]  # Of `trial().folder`, from a worker that cannot reach it.


@contextmanager
def start_workers(
    setup: Setup, listener: Listener, workers: int | None, cluster: str | None
) -> Iterator[Runner]:
    """Refuse what cannot travel, then start the workers, and end them with the block."""
    if workers is not None:
        workers = positive_integer("workers", workers)
    for name, values in setup.choices.items():
        refuse_unpicklable(values, f"A value of the parameter {name!r}", _NAME_IT)
    for name, part in setup.splits.data.named().items():
        refuse_unpicklable(part, f"`{name}`", "Pass arrays or a PyDataset, or use no workers.")
    objects = [v for values in setup.choices.values() for v in values if not isinstance(v, _PLAIN)]
    sent = replace(setup, choices={"objects": objects})
    packed = pack_function(setup.model, "model", objects, sent)
    program = partial(_serve, packed, OutputSettings.current())
    with ray_session(cluster, workers or 1):
        places = {f"Worker {index}": place for index, place in enumerate(plan_places(workers))}
        with closing(Workers(places, program)) as processes:
            runner = _ParallelRunner(processes, listener, objects)
            for notice in runner.wait_for_a_worker():  # Its type is the kind of notice.
                say_again(notice if cluster is None else type(notice)(f"On the cluster: {notice}"))
            yield runner


class _ParallelRunner:
    """Gives each worker one evaluation at a time, and runs one again if its worker dies.

    Everything happens on the scan's thread, inside `submit` and `wait`.
    """

    together = 1
    note = ""

    def __init__(self, workers: Workers, listener: Listener, objects: list[Any]) -> None:
        self._workers, self._listener = workers, listener
        self._sent = {id(value): _SentValue(index) for index, value in enumerate(objects)}
        self._free: deque[str] = deque()
        self._waiting: deque[Evaluation] = deque()
        self._running: dict[str, Evaluation] = {}  # By the worker's name.
        self._ended: deque[tuple[int, Outcome]] = deque()
        # By the key of the evaluation that was running, or by the name of a worker that had none.
        self._deaths: Counter[int | str] = Counter()
        self._last_had_worker = time.monotonic()

    def wait_for_a_worker(self) -> list[str]:
        """Block until the first has started, and return what it said as it connected."""
        while not self._free:
            self._step()
        size = len(self._workers.places)
        each = " each" if size > 1 else ""
        self.device = f"{counted(size, 'Ray worker')} with {self._started.devices}{each}"
        return self._started.notices

    @property
    def has_room(self) -> bool:
        in_flight = len(self._waiting) + len(self._running) + len(self._ended)
        return in_flight < len(self._workers.places)

    def submit(self, evaluation: Evaluation) -> None:
        self._waiting.append(evaluation)
        self._hand_out()

    def wait(self) -> tuple[int, Outcome]:
        while not self._ended:
            self._step()
        return self._ended.popleft()

    def _hand_out(self) -> None:
        # Only to workers that have started, so that none waits for one that finds no room.
        while self._waiting and self._free:
            name = self._free.popleft()
            evaluation = self._running[name] = self._waiting.popleft()
            params = {key: self._sent.get(id(v), v) for key, v in evaluation.params.items()}
            sent = replace(evaluation, params=params, folder=evaluation.folder.absolute())
            self._workers.resume(name, sent)

    def _step(self) -> None:
        for name, event in self._workers.news():
            match event:
                case Message(_Started() as started):
                    self._started, self._deaths[name] = started, 0
                    self._free.append(name)
                case Message(_Report() as report):
                    evaluation = self._running.pop(name)
                    self._ended.append((evaluation.key, _received(report, evaluation.folder)))
                    self._free.append(name)
                case Message(content, awaits_answer):
                    answer = self._answer(self._running[name], content)
                    if awaits_answer:
                        self._workers.resume(name, answer)
                case Failed():
                    raise event.error()
                case Died():
                    self._replace(name, event)
        self._hand_out()
        if self._free or self._running:
            self._last_had_worker = time.monotonic()
        elif time.monotonic() - self._last_had_worker > START_SECONDS:
            raise TpuMagicError(
                f"No worker has started in {START_SECONDS} seconds. Other jobs may hold the "
                "cluster's devices, or its nodes are gone: look at `ray status`."
            )

    def _answer(
        self, evaluation: Evaluation, message: Event | methodcaller | file_access.Accesses
    ) -> Any:
        if isinstance(message, file_access.Accesses):
            return file_access.pass_on(message)
        if not isinstance(message, methodcaller):
            return self._listener(evaluation.key, message)
        try:
            return message(ProgressFolder(evaluation.progress_folder))
        except OSError as error:
            return error

    def _replace(self, name: str, death: Died) -> None:
        if evaluation := self._running.pop(name, None):
            self._last_had_worker = time.monotonic()
            self._deaths[evaluation.key] += 1
            if self._deaths[evaluation.key] == ATTEMPTS:
                result = Result(status="failed", error=_KILLS_WORKERS, traceback=death.cause)
                outcome = Outcome(result, exception=TpuMagicError(_KILLS_WORKERS))
                self._ended.append((evaluation.key, outcome))
            else:
                self._waiting.appendleft(evaluation)
                notify(f"A worker died, so the trial of {evaluation.params} runs again.")
        else:
            self._deaths[name] += 1
            if self._deaths[name] == ATTEMPTS:
                raise TpuMagicError(
                    f"A worker died {ATTEMPTS} times while starting. Check that its node has the "
                    f"memory and the packages, or pass fewer `workers`. Ray said: {death.cause}"
                )
        self._workers.start(name)


def _received(report: _Report, folder: Path) -> Outcome:
    """Show the output and write the files, and give the outcome the user's objects back."""
    for show in report.output:
        show()
    try:
        for name, content in report.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    except OSError as error:
        notify(f"The scores are kept, but not the files of `trial().folder`: {error.strerror}.")
    outcome = report.outcome
    outcome.custom_objects = unpack(report.custom_objects) or {}
    outcome.exception = unpack(report.exception)
    if outcome.exception is not None:
        outcome.exception.__cause__ = WorkerTraceback(f"\n{outcome.result.traceback}")
    return outcome


def _serve(packed: PackedFunction, output_settings: OutputSettings, channel: Channel) -> None:
    """A worker's whole life. It connects once, so that later trials reuse compiled programs."""
    with recording() as notices, muted():  # The scan's process says each once, for all workers.
        runtime = connect()
    setup: Setup = packed.load()[1]
    objects = setup.choices["objects"]
    request: _Started | _Report = _Started(describe_devices(runtime), notices)
    with capturing_output(output_settings) as captured, runtime.scope():
        evaluator = Evaluator(setup)
        while True:
            evaluation: Evaluation = channel.ask(request)
            for name, value in evaluation.params.items():
                if isinstance(value, _SentValue):
                    evaluation.params[name] = objects[value.index]
            request = _run(evaluator, evaluation, channel, captured, setup.prunes)


def _run(
    evaluator: Evaluator,
    evaluation: Evaluation,
    channel: Channel,
    captured: CapturedOutput,
    prunes: bool,
) -> _Report:
    def tell_of_files() -> None:
        if accesses := access_log.take():
            channel.tell(accesses)

    def listener(key: int, event: Event) -> bool:
        tell_of_files()
        if prunes and not isinstance(event, Activity):
            return bool(channel.ask(event))
        channel.tell(event)
        return False

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        files = Path(scratch, "files")
        if not any((folder / HEADER).is_file() for folder in evaluation.folder.parents):
            evaluation = replace(evaluation, folder=files)
        with file_access.listening() as access_log:
            outcome = evaluator.run(evaluation, listener, store=_RemoteStore(channel))
        tell_of_files()
        written = filter(Path.is_file, files.rglob("*"))
        return _Report(
            replace(outcome, exception=None, custom_objects={}),
            captured.take(),
            pack(outcome.exception),
            pack(outcome.custom_objects),
            {path.relative_to(files).as_posix(): path.read_bytes() for path in written},
        )


class _RemoteStore:
    """Has the scan's process call each method on the evaluation's `ProgressFolder`."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def _call(self, method: str, *arguments: Any) -> Any:
        answer = self._channel.ask(methodcaller(method, *arguments))
        if isinstance(answer, OSError):
            raise answer
        return answer

    read = partialmethod(_call, "read")
    write = partialmethod(_call, "write")
    clear = partialmethod(_call, "clear")
