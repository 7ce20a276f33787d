"""A run stores frozen weights once, and gives back each model as it was trained."""

import os
from unittest import mock

import keras
import numpy as np
import pytest
import talos
from support.scans import X, noticing, quick_scan, snapshot

import tpu_magic
from tpu_magic import TpuMagicError, storage
from tpu_magic.data import weights
from tpu_magic.storage import model_files

pytestmark = pytest.mark.usefixtures("runtime")
WIDTH = 256  # The base's large kernel has 262 kB.


@pytest.fixture(autouse=True)
def _small_bases_are_shared(monkeypatch):
    monkeypatch.setattr(model_files, "_WORTH_SHARING_BYTES", 100_000)


def frozen_base(seed=0, dtype=None):
    chance = np.random.default_rng(seed)
    layers = [keras.layers.Dense(WIDTH, kernel_initializer="zeros", dtype=dtype) for _ in range(2)]
    base = keras.Sequential([keras.Input((3,)), *layers])
    base.set_weights([chance.normal(size=weight.shape) / 16 for weight in base.weights])
    base.trainable = False
    return base


def with_head(base, level):
    model = keras.Sequential([keras.Input((3,)), base, keras.layers.Dense(1)])
    model.layers[1].set_weights([np.full((WIDTH, 1), level), np.zeros(1)])
    model.compile("adam", "mse")
    return model


def heads(x_train, y_train, x_val, y_val, params):
    print("trained", params["a"])
    return {"val_loss": [params["a"]]}, with_head(frozen_base(params.get("seed", 0)), params["a"])


def outputs(model):
    return keras.ops.convert_to_numpy(model(X))


def files(result):
    names = (path.name for path in result.path.glob("models/*"))
    return sorted("frozen" if name.startswith("frozen-") else name for name in names)


def test_trials_share_one_copy_and_the_winner_is_a_plain_file_too():
    result = quick_scan(heads, {"a": [2, 1, 3]}, together=1)
    assert files(result) == ["0.trained.zip", "1.keras", "1.trained.zip", "2.trained.zip", "frozen"]
    assert (result.path / "models/0.trained.zip").stat().st_size < 40_000
    unit = outputs(with_head(frozen_base(), 1))
    stored = tpu_magic.load(result.path)
    for level, model in enumerate(stored.best_models(3), start=1):
        np.testing.assert_allclose(outputs(model), level * unit, atol=1e-4)
    np.testing.assert_allclose(outputs(stored.ensemble(3)), 2 * unit, atol=1e-4)
    plain = keras.saving.load_model(result.path / "models/1.keras")
    np.testing.assert_array_equal(outputs(plain), unit)
    best = talos.Restore(talos.Deploy(stored, "deployed", "val_loss").path).model
    np.testing.assert_allclose(outputs(best), unit, atol=1e-4)

    widened = quick_scan(heads, {"a": [2, 1, 3, 0.5]}, keep_models=2)
    assert files(widened) == ["1.trained.zip", "3.keras", "3.trained.zip", "frozen"]


@pytest.mark.once
def test_frozen_weights_go_with_the_last_model_that_has_them():
    points = [{"a": [a], "seed": [seed]} for a, seed in [(2, 0), (3, 1), (1, 1)]]
    result = quick_scan(heads, points, keep_models=1, together=1)
    assert files(result) == ["2.keras", "2.trained.zip", "frozen"]
    np.testing.assert_array_equal(
        outputs(result.best_model()), outputs(with_head(frozen_base(1), 1))
    )


@pytest.mark.jax
def test_a_base_of_the_notebook_is_read_once(monkeypatch):
    base, digest, sizes = frozen_base(), weights._digest, []
    monkeypatch.setattr(weights, "_digest", lambda array: sizes.append(array.size) or digest(array))

    def function(x_train, y_train, x_val, y_val, params):
        return {"val_loss": [params["a"]]}, with_head(base, params["a"])

    quick_scan(function, {"a": [1, 2, 3]})
    assert sizes.count(WIDTH * WIDTH) == 1


