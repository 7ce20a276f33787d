"""A connection to Ray for the length of a block: a private local one, or an existing cluster."""

import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray

from tpu_magic.backends.detection import find_tpu
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform
from tpu_magic.upstream.ray_internals import staying_local

_PACKAGE = Path(__file__).parents[1]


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
