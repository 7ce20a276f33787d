"""The TPU compiler's memory figures for a training program over a resident table, on v5e.

    tests/environments/with-libtpu.sh .envs/colab/bin/python benchmarks/tpu_memory.py

Nothing runs: these are the compiler's figures, for each table as tpu_magic stores it and in its
natural shape. The labels, one int32 for each row, are included.
"""

import math
import sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.libtpu import require_variables

BATCH_SIZE = 128


def main():
    require_variables()
    from support.tpu_programs import TABLES, blank_table, fit_programs, on_tpu, reader_of

    from tpu_magic.fitting.on_jax import layout
    from tpu_magic.fitting.on_jax.compiler import compiler
    from tpu_magic.fitting.on_jax.programs import bytes_of

    print("| Table | Its size, MB | Stored | On the chip, MB | Temporaries, MB | In all, times |")
    print("|---|---:|---|---:|---:|---:|")
    for shape, dtype in TABLES:
        table = blank_table(shape, dtype)
        size = bytes_of(table.arrays)
        for name, threshold in ("as it is", math.inf), ("packed", layout.PACK_ABOVE_BYTES):
            with on_tpu("v5e-1") as chip, mock.patch.object(layout, "PACK_ABOVE_BYTES", threshold):
                program = fit_programs(reader_of(shape, dtype), chip, BATCH_SIZE, table)[0]
                memory = compiler().compiled(program, chip).memory_analysis()
            held, temporary = memory.argument_size_in_bytes, memory.temp_size_in_bytes
            print(
                f"| {shape} {dtype} | {size / 1e6:,.0f} | {name} | {held / 1e6:,.0f} "
                f"| {temporary / 1e6:,.0f} | {(held + temporary) / size:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
