"""Time whole scans of this checkout against those of a commit, with cold caches.

The two take turns, each scan in a fresh process, and the medians are compared.
"""

import argparse
import statistics
import subprocess
import tarfile
import tempfile
from io import BytesIO
from pathlib import Path

from race import COMMON_NAMES, Lap, run
from workloads import WORKLOADS

CHECKOUT = Path(__file__).resolve().parents[1]


def export(commit: str, folder: str) -> None:
    archive = subprocess.check_output(["git", "archive", commit, "tpu_magic"], cwd=CHECKOUT)
    with tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(folder, filter="data")


def lap(workload: str, source: str | Path) -> Lap:
    with tempfile.TemporaryDirectory() as cache:
        return run("tpu_magic", workload, "jax", cache, source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=COMMON_NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"| Workload | {options.commit}, s | Now, s | Times faster | Peak memory, times |")
    print("|---|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as old:
        export(options.commit, old)
        for workload in options.workloads:
            pairs = [(lap(workload, old), lap(workload, CHECKOUT)) for _ in range(options.rounds)]
            before, now = (
                statistics.median(each.seconds for each in laps)
                for laps in zip(*pairs, strict=True)
            )
            memory = statistics.median(new.peak_bytes / old.peak_bytes for old, new in pairs)
            figures = f"{before:.1f} | {now:.1f} | {before / now:.2f} | {memory:.2f}"
            print(f"| {workload} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
