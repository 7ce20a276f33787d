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

from race import run
from workloads import WORKLOADS

CHECKOUT = Path(__file__).resolve().parents[1]


def export(commit: str, folder: str) -> None:
    archive = subprocess.check_output(["git", "archive", commit, "tpu_magic"], cwd=CHECKOUT)
    with tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(folder, filter="data")


def seconds(workload: str, source: str | Path) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return run("tpu_magic", workload, "jax", cache, source).seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"| Workload | {options.commit}, s | Now, s | Times faster |")
    print("|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as old:
        export(options.commit, old)
        for workload in options.workloads:
            pairs = [
                (seconds(workload, old), seconds(workload, CHECKOUT)) for _ in range(options.rounds)
            ]
            before, now = map(statistics.median, zip(*pairs, strict=True))
            print(f"| {workload} | {before:.1f} | {now:.1f} | {before / now:.2f} |", flush=True)


if __name__ == "__main__":
    main()
