"""A connection to Ray for the length of a block: a private local one, or an existing cluster."""

import logging
import os
import platform
import signal
import socket
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from tpu_magic.backends import installed
from tpu_magic.backends.detection import find_tpu
from tpu_magic.cluster.placement import pinned_to
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import inform
from tpu_magic.upstream.ray_startup import staying_local

# How long a cluster may take to start a process before we give up on it.
START_SECONDS = 300
_END_SECONDS = 30

_PACKAGE = Path(__file__).parents[1]
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def ray_session(address: str | None, workers: int) -> Iterator[Any]:
    """Yield the `ray` module, connected to `address` or to a new local Ray for `workers`.

    Every process of a local Ray has ended when the block is left. A connection that the user
    made is borrowed and stays open, so callers end their own actors with `end_actors`.
    """
    if address is not None and not (isinstance(address, str) and address.strip()):
        raise TpuMagicError(f"`cluster` is {address!r}. Pass a Ray address, such as 'host:6379'.")
    if address is None:
        refuse_sharing_the_tpu()
    ray = import_ray()
    with ExitStack() as stack:
        if ray.is_initialized():
            _borrow(ray, address)
            check_versions(ray)
        elif address is None:
            stack.enter_context(_local(ray, workers))
        else:
            stack.enter_context(_joined(ray, address))
            check_versions(ray)
        yield ray


def import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise TpuMagicError(
            "Workers need Ray, which is not installed. Run `pip install 'tpu_magic[ray]'`."
        ) from error
    return ray


def end_actors(ray: Any, actors: Sequence[Any]) -> None:
    """Kill them, and wait until they have let go of their accelerators."""
    for actor in actors:
        ray.kill(actor)
    # A kill is only a request. Calls fail once it has been carried out.
    deadline = time.monotonic() + _END_SECONDS
    for actor in actors:
        with suppress(ray.exceptions.RayError):
            while (seconds := deadline - time.monotonic()) > 0:
                ray.get(actor.__ray_ready__.remote(), timeout=seconds)


def refuse_sharing_the_tpu() -> None:
    if os.environ.get("JAX_PLATFORMS") != "cpu" and find_tpu() is not None:
        raise TpuMagicError(
            "This machine has a TPU, which one process owns at a time, so local workers would "
            "fight over it. Use it from this process, without workers; or pass `cluster=` with "
            "TPU nodes of its own; or set JAX_PLATFORMS=cpu to keep the workers on the CPU."
        )


def versions() -> dict[str, str]:
    """What must agree between the caller and its workers for functions and models to travel."""
    keras = installed.version("keras") or "(not installed)"
    return {"Python": ".".join(platform.python_version_tuple()[:2]), "Keras": keras}


def check_versions(ray: Any) -> None:
    """Refuse a cluster in which a node that can run workers differs from this process."""
    probe = ray.remote(versions)
    for node, answer in [
        (node, probe.options(num_cpus=0, **pinned_to(node["NodeID"])).remote())
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].keys() & {"CPU", "GPU", "TPU"}
    ]:
        host = node["NodeManagerAddress"]
        try:
            theirs = ray.get(answer, timeout=START_SECONDS)
        except ray.exceptions.RayError as error:
            raise TpuMagicError(
                f"The node at {host} cannot run tpu_magic. Give it the same Python and packages "
                f"as this process. Ray said: {error}"
            ) from error
        for name, ours in versions().items():
            if theirs[name] != ours:
                raise TpuMagicError(
                    f"The node at {host} has {name} {theirs[name]} and this process has {name} "
                    f"{ours}. Functions and models do not travel between versions: install the "
                    "same one on both."
                )


def _borrow(ray: Any, address: str | None) -> None:
    connected = ray.get_runtime_context().gcs_address
    if address is None:
        inform(f"Ray is already connected to {connected}, so the workers run there.")
    elif address != "auto" and "://" not in address and _resolved(address) != _resolved(connected):
        raise TpuMagicError(
            f"Ray is already connected to {connected}, not to {address}. "
            "Call `ray.shutdown()` first."
        )


def _resolved(address: str) -> tuple[str, str]:
    host, _, port = address.rpartition(":")
    with suppress(OSError):
        host = socket.gethostbyname(host)
    return host, port


@contextmanager
def _joined(ray: Any, address: str) -> Iterator[None]:
    try:
        try:
            if address != "auto":  # Ray itself keeps trying a closed port for minutes.
                host, _, port = address.split("://")[-1].rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            with _keeping_sigterm():
                ray.init(address, runtime_env={"py_modules": [str(_PACKAGE)]}, **_QUIET)
        except (OSError, OverflowError, RuntimeError, ValueError) as error:
            raise TpuMagicError(
                f"Cannot join the Ray cluster at {address!r}. Pass the 'host:port' that `ray start "
                f"--head` printed, with the same Python and Ray on both sides. The cause: {error}"
            ) from error
        yield
    finally:
        ray.shutdown()


@contextmanager
def _local(ray: Any, workers: int) -> Iterator[None]:
    me = psutil.Process()
    earlier = set(me.children())
    servers: set[Any] = set()
    # Not under TMPDIR: the paths of Ray's sockets must stay below 104 characters.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as logs:
        try:
            try:
                with _on_loopback(), _keeping_sigterm():
                    ray.init(
                        "local",
                        num_cpus=workers,
                        resources={"TPU": 0},
                        include_dashboard=False,
                        _temp_dir=logs,
                        **_QUIET,
                    )
            finally:
                servers = set(me.children()) - earlier
            yield
        finally:
            # Ray returns before its workers have ended, and loses track after an interrupt.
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


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Start servers that listen on loopback, call nobody, and import what this process does."""
    environment = {
        "PYTHONPATH": os.pathsep.join([*map(os.path.abspath, sys.path), str(_PACKAGE.parent)]),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    with (
        mock.patch.dict(os.environ, environment),
        staying_local(),
        warnings.catch_warnings(),
    ):
        # JAX warns of any fork, but each of Ray's starts another program at once.
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called")
        yield


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Undo the handler that `ray.init` installs for good."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
