"""A Ray worker's side of a scan. The run folder may be on a disk that it does not have."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tpu_magic.cluster import unpickling
from tpu_magic.cluster.output import CapturedOutput, OutputItem, OutputSettings, capturing_output
from tpu_magic.cluster.pickling import PackedFunction
from tpu_magic.cluster.workers import Channel
from tpu_magic.common.notices import muted, recording
from tpu_magic.connection import connect, describe_devices
from tpu_magic.evaluation.evaluating import Evaluator
from tpu_magic.evaluation.runner import ActivityChanged, Evaluation, Event, Outcome, Setup
from tpu_magic.identity import file_access
from tpu_magic.storage.run_folder import HEADER


@dataclass(frozen=True)
class SentValue:
    """Stands for a parameter's value that went with the function.

    A fresh copy in each trial would fail `params["loss"] is my_loss`, and compile anew.
    """

    index: int


@dataclass(frozen=True)
class WorkerReport:
    outcome: Outcome
    output: list[OutputItem]
    # The user's own objects, apart from the outcome, which must arrive even if they cannot.
    exception: bytes | None
    custom_objects: bytes | None
    files: dict[str, bytes]  # Of `trial().folder`, from a worker that cannot reach it.


@dataclass(frozen=True)
class StoreCall:
    """Asks the scan's process to call a method of the evaluation's `ProgressFolder`."""

    method: str
    arguments: tuple[Any, ...]


class _RemoteStore:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def read(self, name: str) -> bytes | None:
        return self._call("read", name)

    def write(self, name: str, content: bytes) -> None:
        self._call("write", name, content)

    def clear(self) -> None:
        self._call("clear")

    def _call(self, method: str, *arguments: Any) -> Any:
        answer = self._channel.ask(StoreCall(method, arguments))
        if isinstance(answer, OSError):
            raise answer
        return answer


@contextmanager
def serve(
    shared: tuple[PackedFunction, OutputSettings],
) -> Iterator[tuple[tuple[str, list[str]], Callable[[Evaluation, Channel], WorkerReport]]]:
    """A worker's program. It connects once, so that later trials reuse compiled programs."""
    with recording() as notices, muted():  # The scan's process says each once, for all workers.
        runtime = connect()
    packed, output_settings = shared
    setup: Setup = packed.load()[1]
    objects = setup.choices["objects"]
    with capturing_output(output_settings) as captured, runtime.scope():
        evaluator = Evaluator(setup)

        def run(evaluation: Evaluation, channel: Channel) -> WorkerReport:
            params = evaluation.params.items()
            own = {name: objects[v.index] if isinstance(v, SentValue) else v for name, v in params}
            evaluation = replace(evaluation, params=own)
            return _run(evaluator, evaluation, channel, captured, setup.prunes)

        yield (describe_devices(runtime), notices), run


def _run(
    evaluator: Evaluator,
    evaluation: Evaluation,
    channel: Channel,
    captured: CapturedOutput,
    prunes: bool,
) -> WorkerReport:
    def tell_of_files() -> None:
        if accesses := access_log.take():
            channel.tell(accesses)

    def listener(key: int, event: Event) -> bool:
        tell_of_files()
        if prunes and not isinstance(event, ActivityChanged):
            return bool(channel.ask(event))
        channel.tell(event)
        return False

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        files, progress = Path(scratch, "files"), Path(scratch, "progress")
        if not any((folder / HEADER).is_file() for folder in evaluation.folder.parents):
            evaluation = replace(evaluation, folder=files, progress_folder=progress)
        with file_access.listening() as access_log:
            outcome = evaluator.run(evaluation, listener, store=_RemoteStore(channel))
        tell_of_files()
        written = filter(Path.is_file, files.rglob("*"))
        return WorkerReport(
            replace(outcome, exception=None, custom_objects={}),
            captured.take(),
            unpickling.pack(outcome.exception),
            unpickling.pack(outcome.custom_objects),
            {path.relative_to(files).as_posix(): path.read_bytes() for path in written},
        )
