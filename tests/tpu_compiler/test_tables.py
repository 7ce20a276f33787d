"""By the compiler's own figures, a resident table takes what it was budgeted, and is not copied."""

import jax
import numpy as np
import pytest
from support.tpu_programs import TABLES, blank_table, fit_programs, on_tpu, reader_of

from tpu_magic.fitting import device_memory
from tpu_magic.fitting.on_jax.compiler import compiler, leave_room_for
from tpu_magic.fitting.on_jax.layout import Layout
from tpu_magic.fitting.on_jax.programs import bytes_of


def check(memory, layout, table):
    assert memory.argument_size_in_bytes == pytest.approx(layout.nbytes, rel=0.01)
    assert bytes_of(table.arrays) <= layout.nbytes <= 1.13 * bytes_of(table.arrays)
    assert memory.temp_size_in_bytes < 0.05 * bytes_of(table.arrays)


@pytest.mark.parametrize(
    ("table", "tpu"), list(zip(TABLES, ["v6e-1", "v5e-1", "v5e-8"], strict=True)), ids=str
)
def test_training_on_a_large_table(table, tpu):
    with on_tpu(tpu) as placement:
        rows = blank_table(*table)
        program = fit_programs(reader_of(*table), placement, 128, rows)[0]
        check(compiler().compiled(program, placement).memory_analysis(), program.layout, rows)


@pytest.mark.parametrize(
    ("row", "dtype", "batch_size"),
    [
        ((1,), "float32", 32),
        ((65,), "float32", 4096),
        ((130,), "int32", 32),
        ((28, 28), "uint8", 512),
        ((1100,), "bool", 32),
        ((8000,), "float32", 512),
        ((100, 100, 3), "int16", 32),
    ],
    ids=str,
)
def test_gathering_from_rows_of_other_widths(row, dtype, batch_size):
    table = blank_table((2**28 // np.prod(row).item(), *row), dtype)
    with on_tpu("v5e-1") as placement:
        layout = Layout.of(table.arrays, placement.device)
        rows = jax.ShapeDtypeStruct((batch_size,), "int32")
        gather = jax.jit(layout.gather, in_shardings=placement.replicated)
        check(gather.lower(layout.stored(), rows).compile().memory_analysis(), layout, table)


def test_a_table_beyond_a_quarter_of_the_chip_is_streamed():
    shape = (100_000, 64, 64, 3)
    with on_tpu("v5e-1") as placement:
        model = reader_of(shape, "float32")
        assert fit_programs(model, placement, 16, blank_table(shape, "float32")) == []


def test_tables_make_way_for_a_program_that_needs_their_memory():
    def program(gigabytes):
        values = jax.ShapeDtypeStruct((gigabytes, 250_000, 1024), "float32")
        return jax.jit(abs, in_shardings=placement.replicated).lower(values).compile()

    with on_tpu("v5e-1") as placement:
        older, newer = (device_memory.keep(name, name, 3 * 10**9) for name in "ab")
        leave_room_for(program(3), 0, placement)
        assert (older.arrays, newer.arrays) == ("a", "b")
        leave_room_for(program(5), 0, placement)
        assert (older.arrays, newer.arrays) == (None, "b")
