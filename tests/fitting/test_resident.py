"""Tables on the devices: shared by trials and folds, never stale, and given up for memory."""

import keras
import numpy as np
import pandas as pd
import pytest
from support.fitting import assert_close, classifier, on, outcome, rows_of

from tpu_magic.common.process import process_state
from tpu_magic.data.batches import TableBatches
from tpu_magic.data.subsets import take_rows
from tpu_magic.data.table import Table
from tpu_magic.fitting import device_memory

X, Y, _ = rows_of(50)
FOLDS = [np.flatnonzero(np.arange(50) % 3 != fold) for fold in range(3)]


@pytest.fixture(autouse=True)
def _empty_devices():
    device_memory.drop_tables()


class Device:
    """Notes the shape of each array that it is given. It pads none."""

    def __init__(self, monkeypatch):
        from tpu_magic.fitting.on_jax import resident_rows

        self.puts, self._monkeypatch = [], monkeypatch
        monkeypatch.setattr(resident_rows, "_put", self.put)
        monkeypatch.setattr("tpu_magic.fitting.on_jax.layout.column_for", Unpadded)

    def put(self, placement, array):
        self.puts.append(array.shape)
        return array

    def limit(self, budget):
        self._monkeypatch.setattr("tpu_magic.fitting.on_jax.on_cpu.TABLE_BYTES", budget)

    def load(self, x, y):
        from tpu_magic.fitting.on_jax.resident_rows import ResidentRows
        from tpu_magic.fitting.on_jax.state import Placement

        return ResidentRows(TableBatches(Table.read({"x": x, "y": y}), 8, None, 1), Placement())


class Unpadded:
    def __init__(self, shape, dtype, on_tpu):
        self.shape, self.dtype, self.stored = shape, dtype, self

    def pack(self, array):
        return np.array(array, self.dtype)


@pytest.fixture
def device(monkeypatch):
    return Device(monkeypatch)


def read(table, count):
    rows = table.row_numbers(np.arange(count))
    return [array[rows] for array in table.arrays()]


@pytest.mark.jax
@pytest.mark.once
class TestSharing:
    def test_equal_tables_are_one_and_others_share_their_equal_arrays(self, device):
        assert device.load(X, Y).arrays() is device.load(X.copy(), Y.copy()).arrays()
        device.load(X, Y + 1)
        assert device.puts == [(50, 4), (50,), (50,)]

    @pytest.mark.parametrize("shape", [(50, 4), (5, 1 << 20)], ids=["small", "hashed in parts"])
    @pytest.mark.parametrize("order", "CF")
    def test_a_change_of_one_value_is_seen(self, device, shape, order):
        x = np.zeros(shape, "float32", order)
        table = device.load(x, Y[: len(x)])
        x[-1, -2] = 1
        table.refresh()
        np.testing.assert_array_equal(table.arrays()[0], x)

    @pytest.mark.parametrize("frames", [False, True])
    def test_folds_read_their_source(self, device, frames):
        x, y = (pd.DataFrame(X).astype({0: "float64"}), pd.Series(Y)) if frames else (X, Y)
        tables = []
        for rows in FOLDS:
            x_fold, y_fold = take_rows(x, rows), take_rows(y, rows)
            tables.append(device.load(x_fold, y_fold))
            assert_close(read(tables[-1], len(rows))[0], X[rows])
            assert_close(read(tables[-1], len(rows))[1].ravel(), Y[rows])
        assert all(table.arrays() is tables[0].arrays() for table in tables)
        assert len(device.puts) == 2

    def test_targets_that_were_encoded_keep_the_inputs_shared(self, device):
        for rows in FOLDS:
            x_fold, one_hot = take_rows(X, rows), np.eye(3)[Y[rows]]
            table = device.load(x_fold.reshape(-1, 2, 2), one_hot)
            assert_close(read(table, len(rows)), [X[rows].reshape(-1, 2, 2), one_hot])
        assert device.puts == [(50, 2, 2), *[(50, 3)] * 3]

    @pytest.mark.parametrize("changed", ["fold", "source"])
    @pytest.mark.parametrize("when", ["before", "after"])
    def test_a_fold_is_read_as_it_is_now(self, device, changed, when):
        source, rows = X.copy(), FOLDS[0]
        fold = take_rows(source, rows)
        table = device.load(fold, Y[rows]) if when == "after" else None
        (fold if changed == "fold" else source)[-1] += 1
        table = table or device.load(fold, Y[rows])
        table.refresh()
        assert_close(read(table, len(rows))[0], fold)

    def test_rows_that_were_drawn_twice_keep_their_own_targets(self, device):
        x = take_rows(X, np.array([3, 3, 4]))
        assert_close(read(device.load(x, np.arange(3)), 3), [x, np.arange(3)])

    def test_a_fold_of_a_source_beyond_the_budget_is_kept_by_itself(self, device):
        device.limit(1000)
        x = take_rows(X, np.arange(10))
        assert_close(read(device.load(x, Y[:10]), 10)[0], x)
        assert device.puts == [(10, 4), (10,)]


