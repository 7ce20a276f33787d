"""Ray for tests: on loopback, with no call to a metadata server, and with nothing left behind."""

import os
import secrets
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

# A process remembers the first token it used, so it cannot live in a HOME that comes and goes.
_TOKEN = secrets.token_hex()
_WITHOUT_SERVICES = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}


@contextmanager
def loopback_only():
    """Set the variables that keep Ray on 127.0.0.1, and yield them for other processes."""
    with tempfile.TemporaryDirectory(prefix="home", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": home,
            "RAY_TMPDIR": home,  # So that no other Ray on this machine is ever found.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_TOKEN": _TOKEN,
            "TPU_NAME": "none",
            "TPU_WORKER_ID": "0",
        }
        with mock.patch.dict(os.environ, variables):
            from ray._private import ray_constants

            with mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
                yield variables


def descendants(pid=None):
    return set(psutil.Process(pid).children(recursive=True))


def running(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def wait_until(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}"
        time.sleep(0.05)
    return result


@contextmanager
def no_process_left(pid=None):
    """Fail if a process that `pid` started in the block outlives it, even as an orphan."""
    before, seen, done = descendants(pid), set(), threading.Event()

    def watch():
        while not done.wait(0.5):
            seen.update(descendants(pid))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    left = running((seen | descendants(pid)) - before)
    assert not left, f"Still running: {left}"


@contextmanager
def ray_cluster(*nodes):
    """Start one node per dict of extra environment variables, with 2 CPUs; yield the address.

    Use it inside `loopback_only`. Give no node a TPU resource: Ray would ask for its metadata.
    """
    assert os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0"
    from ray.cluster_utils import Cluster

    before = descendants()
    with mock.patch.dict(os.environ):  # Ray's test cluster sets RAY_AUTH_MODE.
        cluster = Cluster()
        try:
            for variables in nodes:
                with _variables(variables):
                    cluster.add_node(num_cpus=2, wait=False, **_WITHOUT_SERVICES)
            cluster.wait_for_nodes(timeout=300)
            yield cluster.address
        finally:
            processes = descendants() - before
            cluster.shutdown()
            for process in running(processes):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@contextmanager
def _variables(variables):
    earlier = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def actors(name):
    """The processes of this one's Ray actors whose class has the given name."""
    found = []
    for process in running(descendants()):
        with suppress(psutil.NoSuchProcess):
            if " ".join(process.cmdline()).startswith(f"ray::{name}"):
                found.append(process)
    return found


@contextmanager
def killing(name, after_epoch):
    """Kill an actor of `train` a moment after a checkpoint, while the next epoch runs."""
    from tpu_magic.storage.checkpoints import CheckpointFolder

    save = CheckpointFolder.save

    def save_and_kill(folder, epoch, *rest):
        saved = save(folder, epoch, *rest)
        if epoch == after_epoch:
            threading.Timer(0.05, actors(name)[0].kill).start()
        return saved

    with mock.patch.object(CheckpointFolder, "save", save_and_kill):
        yield
