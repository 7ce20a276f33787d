"""The TPU compiler's estimate of the cycles for one training step of one trial, alone and together.

    tests/environments/with-libtpu.sh .envs/colab/bin/python benchmarks/tpu_cycles.py

These are estimates, not timings: the sum of `estimated_cycles` over the operations of the program
that `fit` compiles. They leave out launch costs, and may leave out collectives. Together, the width
is the most that `together="auto"` allows, and each of its places holds a trial.
"""

import sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.libtpu import cycles, require_variables
from workloads import WORKLOADS

# How many times fewer cycles a trial must take together than alone.
FLOORS = {("digits", "v5e-1"): 10, ("conv", "v5e-8"): 4}


def training_program(name, placement):
    """That of the workload's last combination, which has its widest model."""
    import keras
    from support.tpu_programs import fit_programs

    from tpu_magic.data.table import Table

    x, y, x_val, y_val, grid, function = WORKLOADS[name]()
    params = {key: values[-1] for key, values in grid.items()}
    with mock.patch.object(keras.Model, "fit"):
        _, model = function(x, y, x_val, y_val, params)
    return fit_programs(model, placement, params["batch_size"], Table((x, y), len(x)))[0]


def main():
    require_variables()
    from support.tpu_programs import on_tpu

    import tpu_magic
    from tpu_magic.fitting.on_jax.compiler import compiler
    from tpu_magic.fitting.on_jax.widths import Widths

    tpu_magic.connect(emulate=8)  # Models are built on as many devices as the TPU has chips.
    missed = False
    print("Estimated by the TPU compiler. Nothing ran on a TPU.\n")
    print("| Workload | TPU | Alone | Trials together | Each of those | Times fewer | Floor |")
    print("|---|---|---:|---:|---:|---:|---:|")
    for name in "digits", "conv":
        for tpu in "v5e-1", "v5e-8":
            with on_tpu(tpu) as placement:
                program = training_program(name, placement)
                widths = Widths(program, placement, None)
                alone = each = cycles(compiler().compiled(program, placement))
                if (width := widths.most) > 1:
                    each = cycles(widths.request(program, width).result()) / width
            floor = FLOORS.get((name, tpu))
            missed |= floor is not None and alone / each < floor
            print(
                f"| {name} | {tpu} | {alone:,} | {width} | {each:,.0f} | {alone / each:.1f} "
                f"| {floor or ''} |",
                flush=True,
            )
    return missed


if __name__ == "__main__":
    sys.exit(main())
