"""Loading Google's TPU compiler, which needs no chip. See tests/environments/with-libtpu.sh."""

import functools
import os
import re

VARIABLES = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}
# The topology, and the memory of a chip.
TPUS = {
    "v5e-1": ("v5e:1x1", 16 * 10**9),
    "v6e-1": ("v6e:1x1", 32 * 10**9),
    "v5e-8": ("v5e:2x4", 16 * 10**9),
}


def require_variables():
    """Without them, libtpu would ask a cloud's metadata server as it loads."""
    missing = [name for name, value in VARIABLES.items() if os.environ.get(name) != value]
    if not os.path.isfile(os.environ.get("TPU_LIBRARY_PATH", "")):
        missing.append("TPU_LIBRARY_PATH")
    if missing:
        raise RuntimeError(
            f"Not set for libtpu: {', '.join(missing)}. Run this through "
            "tests/environments/with-libtpu.sh."
        )


@functools.cache
def mesh_of(tpu):
    require_variables()
    import numpy as np
    from jax.experimental import topologies
    from jax.sharding import Mesh

    options = {"chips_per_host_bounds": (1, 1, 1)} if tpu.endswith("-1") else {}
    topology = topologies.get_topology_desc(TPUS[tpu][0], platform="tpu", **options)
    return Mesh(np.array(topology.devices), ("batch",))


def cycles(compiled):
    """The compiler's estimate, with each loop's body counted once. It leaves out launch costs."""
    return sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', compiled.as_text())))


def collectives(compiled):
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text())
