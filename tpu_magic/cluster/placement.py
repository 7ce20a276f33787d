"""Which node each worker runs on, and which of its accelerators the worker asks for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.words import counted


@dataclass(frozen=True)
class WorkerPlace:
    """A worker's node, and its share of that node's devices."""

    node: str
    kind: str  # Ray's name of the resource: "TPU", "GPU" or "CPU".
    amount: int


def plan_places(nodes: Mapping[str, Mapping[str, float]], workers: int | None) -> list[WorkerPlace]:
    """Spread workers over the nodes with the best kind of device, and share those devices out.

    Without a number of workers, each of those nodes gets one.
    """
    kind = next((k for k in ("TPU", "GPU") if any(n.get(k) for n in nodes.values())), "CPU")
    devices = {node: int(resources.get(kind, 0)) for node, resources in sorted(nodes.items())}
    workers = workers or sum(count > 0 for count in devices.values()) or 1
    turns = [n for turn in range(workers) for n, count in devices.items() if turn < count]
    if len(turns) < workers:
        raise TpuMagicError(
            f"The cluster has {counted(len(turns), kind)} for {counted(workers, 'worker')}, and "
            "each worker needs one. Pass fewer `workers`, or add nodes."
        )
    chosen = turns[:workers]
    return [
        WorkerPlace(node, kind, _share(kind, devices[node], chosen.count(node))) for node in chosen
    ]


def _share(kind: str, devices: int, workers: int) -> int:
    if kind == "CPU":
        return 1
    if kind == "TPU" and workers > 1:
        # Ray can tell libtpu the shape of a part of a host only if that part is 1 or 2 chips.
        return min(devices // workers, 2)
    return devices // workers


def live_nodes(ray: Any) -> dict[str, Mapping[str, float]]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def actor_options(place: WorkerPlace, backend: str) -> dict[str, Any]:
    """The arguments of `Actor.options`: node, accelerator and environment."""
    environment = {"KERAS_BACKEND": backend}
    if place.kind == "CPU":
        environment |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    request: dict[str, dict[str, Any]] = {
        "CPU": {"num_cpus": place.amount},
        "GPU": {"num_cpus": 0, "num_gpus": place.amount},
        "TPU": {"num_cpus": 0, "resources": {"TPU": place.amount}},
    }
    return {
        "runtime_env": {"env_vars": environment},
        **request[place.kind],
        **pinned_to(place.node),
    }


def pinned_to(node: str) -> dict[str, Any]:
    """Ray options for running on `node`, or on another if that one has died."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True)}
