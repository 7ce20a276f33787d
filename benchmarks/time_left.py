"""How far the header's time left is from the truth: `python time_left.py [WORKLOAD ...]`.

A factor is the larger of the two divided by the smaller. Less than a second counts as one.
"""

import subprocess
import sys
import tempfile
import time

import numpy as np
from workloads import COMMON, WORKLOADS

import tpu_magic
from tpu_magic.explorer import Explorer


def measure(name):
    x, y, x_val, y_val, params, model = WORKLOADS[name]()
    told, note_progress = [], Explorer.note_progress

    def listen(explorer, progress):
        told.append((time.monotonic(), progress.seconds_left or 0))
        note_progress(explorer, progress)

    Explorer.note_progress = listen
    tpu_magic.scan(x, y, params, model, name, x_val=x_val, y_val=y_val, disable_progress_bar=True)
    moments, said = np.array(told).T
    start, end = moments[0], moments[-1]
    looks = np.linspace(start + (end - start) / 5, end, 200)
    shown = said[np.searchsorted(moments, looks, "right") - 1]
    ratios = shown.clip(min=1) / (end - looks).clip(min=1)
    factors = np.maximum(ratios, 1 / ratios)
    print(f"| `{name}` | {end - start:.0f} s | {np.median(factors):.1f} | {factors.max():.1f} |")


if __name__ == "__main__":
    names = sys.argv[1:] or [each.__name__ for each in COMMON]
    if len(names) == 1:
        measure(names[0])
    else:
        print("| From a fifth on | Scan | Median factor | Worst |\n|---|--:|--:|--:|", flush=True)
        for name in names:  # Each in a process of its own, with nothing compiled.
            with tempfile.TemporaryDirectory() as folder:
                subprocess.run([sys.executable, __file__, name], cwd=folder, check=True)
