"""How often the advice is right on simulated scans, and how long it takes."""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.planted_scans import FAULTS, SEARCHES, planted

FIRST_SEED = 1000  # The thresholds were chosen, and are tested, on lower seeds.


def is_reported(fault, search, seed):
    """For a healthy scan, whether there is any finding at all."""
    scan = planted(seed, fault, search)
    findings = scan.advice().findings
    return any(not fault or (f.kind, f.parameter) == (fault, scan.parameter) for f in findings)


def milliseconds(count):
    scan = planted(FIRST_SEED, "diverged", "random")
    trials = [replace(scan.trials[n % len(scan.trials)], number=n) for n in range(count)]
    started = time.perf_counter()
    replace(scan, trials=trials).advice()
    return 1000 * (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=int, default=25, help="for each fault and search")
    count = parser.parse_args().scans
    seeds = range(FIRST_SEED, FIRST_SEED + count)
    print(f"| Of {count} scans | {' | '.join(SEARCHES)} |\n|---|{'---:|' * len(SEARCHES)}")
    for fault in (*FAULTS, None):
        hits = [sum(is_reported(fault, search, seed) for seed in seeds) for search in SEARCHES]
        name = f"`{fault}` found" if fault else "False alarms"
        print(f"| {name} | {' | '.join(map(str, hits))} |")
    for trials in (100, 5000):
        print(f"{trials:,} trials: {milliseconds(trials):.0f} ms")


if __name__ == "__main__":
    main()
