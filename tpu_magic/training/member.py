"""One process of a training, as a Ray actor. The caller invokes the methods in this order."""

import io
import socket
import threading
from contextlib import ExitStack, redirect_stdout
from importlib import import_module
from typing import Any

from tpu_magic.cluster.output import capturing_output
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import recording
from tpu_magic.training.job import EpochResult, Rank, State, Stepper, TrainingJob, WorkerOutput


class Member:
    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._until_exit = ExitStack()

    def address(self) -> str:
        import ray

        try:
            import_module("keras")  # Slow, so it comes before the port is chosen.
        except ImportError as error:
            raise TpuMagicError(
                f"A worker cannot import Keras on {self._backend} ({error}). Install "
                f"{self._backend} on every node."
            ) from error
        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, 0), family=family) as probe:
            return f"{f'[{host}]' if ':' in host else host}:{probe.getsockname()[1]}"

    def serve(self, rank: Rank) -> None:
        """Be a parameter server, or one of its workers. Returns only by dying."""
        from tpu_magic.training.parameter_server import start_server

        self._server = start_server(rank)
        threading.Event().wait()

    def join(self, rank: Rank) -> int:
        """Meet the others, and return the number of devices that this process computes on."""
        self._rank = rank
        self._stepper = _stepper_for(rank, self._backend)
        return self._stepper.replicas

    def prepare(self, job: TrainingJob) -> WorkerOutput:
        """Build the model, from the checkpoint if there is one, and try what follows an epoch."""
        from tpu_magic.backends.settings import Settings
        from tpu_magic.training import models

        self._job = job
        function, _ = job.build.load()
        self._captured = self._until_exit.enter_context(capturing_output(job.output_settings))

        def build(function: Any = function) -> Any:
            models.start_afresh(job.build_seed)
            return models.build_model(function, job.training)

        def build_anew() -> Any:
            """With a new copy of what `build` captures, such as a generator that it draws from."""
            with Settings.current().applied():
                again, _ = job.build.load()
            return build(again)

        # The caller calls `build` too, and so shows what it prints.
        with recording() as notices, redirect_stdout(io.StringIO()):
            self._model = self._stepper.start(build, job)
            # An ordinary model on one device validates and is saved.
            self._plain = self._model if self._backend == "jax" else build_anew()
            if self._rank.leads:
                models.refuse_chance_constants(self._model, build_anew)
            if job.resumes_from is not None:
                models.restore(self._plain, job.resumes_from)
                models.set_state(self._model, models.get_state(self._plain))
            elif job.saves and self._rank.leads:
                models.to_file(self._plain)  # Fail now, not after the first epoch.
            if job.validation is not None and self._rank.leads:
                models.try_validating(self._plain, job.validation, job.batch_size)
        return WorkerOutput(notices, self._captured.take())

    def run_epoch(self, epoch: int) -> EpochResult:
        from tpu_magic.training import models

        job, checkpoint = self._job, None
        with recording() as notices:
            models.begin_epoch(self._model, job.seed, epoch)
            logs = self._stepper.run_epoch(epoch)
            if self._rank.leads:
                if self._plain is not self._model:
                    models.set_state(self._plain, models.get_state(self._model))
                if job.validation is not None:
                    logs |= models.validate(self._plain, job.validation, job.batch_size)
                checkpoint = models.to_file(self._plain) if job.saves else None
        return EpochResult(logs, checkpoint, WorkerOutput(notices, self._captured.take()))

    def state(self) -> State:
        from tpu_magic.training import models

        return models.get_state(self._plain)


def _stepper_for(rank: Rank, backend: str) -> Stepper:
    if rank.role == "chief":
        from tpu_magic.training.parameter_server import AsynchronousStepper

        return AsynchronousStepper(rank)
    if backend == "jax":
        from tpu_magic.training.on_jax import JaxStepper

        return JaxStepper(rank)
    from tpu_magic.training.on_tensorflow import TensorFlowStepper

    return TensorFlowStepper(rank)
