"""Running a scan's trials on a pool of Ray workers."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tpu_magic.backends import choose_backend
from tpu_magic.cluster import unpickling
from tpu_magic.cluster.pickling import pack_function, unpack
from tpu_magic.cluster.pool import ATTEMPTS, Lost, Pool, start_pool
from tpu_magic.cluster.pool_worker import Channel
from tpu_magic.cluster.session import import_ray
from tpu_magic.common.arguments import positive_integer
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import notify, recording
from tpu_magic.common.words import counted
from tpu_magic.connection import connect, describe_devices
from tpu_magic.scanning.trials.evaluating import run_evaluation
from tpu_magic.scanning.trials.runner import Evaluation, Event, Listener, Outcome, Runner, Setup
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
        _refuse_unpicklable(values, f"A value of the parameter {name!r}", _NAME_IT)
    for name, part in setup.splits.data.named().items():
        _refuse_unpicklable(part, f"`{name}`", "Pass arrays or a PyDataset, or use no workers.")
    objects = [v for values in setup.choices.values() for v in values if not isinstance(v, _PLAIN)]
    function = pack_function(setup.model, "model", beside=objects)
    shared = {**vars(setup), "model": function, "choices": {}}
    backend = choose_backend()
    with start_pool(_run_trials, shared, workers=workers, cluster=cluster, backend=backend) as pool:
        devices, notices = pool.greeting
        for notice in notices:
            notify(notice if cluster is None else f"On the cluster: {notice}")
        yield _ParallelRunner(pool, listener, devices, objects)


@dataclass(frozen=True)
class _Sent:
    """Stands for a parameter's value that went with the function.

    A fresh copy in each trial would fail `params["loss"] is my_loss`, and compile anew.
    """

    index: int


@dataclass(frozen=True)
class _Report:
    outcome: Outcome
    printed: str
    # The user's own objects, apart from the outcome, which must arrive even if they cannot.
    exception: bytes | None
    custom_objects: bytes | None


class _ParallelRunner:
    together = 1
    note = ""

    def __init__(self, pool: Pool, listener: Listener, devices: str, objects: list[Any]) -> None:
        self._pool, self._listener = pool, listener
        self._sent = {id(value): _Sent(index) for index, value in enumerate(objects)}
        self._params: dict[int, dict[str, Any]] = {}
        self.device = (
            f"{counted(pool.size, 'Ray worker')} with {devices}{' each' * (pool.size > 1)}"
        )

    @property
    def has_room(self) -> bool:
        return len(self._params) < self._pool.size

    def submit(self, evaluation: Evaluation) -> None:
        self._params[evaluation.key] = evaluation.params
        params = {
            name: self._sent.get(id(value), value) for name, value in evaluation.params.items()
        }
        self._pool.submit(evaluation.key, replace(evaluation, params=params))

    def wait(self) -> tuple[int, Outcome]:
        number, report = self._pool.wait(
            on_message=self._listener,
            on_retry=lambda number: notify(
                f"A worker died, so the trial of {self._params[number]} runs again."
            ),
        )
        del self._params[number]
        if isinstance(report, Lost):
            error = (
                f"The trial's worker died {ATTEMPTS} times. The usual cause is too little memory: "
                "try a smaller model or batch, or fewer `workers`."
            )
            return number, Outcome(
                Result(status="failed", error=error, traceback=report.cause),
                exception=TpuMagicError(error),
            )
        sys.stdout.write(report.printed)
        return number, _unpacked(report)


def _unpacked(report: _Report) -> Outcome:
    outcome = report.outcome
    outcome.custom_objects = unpickling.unpack(report.custom_objects) or {}
    outcome.exception = unpickling.unpack(report.exception)
    if text := outcome.result.traceback:
        outcome.result = replace(outcome.result, traceback=unpickling.with_source(text))
    if outcome.exception is not None:
        outcome.exception.__cause__ = unpickling.WorkerTraceback(f"\n{outcome.result.traceback}")
    return outcome


@contextmanager
def _run_trials(
    shared: dict[str, Any],
) -> Iterator[tuple[Any, Callable[[Evaluation, Channel], _Report]]]:
    """A worker's program. It connects once, so that later trials reuse compiled programs."""
    with recording() as notices:
        runtime = connect()
    function, objects = unpack(shared["model"])
    setup = Setup(**{**shared, "model": function})
    with runtime.scope():
        yield (describe_devices(runtime), notices), partial(_run, setup, objects)


def _run(setup: Setup, objects: list[Any], evaluation: Evaluation, line: Channel) -> _Report:
    params = {
        n: objects[v.index] if isinstance(v, _Sent) else v for n, v in evaluation.params.items()
    }

    def listener(key: int, event: Event) -> bool:
        if setup.prunes:
            return bool(line.ask(event))
        line.tell(event)
        return False

    with redirect_stdout(io.StringIO()) as printed:
        outcome = run_evaluation(setup, replace(evaluation, params=params), listener)
    return _Report(
        replace(outcome, exception=None, custom_objects={}),
        printed.getvalue(),
        unpickling.pack(outcome.exception),
        unpickling.pack(outcome.custom_objects),
    )


def _refuse_unpicklable(value: object, subject: str, cure: str) -> None:
    cloudpickle = import_ray().cloudpickle
    try:
        # Out of band, so that arrays are not copied only to be checked.
        cloudpickle.dumps(value, protocol=5, buffer_callback=lambda buffer: None)
    except Exception as error:  # Whatever some class's __reduce__ chooses to raise.
        raise TpuMagicError(
            f"{subject} cannot be sent to workers, because it cannot be pickled ({error}). {cure}"
        ) from error