@pytest.mark.once
@pytest.mark.parametrize("fault", ["missing", "cut", "changed"])
def test_lost_frozen_weights_are_named_and_their_trials_train_again(fault, capsys):
    points = [{"a": [a], "seed": [seed]} for a, seed in [(1, 0), (2, 1), (3, 0)]]
    result = quick_scan(heads, points, together=1)
    (evaluation,) = storage.read_run(result.path).trials[0].evaluations
    pack = result.path / "models" / evaluation.model_parts[1]
    content = pack.read_bytes()
    pack.unlink()
    if fault != "missing":
        pack.write_bytes(content[:99_000] + (b"?" * 4 + content[99_004:]) * (fault == "changed"))
    with pytest.raises(TpuMagicError, match=f"{pack.name} (is missing|may be damaged)"):
        result.best_model()
    capsys.readouterr()
    result, said = noticing(heads, points, together=1)
    assert "2 stored trials will be trained again" in said
    assert "trained 2" not in capsys.readouterr().out
    np.testing.assert_array_equal(
        outputs(result.best_model()), outputs(with_head(frozen_base(), 1))
    )
    assert len(files(result)) == 6


@pytest.mark.once
def test_a_changed_number_in_a_trials_own_weights_is_noticed():
    result = quick_scan(heads, {"a": [1.5]})
    path, (old, new) = result.path / "models/0.trained.zip", np.float32([[1.5] * 9, [2.5] * 9])
    path.write_bytes(path.read_bytes().replace(old.tobytes(), new.tobytes(), 1))
    with pytest.raises(TpuMagicError, match=r"0\.trained\.zip may be damaged"):
        result.best_model()


@pytest.mark.once
@pytest.mark.parametrize("writes", range(7))
def test_a_scan_that_dies_at_any_write_loses_nothing_and_leaves_nothing(writes):
    class Killed(BaseException):
        pass

    options = {"params": {"a": [2, 1]}, "keep_models": 1, "together": 1}
    sync, left = os.fsync, {}

    def dying(descriptor):
        nonlocal writes
        sync(descriptor)
        (run,) = storage.runs_of(storage.experiment_folder(".", "quick")) or [None]
        if run and (run / "models").exists():
            writes -= 1
            if writes == -1:
                left.update({p: it for p, it in snapshot(run).items() if p.suffix != ".lock"})
                raise Killed

    with mock.patch("os.fsync", dying), pytest.raises(Killed):
        quick_scan(heads, **options)
    for path, content in left.items():  # A real kill gives nothing the time to clean up.
        path.write_bytes(content)
    result = quick_scan(heads, **options)
    number = storage.read_run(result.path).trials[1].evaluations[0].model.removesuffix(".keras")
    assert files(result) == [f"{number}.keras", f"{number}.trained.zip", "frozen"]
    np.testing.assert_array_equal(
        outputs(result.best_model()), outputs(with_head(frozen_base(), 1))
    )


@pytest.mark.once
def test_only_files_of_ours_that_no_record_names_are_removed():
    result = quick_scan(heads, {"a": [1]})
    for name in "7.keras", "mine.keras":
        (result.path / "models" / name).write_bytes(b"model")
    names = files(quick_scan(heads, {"a": [1]}))
    assert ("mine.keras" in names, "7.keras" in names) == (True, False)


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int8"])
def test_adapters_come_back_apart_from_their_kernels(kind):
    trained = []

    def function(x_train, y_train, x_val, y_val, params):
        base = frozen_base(dtype="bfloat16" if kind == "bfloat16" else None)
        adapted = base.layers[1]
        if kind == "int8":
            adapted.quantize("int8")
        base.trainable, base.layers[0].trainable = True, False
        adapted.enable_lora(2, lora_alpha=6)
        adapted.lora_kernel_b.assign(np.full((2, WIDTH), 0.25))
        model = with_head(base, 0.1)
        model.optimizer.build(model.trainable_weights)
        model.optimizer.iterations.assign(5)
        trained.append(model)
        return {"val_loss": [1.0]}, model

    result, said = noticing(function, {"a": [1]})
    best = tpu_magic.load(result.path).best_model()
    for got, wanted in zip(best.weights, trained[-1].weights, strict=True):
        assert (got.trainable, got.dtype) == (wanted.trainable, wanted.dtype)
        np.testing.assert_array_equal(got.numpy(), wanted.numpy())
    assert best.optimizer.iterations.numpy() == 5
    assert ("no plain `.keras` file" in said) == (kind == "int8")
    if kind != "int8":
        trained[-1].save("by-keras.keras")
        ours, theirs = map(
            keras.saving.load_model, [result.path / "models/0.keras", "by-keras.keras"]
        )
        got, wanted = (model.layers[0].layers[1].kernel for model in (ours, theirs))
        got, wanted = (
            keras.ops.convert_to_numpy(keras.ops.cast(k, "float32")) for k in (got, wanted)
        )
        np.testing.assert_allclose(got, wanted, atol=1e-6 if kind == "float32" else 0.02)