@pytest.mark.jax
@pytest.mark.once
class TestMemory:
    def test_tables_in_use_stay_within_the_budget_too(self, device):
        device.limit(2500)
        tables = [device.load(X + number, Y) for number in range(5)]
        held = device_memory.shared_arrays().values()
        assert 0 < sum(array.nbytes for array in held) <= 2500
        assert_close(tables[0].arrays()[0], X)

    def test_a_dropped_table_is_streamed_until_the_next_call(self, device):
        table = device.load(X, Y)
        assert device_memory.drop_tables()
        assert not device_memory.drop_tables()
        table.refresh()
        assert table.arrays() is None
        with device_memory.streaming():
            assert device.load(X, Y).arrays() is None
        assert device.load(X, Y).arrays() is not None

    def test_a_table_for_which_the_device_has_no_room_is_streamed(self, device, monkeypatch):
        def full(placement, array):
            raise ValueError("RESOURCE_EXHAUSTED: Attempting to allocate 1.5G.")

        monkeypatch.setattr("tpu_magic.fitting.on_jax.resident_rows._put", full)
        assert device.load(X, Y).arrays() is None


def test_the_backends_own_error_is_known_as_out_of_memory():
    with pytest.raises(Exception) as caught:  # noqa: PT011
        np.asarray(keras.ops.zeros((1 << 25, 1 << 25)))
    assert device_memory.is_out_of_memory(caught.value)
    assert not device_memory.is_out_of_memory(ValueError("shapes differ"))


def train(x, y, **options):
    model = classifier()
    return outcome(model, model.fit(x, y, 12, 2, 0, shuffle=False, **options))


def test_a_table_does_not_share_the_users_memory():
    # A CPU device would share an array that starts at a multiple of 64 bytes.
    memory = np.empty(X.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    aligned = memory[start : start + X.nbytes].view(X.dtype).reshape(X.shape)
    aligned[:] = X
    with on(1):
        expected = train(aligned, Y)
        aligned[:] = 0
        assert_close(train(X, Y), expected)


@pytest.mark.jax
def test_folds_train_as_their_copies_do_from_one_table():
    weights = {0: 1.0, 1: 2.0, 2: 0.5}
    with on(1):
        expected = [train(X[rows], Y[rows], class_weight=weights) for rows in FOLDS]
        device_memory.drop_tables()
        folds = [(take_rows(X, rows), take_rows(Y, rows)) for rows in FOLDS]
        assert_close([train(x, y, class_weight=weights) for x, y in folds], expected)
    inputs = [a.shape for a in device_memory.shared_arrays().values() if len(a.shape) == 2]
    assert len(inputs) == 1
    assert inputs[0][0] >= len(X)


@pytest.mark.jax
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((29, 10), "float32"),
        ((300, 1), "int32"),
        ((9, 5, 13), "uint8"),
        ((9, 130), "bool"),
        ((9, 3), "int16"),
        ((3, 9000), "float32"),
    ],
)
def test_rows_come_out_of_a_tpus_layout_bit_for_bit(shape, dtype, monkeypatch):
    import jax

    from tpu_magic.fitting.on_jax import layout

    monkeypatch.setattr(layout, "PACK_ABOVE_BYTES", 0)
    random = np.random.default_rng(0)
    array = random.normal(0, 100, shape).round().astype("int64").astype(dtype)
    if dtype == "float32":
        array[0, :3] = np.nan, -0.0, -np.inf
    column = layout.column_for(shape, array.dtype, on_tpu=True)
    assert column.stored.shape[-1] % 128 == 0
    rows = np.stack([random.permutation(len(array)) for _ in range(2)]).astype("int32")
    batches = jax.jit(jax.vmap(column.gather, (None, 0)))(column.pack(array), rows)
    assert (batches.shape, batches.dtype) == (array[rows].shape, array.dtype)
    assert np.asarray(batches).tobytes() == array[rows].tobytes()


@pytest.mark.jax
def test_a_lack_of_memory_that_shows_only_on_waiting_ends_in_streaming(monkeypatch):
    import jax

    class Failed:
        """A result as an accelerator returns it, before it finds that it cannot compute it."""

        def block_until_ready(self, *_, **__):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

        __array__ = block_until_ready

    def short_of_memory(program, *arguments):
        results = call(program, *arguments)
        is_resident = any(arguments[3][0] is table.arrays for table in tables())
        return (
            (jax.tree.map(lambda _: Failed(), results[0]), *results[1:]) if is_resident else results
        )

    def tables():
        return process_state()["resident tables"].values()

    call = jax.stages.Compiled.__call__
    expected = train(X[:48], Y[:48])
    monkeypatch.setattr(jax.stages.Compiled, "__call__", short_of_memory)
    with on(1):
        assert_close(train(X[:48], Y[:48]), expected)


@pytest.mark.jax
@pytest.mark.once
def test_a_heavy_step_compiles_one_program_that_a_cpu_calls_for_each_batch(monkeypatch):
    from tpu_magic.fitting.on_jax import compiler, on_cpu

    strides, compiled = set(), compiler.Compiler.request

    def noting(self, program, *rest):
        strides.add(program.stride)
        return compiled(self, program, *rest)

    expected = train(X[:48], Y[:48])
    monkeypatch.setattr(compiler.Compiler, "request", noting)
    with on(1):
        train(X[:48], Y[:48])
        assert max(strides) > 1
        strides.clear()
        monkeypatch.setattr(on_cpu, "_LARGEST_IN_A_LOOP", 10)
        assert_close(train(X[:48], Y[:48]), expected)
    assert strides == {1}
