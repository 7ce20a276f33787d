"""Race tpu_magic against Talos, Optuna and KerasTuner on whole scans, each in a fresh process.

Times run from the start of the process to its end, imports included, with empty caches.
Needs `pip install keras-tuner optuna`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from racers import TUNERS
from workloads import COMMON, WORKLOADS

COMMON_NAMES = [workload.__name__ for workload in COMMON]


@dataclass(frozen=True)
class Lap:
    seconds: float
    losses: list[float]
    peak_bytes: int


def run(tuner: str, workload: str, backend: str, cache: str, source: str | Path = "") -> Lap:
    """`source` is a folder to import tpu_magic from, in place of the installed one."""
    command = [sys.executable, Path(__file__).with_name("racers.py").resolve(), tuner, workload]
    environment = {**os.environ, "KERAS_BACKEND": backend, "XDG_CACHE_HOME": cache}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    if source:
        environment["PYTHONPATH"] = str(source)
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        process = subprocess.run(
            [*command, "lap.json"], cwd=folder, env=environment, capture_output=True, text=True
        )
        seconds = time.perf_counter() - started
        if process.returncode:
            raise SystemExit(f"{tuner} failed on {workload}:\n{process.stderr[-3000:]}")
        return Lap(seconds, **json.loads(Path(folder, "lap.json").read_text()))


def race(workload: str, tuners: list[str], backend: str) -> dict[str, Lap]:
    laps = {}
    for tuner in tuners:
        with tempfile.TemporaryDirectory() as cache:
            laps[tuner] = run(tuner, workload, backend, cache)
    return laps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=COMMON_NAMES)
    parser.add_argument("--tuners", nargs="+", choices=TUNERS, default=list(TUNERS))
    parser.add_argument("--backend", choices=["jax", "tensorflow"], default="jax")
    options = parser.parse_args()
    print(
        "| Workload | Tuner | Seconds | Speed against the fastest peer | Mean val_loss | Peak MB |"
    )
    print("|---|---|---:|---:|---:|---:|")
    for workload in options.workloads:
        laps = race(workload, options.tuners, options.backend)
        peers = [lap.seconds for name, lap in laps.items() if not name.startswith("tpu_magic")]
        for name, lap in laps.items():
            ratio = f"{min(peers) / lap.seconds:.2f}" if peers else ""
            figures = f"{statistics.mean(lap.losses):.4f} | {lap.peak_bytes / 1e6:.0f}"
            print(f"| {workload} | {name} | {lap.seconds:.1f} | {ratio} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
