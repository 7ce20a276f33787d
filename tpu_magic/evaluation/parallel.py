"""Running a scan's evaluations on a pool of Ray workers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tpu_magic.backends import choose_backend
from tpu_magic.cluster import unpickling
from tpu_magic.cluster.output import OutputSettings
from tpu_magic.cluster.pickling import pack_function, refuse_unpicklable
from tpu_magic.cluster.pool import ATTEMPTS, Pool, start_pool
from tpu_magic.cluster.workers import Died
from tpu_magic.common.arguments import positive_integer
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify, say_again
from tpu_magic.common.words import counted
from tpu_magic.evaluation.on_worker import SentValue, StoreCall, WorkerReport, serve
from tpu_magic.evaluation.progress.saving import ProgressFolder
from tpu_magic.evaluation.runner import Evaluation, Event, Listener, Outcome, Runner, Setup
from tpu_magic.identity.file_access import Accesses, pass_on
from tpu_magic.storage import Result

_NAME_IT = "Put a name in `params`, and make the object from it inside the model function."
_PLAIN = (type(None), int, float, str)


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
    shared = pack_function(setup.model, "model", objects, sent), OutputSettings.current()
    backend = choose_backend()
    with start_pool(serve, shared, workers=workers, cluster=cluster, backend=backend) as pool:
        devices, notices = pool.startup_info
        for notice in notices:  # Its type is the kind of notice.
            say_again(notice if cluster is None else type(notice)(f"On the cluster: {notice}"))
        yield _ParallelRunner(pool, listener, devices, objects)


class _ParallelRunner:
    together = 1
    note = ""

    def __init__(self, pool: Pool, listener: Listener, devices: str, objects: list[Any]) -> None:
        self._pool, self._listener = pool, listener
        self._sent = {id(value): SentValue(index) for index, value in enumerate(objects)}
        self._in_flight: dict[int, Evaluation] = {}
        each = " each" if pool.size > 1 else ""
        self.device = f"{counted(pool.size, 'Ray worker')} with {devices}{each}"

    @property
    def has_room(self) -> bool:
        return len(self._in_flight) < self._pool.size

    def submit(self, evaluation: Evaluation) -> None:
        self._in_flight[evaluation.key] = evaluation
        params = evaluation.params.items()
        job = replace(
            evaluation,
            params={name: self._sent.get(id(value), value) for name, value in params},
            folder=evaluation.folder.absolute(),
            progress_folder=evaluation.progress_folder.absolute(),
        )
        self._pool.submit(evaluation.key, job)

    def wait(self) -> tuple[int, Outcome]:
        key, report = self._pool.wait(on_message=self._answer, on_retry=self._tell_of_retry)
        evaluation = self._in_flight.pop(key)
        if isinstance(report, Died):
            error = (
                f"The trial's worker died {ATTEMPTS} times. The usual cause is too little memory: "
                "try a smaller model or batch, or fewer `workers`."
            )
            result = Result(status="failed", error=error, traceback=report.cause)
            return key, Outcome(result, exception=TpuMagicError(error))
        for show in report.output:
            show()
        _write_files(evaluation.folder, report.files)
        return key, _unpacked(report)

    def _answer(self, key: int, message: Event | StoreCall | Accesses) -> Any:
        if isinstance(message, Accesses):
            return pass_on(message)
        if not isinstance(message, StoreCall):
            return self._listener(key, message)
        store = ProgressFolder(self._in_flight[key].progress_folder)
        try:
            return getattr(store, message.method)(*message.arguments)
        except OSError as error:
            return error

    def _tell_of_retry(self, key: int) -> None:
        notify(f"A worker died, so the trial of {self._in_flight[key].params} runs again.")


def _write_files(folder: Path, files: dict[str, bytes]) -> None:
    try:
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    except OSError as error:
        notify(f"The scores are kept, but not the files of `trial().folder`: {error.strerror}.")


def _unpacked(report: WorkerReport) -> Outcome:
    outcome = report.outcome
    outcome.custom_objects = unpickling.unpack(report.custom_objects) or {}
    outcome.exception = unpickling.unpack(report.exception)
    if text := outcome.result.traceback:
        outcome.result = replace(outcome.result, traceback=unpickling.with_source(text))
    if outcome.exception is not None:
        outcome.exception.__cause__ = unpickling.WorkerTraceback(f"\n{outcome.result.traceback}")
    return outcome
