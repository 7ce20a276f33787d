"""The pool, with jobs that need no Keras, on one local Ray."""

import os
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.ray_env import loopback_only, running, wait_until

from tpu_magic import TpuMagicError
from tpu_magic.cluster import pool as pool_module
from tpu_magic.cluster.pool import start_pool
from tpu_magic.cluster.session import ray_session
from tpu_magic.cluster.workers import Died

pytestmark = [
    pytest.mark.slow,
    pytest.mark.once,
    pytest.mark.filterwarnings("ignore:Ray is already connected"),
]


@pytest.fixture(scope="module", autouse=True)
def _ray():
    with loopback_only(), ray_session(None, 2):
        yield


def pool_of(workers, shared=None, prepare=lambda: None):
    """A pool whose jobs are functions of what is shared and the line."""

    @contextmanager
    def program(shared):
        prepare()
        yield "hello", lambda job, line: job(shared, line)

    return start_pool(program, shared, workers=workers, cluster=None, backend="jax")


def run(pool, job, retries=None):
    pool.submit(0, job)
    return pool.wait(lambda key, content: None, ([] if retries is None else retries).append)[1]


def test_jobs_run_at_once_talk_back_and_share_data_on_workers_that_live_on():
    class Data:
        sent = 0

        def __reduce__(self):
            Data.sent += 1
            return np.arange, (10,)

    heard, arrived = {key: [] for key in range(4)}, Path("arrived").absolute()
    arrived.mkdir()

    def job(shared, line):
        (arrived / str(os.getpid())).touch()
        while len(list(arrived.iterdir())) < 2:
            time.sleep(0.01)
        for step in range(3):
            line.tell(step)
        return os.getpid(), line.ask("which?") + int(shared.sum())

    def answer(key, content):
        heard[key].append(content)
        return key

    with pool_of(2, Data()) as pool:
        assert (pool.size, pool.startup_info) == (2, "hello")
        for key in heard:
            pool.submit(key, job)
        results = dict(pool.wait(answer, pytest.fail) for _ in heard)
        workers = [psutil.Process(pid) for pid in {pid for pid, _ in results.values()}]
    assert {key: total for key, (_, total) in results.items()} == {0: 45, 1: 46, 2: 47, 3: 48}
    assert list(heard.values()) == [[0, 1, 2, "which?"]] * 4
    assert (len(workers), Data.sent) == (2, 1)
    wait_until(lambda: not running(workers), "the workers to end on a Ray that goes on", 30)


def test_a_dead_worker_is_replaced_and_a_job_that_kills_each_is_given_up():
    with pool_of(1, "shared") as pool:
        idle = run(pool, lambda shared, line: os.getpid())
        os.kill(idle, signal.SIGKILL)
        assert run(pool, lambda shared, line: (shared, os.getpid() != idle)) == ("shared", True)

        retries = []
        result = run(pool, lambda shared, line: os.kill(os.getpid(), signal.SIGKILL), retries)
        assert (type(result), retries) == (Died, [0, 0])
        assert run(pool, lambda shared, line: "next") == "next"


def test_a_job_that_exits_is_an_error_and_no_hang():
    with pool_of(1) as pool, pytest.raises(TpuMagicError, match="SystemExit: 3"):
        run(pool, lambda shared, line: sys.exit(3))


def test_a_worker_that_cannot_start_says_why():
    with (
        pytest.raises(TpuMagicError, match="No module named 'absent'"),
        pool_of(1, prepare=lambda: __import__("absent")),
    ):
        pass
    with (
        pytest.raises(TpuMagicError, match="died 3 times while starting"),
        pool_of(1, prepare=lambda: os._exit(1)),
    ):
        pass


def test_a_busy_cluster_gives_what_it_has_and_a_full_one_is_refused(monkeypatch):
    with pool_of(1), pool_of(2) as half:
        for key in range(2):
            half.submit(key, lambda shared, line: os.getpid())
        assert len({half.wait(pytest.fail, pytest.fail)[1] for _ in range(2)}) == 1
        monkeypatch.setattr(pool_module, "START_SECONDS", 1)
        with pytest.raises(TpuMagicError, match="No worker has started"), pool_of(1):
            pass
