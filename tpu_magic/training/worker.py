"""One process of a training, as a Ray actor. The caller invokes the methods in this order."""

import socket
import threading
from importlib import import_module
from typing import Any

from tpu_magic.cluster.pickling import unpack_function
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import recording
from tpu_magic.data.batches import BatchPlan
from tpu_magic.training.job import Engine, Epoch, Job, Rank, State


class Worker:
    def __init__(self, backend: str) -> None:
        self._backend = backend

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
        name = "parameter_server" if rank.role == "chief" else f"on_{self._backend}"
        self._engine: Engine = import_module(f"{__package__}.{name}").Engine(rank)
        return self._engine.replicas

    def prepare(self, job: Job, plan: BatchPlan) -> list[str]:
        """Build the model, from the checkpoint if there is one, and return any notices."""
        from tpu_magic.training import models

        self._job, self._plan = job, plan
        function = unpack_function(job.build)

        def build() -> Any:
            models.start_afresh(job.seed)
            return models.build_model(function, job.training)

        with recording() as notices:
            self._model = self._engine.start(build, job, plan)
            # An ordinary model on one device validates and is saved.
            self._plain = self._model if self._backend == "jax" else build()
            if job.resumes_from is not None:
                models.restore(self._plain, job.resumes_from)
                models.set_state(self._model, models.get_state(self._plain))
            elif job.saves and self._rank.leads:
                models.to_file(self._plain)  # Fail now, not after the first epoch.
        return notices

    def run_epoch(self, epoch: int) -> Epoch | None:
        from tpu_magic.training import models

        job = self._job
        models.begin_epoch(self._model, job.seed, epoch)
        logs = self._engine.run_epoch(epoch)
        if not self._rank.leads:
            return None
        if self._plain is not self._model:
            models.set_state(self._plain, models.get_state(self._model))
        if job.validation is not None:
            logs |= models.validate(self._plain, job.validation, self._plan.requested)
        return Epoch(logs, models.to_file(self._plain) if job.saves else None)

    def state(self) -> State:
        from tpu_magic.training import models

        return models.get_state(self._plain)
