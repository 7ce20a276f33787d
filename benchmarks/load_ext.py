"""How long `%load_ext tpu_magic` takes in a new shell, next to `import keras`.

Usage: python benchmarks/load_ext.py [--runs N]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys

TARGET_SECONDS = 0.3
HEAVY = ("jax", "keras", "pandas", "talos", "tensorflow")
CELLS = ("%load_ext tpu_magic", "import keras")

PROBE = """
import json, sys, time
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
start = time.perf_counter()
shell.run_cell(sys.argv[1]).raise_error()
print(json.dumps([time.perf_counter() - start, list(sys.modules)]))
"""


def measure(cell):
    """The seconds that `cell` takes in a new process, and the heavy packages it imports."""
    # With no backend set, the extension has to choose one, as on Colab.
    env = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    if cell == "import keras":
        env["KERAS_BACKEND"] = "jax"
    command = [sys.executable, "-c", PROBE, cell]
    output = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    seconds, modules = json.loads(output.splitlines()[-1])
    return seconds, [name for name in HEAVY if name in modules]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=7)
    runs = parser.parse_args().runs

    samples = {cell: [] for cell in CELLS}
    imported = {}
    for _ in range(runs):
        for cell in CELLS:
            seconds, imported[cell] = measure(cell)
            samples[cell].append(seconds)

    medians = {cell: statistics.median(samples[cell]) for cell in CELLS}
    print("| Cell | Median, s | Slowest, s | Relative to `import keras` | Imports |")
    print("|---|---:|---:|---:|---|")
    for cell in CELLS:
        ratio = medians[cell] / medians["import keras"]
        names = ", ".join(imported[cell]) or "no framework"
        print(
            f"| `{cell}` | {medians[cell]:.3f} | {max(samples[cell]):.3f} | {ratio:.3f} | {names} |"
        )
    met = medians[CELLS[0]] < TARGET_SECONDS and not imported[CELLS[0]]
    print(f"\nUnder {TARGET_SECONDS} s with no framework: {'yes' if met else 'NO'} ({runs} runs).")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
