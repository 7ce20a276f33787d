"""Workers, with programs that need no Keras, on one local Ray."""

import os
import signal
import sys
from contextlib import closing

import numpy as np
import psutil
import pytest
from support.ray_env import loopback_only, running, wait_until

from tpu_magic import TpuMagicError
from tpu_magic.cluster.workers import Died, Message, Workers, plan_places, ray_session
from tpu_magic.training import worker_group

pytestmark = [pytest.mark.slow, pytest.mark.once]


@pytest.fixture(scope="module", autouse=True)
def _ray():
    with loopback_only(), ray_session(None, 2):
        yield


def started(program, names="a"):
    return closing(Workers(dict(zip(names, plan_places(len(names)), strict=True)), program))


def hear(workers, count):
    heard = []
    wait_until(lambda: heard.extend(workers.news()) or len(heard) >= count, "the workers' news")
    return heard


def test_workers_talk_back_share_data_and_end_on_a_ray_that_goes_on():
    class Data:
        sent = 0

        def __reduce__(self):
            Data.sent += 1
            return np.arange, (10,)

    data = Data()

    def program(channel):
        for step in range(3):
            channel.tell(step)
        channel.ask((os.getpid(), channel.ask("which?") + int(data.sum())))

    with started(program, "ab") as workers:
        heard = hear(workers, 8)
        for answer, name in enumerate("ab"):
            said = [event.content for who, event in heard if who == name]
            assert said == [0, 1, 2, "which?"]
            workers.resume(name, answer)
        results = {name: event.content for name, event in hear(workers, 2)}
        processes = {psutil.Process(pid) for pid, _ in results.values()}
    assert {name: total for name, (_, total) in results.items()} == {"a": 45, "b": 46}
    assert (len(processes), Data.sent) == (2, 1)
    wait_until(lambda: not running(processes), "the workers to end", 30)


def test_a_death_is_news_and_the_worker_can_start_again():
    with started(lambda channel: channel.ask(os.getpid())) as workers:
        ((_, first),) = hear(workers, 1)
        os.kill(first.content, signal.SIGKILL)
        wait_until(lambda: not psutil.pid_exists(first.content), "the worker to die", 30)
        workers.resume("a", None)
        assert isinstance(hear(workers, 1)[0][1], Died)
        workers.start("a")
        ((_, second),) = hear(workers, 1)
    assert isinstance(second, Message)
    assert second.content != first.content


def test_a_program_that_exits_is_an_error_and_no_hang():
    with started(lambda channel: sys.exit(3)) as workers:
        assert "a failed with SystemExit: 3" in str(hear(workers, 1)[0][1].error())


def test_a_program_that_cannot_be_loaded_says_why():
    class Absent:
        def __reduce__(self):
            return __import__, ("absent",)

    with started(Absent()) as workers:
        assert "No module named 'absent'" in str(hear(workers, 1)[0][1].error())


def test_train_waits_for_no_death_to_blame_a_refusal_on(monkeypatch):
    def program(channel):
        raise TpuMagicError("Not so.")

    monkeypatch.setattr(worker_group, "_NEWS_SECONDS", 10_000)
    with started(program) as workers, pytest.raises(TpuMagicError, match=r"^Not so\.$"):
        worker_group._gather(workers, "a")
