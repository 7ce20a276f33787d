"""What parallel trials and `train` share: Ray's start, placement, and sending a function."""

import functools
import importlib
import inspect
import socket
import sys
import threading

import numpy as np
import pytest
import ray
from support.ray_env import loopback_only

from tpu_magic import TpuMagicError
from tpu_magic.backends.detection import Tpu
from tpu_magic.cluster.pickling import pack_function
from tpu_magic.cluster.workers import WorkerPlace, plan_places, ray_session
from tpu_magic.training.worker_group import place_members

pytestmark = pytest.mark.once


def refusal(address):
    with (
        loopback_only(),
        pytest.raises(TpuMagicError) as caught,
        ray_session(address, 2),
    ):
        pass
    return str(caught.value)


def test_missing_ray_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "tpu_magic.cluster")
    with pytest.raises(TpuMagicError, match=r"pip install 'tpu_magic\[ray\]'"):
        importlib.import_module("tpu_magic.cluster")


def test_local_workers_do_not_fight_over_the_tpu(monkeypatch):
    monkeypatch.setattr("tpu_magic.cluster.workers.find_tpu", lambda: Tpu("Colab", "v5e"))
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    assert "local workers would fight over it" in refusal(None)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    ray_session(None, 2)  # Nothing starts before the block.


def test_a_wrong_address_is_refused_at_once():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "Cannot join the Ray cluster" in refusal(f"127.0.0.1:{closed.getsockname()[1]}")
    assert "'host:port'" in refusal("no-port")
    assert "`cluster` is 6379" in refusal(6379)


def test_workers_go_to_the_nodes_with_the_best_devices_and_share_them(monkeypatch):
    def plan(nodes, workers):
        listed = [{"NodeID": name, "Resources": has, "Alive": True} for name, has in nodes.items()]
        monkeypatch.setattr(ray, "nodes", lambda: listed)
        return plan_places(workers)

    nodes = {"head": {"CPU": 8}, "a": {"CPU": 2, "TPU": 8}, "b": {"GPU": 4}, "c": {"TPU": 1}}
    assert plan(nodes, 2) == [WorkerPlace("a", "TPU", 8), WorkerPlace("c", "TPU", 1)]
    assert [place.amount for place in plan(nodes, 4)] == [2, 1, 2, 2]
    assert [place.amount for place in plan({"a": nodes["a"]}, 2)] == [2, 2]
    assert [place.amount for place in plan({"a": nodes["a"]}, 5)] == [1] * 5
    assert plan({"b": nodes["b"]}, 2) == [WorkerPlace("b", "GPU", 2)] * 2
    cpus = plan({"a": {"CPU": 2}, "b": {"CPU": 2}, "head": {}}, 3)
    assert cpus == [WorkerPlace(node, "CPU", 1) for node in "aba"]
    with pytest.raises(TpuMagicError, match="9 TPUs for 10 workers"):
        plan(nodes, 10)


def test_a_worker_asks_for_its_accelerator_and_a_cpu_worker_sees_none():
    node = "a" * 56
    assert WorkerPlace(node, "TPU", 4).actor_options("jax")["resources"] == {"TPU": 4}
    assert WorkerPlace(node, "GPU", 2).actor_options("jax")["num_gpus"] == 2
    variables = WorkerPlace(node, "CPU", 1).actor_options("jax")["runtime_env"]["env_vars"]
    assert variables == {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}


def test_one_model_on_tpus_needs_jax_and_a_host_for_each_worker():
    with pytest.raises(TpuMagicError, match="Use the JAX backend"):
        place_members([WorkerPlace("a", "TPU", 4), WorkerPlace("b", "TPU", 4)], "tensorflow", 0)
    with pytest.raises(TpuMagicError, match="a TPU host each"):
        place_members([WorkerPlace("a", "TPU", 2)] * 2, "jax", 0)


def test_workers_that_step_together_need_as_many_devices_each():
    uneven = [WorkerPlace("a", "GPU", 4), WorkerPlace("b", "GPU", 2)]
    with pytest.raises(TpuMagicError, match=r"\[4, 2\] devices.*the same number"):
        place_members(uneven, "tensorflow", 0)
    assert len(place_members(uneven, "tensorflow", 1)) == 4


def cell(source, **variables):
    """The function `f`, as a notebook would define it."""
    namespace = {"__name__": "__main__", "functools": functools, **variables}
    exec(source, namespace)
    return namespace["f"]


@pytest.mark.parametrize(
    ("source", "blamed"),
    [
        ("def f(): return lock", "`lock`,"),
        ("def f(): return [lock for _ in (lambda: f)()]", "`lock`,"),
        ("def f(guard=lock): pass", "`guard`,"),
        ("def g(): return f, lock\ndef f(): return g()", "`lock`,"),
        ("f = functools.partial(lambda guard: 1, guard=lock)", "`guard`,"),
        (
            "class A:\n def call(self): return lock\ndef f(): return A()",
            "`lock`,",
        ),
    ],
)
def test_an_unpicklable_capture_is_named(source, blamed):
    with pytest.raises(TpuMagicError) as caught:
        pack_function(cell(source, lock=threading.Lock()), "model")
    assert f"It captures {blamed} which cannot be pickled" in str(caught.value)


def test_only_a_functions_lines_are_sent_and_they_hide_nothing_of_its_file():
    packed = pack_function(lambda: 1, "model")
    assert "".join(packed.sources[__file__]).strip().startswith("packed = pack_function(")
    packed.load()
    assert inspect.getsource(refusal).startswith("def refusal(")


def test_a_large_capture_is_named_and_one_that_is_not_used_does_no_harm():
    variables = {"table": np.zeros(60_000_000, "uint16"), "a": np.zeros(60_000_000, "uint8")}
    variables["b"] = variables["a"].copy()
    with pytest.raises(TpuMagicError, match="captures `table`, which takes 120 MB"):
        pack_function(cell("def f(): return table", **variables), "model")
    with pytest.raises(TpuMagicError, match=r"all that it captures, it takes 120 MB"):
        pack_function(cell("def f(): return a, b", **variables), "model")
    packed = pack_function(cell("def f(x): return x.table", **variables), "model")
    assert len(packed.content) < 100_000
