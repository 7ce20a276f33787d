"""Real Keras trials: the score describes the model that you get."""

import gc
import weakref

import keras
import numpy as np
import pytest
import talos
from support.scans import X, Y, linear_model, noticing, quick_scan, regression, snapshot

import tpu_magic
from tpu_magic import TpuMagicError, storage
from tpu_magic.evaluation import garbage
from tpu_magic.fitting import device_memory

pytestmark = pytest.mark.usefixtures("runtime")
VALIDATION = {"x_val": X[:13], "y_val": Y[:13], "seed": 0}


def validation_loss(model):
    return float(np.mean((keras.ops.convert_to_numpy(model(X[:13])) - Y[:13]) ** 2))


def records(result):
    return list(storage.read_run(result.path).trials.values())


@pytest.fixture(scope="module")
def scanned(runtime, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scanned")
    return quick_scan(regression, {"rate": [0.01, 1e30, 0.1]}, directory=folder, **VALIDATION)


def test_the_best_model_has_the_best_score(scanned):
    assert scanned.best_params == {"rate": 0.1}
    for result in scanned, tpu_magic.load(scanned.path):
        assert validation_loss(result.best_model()) == pytest.approx(
            result.data["val_loss"][2], 1e-4
        )
    worst = scanned.best_model(metric="val_mae", asc=False)
    assert validation_loss(worst) == pytest.approx(scanned.data["val_loss"][0], 1e-4)


def test_a_diverged_trial_ends_early_and_has_no_score(scanned):
    row = scanned.data.loc[1]
    assert (row["status"], row["round_epochs"]) == ("diverged", 1)
    assert row[["loss", "val_loss", "val_mae"]].isna().all()
    assert not np.isfinite(tpu_magic.load(scanned.path).round_history[1]["val_loss"][0])


def test_talos_commands_accept_the_result(scanned):
    expected = keras.ops.convert_to_numpy(scanned.best_model()(X))
    for result in scanned, tpu_magic.load(scanned.path):
        assert talos.Analyze(result).low("val_loss") == scanned.data["val_loss"][2]
        predicted = talos.Predict(result).predict(X, "val_loss", asc=True)
        np.testing.assert_allclose(predicted, expected, atol=1e-5)
        errors = talos.Evaluate(result).evaluate(X, Y, "continuous", "val_loss", folds=1, asc=True)
        assert errors == pytest.approx([np.abs(expected - Y).mean()], 1e-4)
        restored = talos.Restore(talos.Deploy(result, "deployed", "val_loss", asc=True).path)
        np.testing.assert_allclose(restored.model(X), expected, atol=1e-5)
        assert restored.params == {"rate": [0.01, 1e30, 0.1]}
        assert len(restored.results) == 3


def test_the_result_shows_as_the_explorer(scanned, tmp_path):
    assert scanned.selection.equals(scanned.data)
    assert "val_loss" in repr(scanned)
    tpu_magic.load(scanned.path).to_html(tmp_path / "scan.html")
    assert "diverged" in (tmp_path / "scan.html").read_text()


def test_each_trial_records_its_times_and_its_path(scanned):
    trial = records(scanned)[0]
    assert trial.ordinary_reason is None
    assert 0 < trial.train_seconds <= trial.duration - trial.compile_seconds
    slow = quick_scan(regression, {"rate": [0.01]}, fast=False, **VALIDATION)
    assert "fast=False" in records(slow)[0].ordinary_reason


@pytest.mark.once
def test_a_callback_that_slows_the_trials_is_named():
    def model(x_train, y_train, x_val, y_val, params):
        callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: str(logs))
        return linear_model().fit(X, Y, batch_size=24, callbacks=[callback], verbose=0), None

    _, said = noticing(model, {"a": [1]}, metric="loss")
    assert "slower, because the callback LambdaCallback" in said


@pytest.mark.once
@pytest.mark.parametrize(("streaming_helps", "status"), [(True, "completed"), (False, "failed")])
def test_a_trial_that_runs_out_of_memory_streams_before_it_fails(streaming_helps, status):
    def model(*call):
        trained = regression(*call)
        if call[-1]["rate"] == 0.02 and not (streaming_helps and device_memory.must_stream()):
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return trained

    result = quick_scan(model, {"rate": [0.01, 0.02]}, **VALIDATION)
    assert result.data["status"].tolist() == ["completed", status]
    assert result.data["round_epochs"].tolist() == [4, 4]


def overshooting(x_train, y_train, x_val, y_val, params):
    """Its rate grows until the loss rises again, so the best epoch is not the last."""
    model = linear_model()
    callbacks = [keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 if epoch < 3 else -0.1)]
    if params["stops"]:
        callbacks.append(keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True))
    history = model.fit(
        x_train, y_train, validation_data=(x_val, y_val), epochs=6, callbacks=callbacks, verbose=0
    )
    history.history["own_score"] = [42.0]
    return history, model


@pytest.mark.parametrize(
    ("stops", "keep", "epochs", "kept"),
    [(True, "last", 5, 2), (False, "best", 6, 2), (False, "last", 6, 5)],
)
def test_the_row_holds_the_epoch_whose_weights_were_kept(stops, keep, epochs, kept):
    result = quick_scan(overshooting, {"stops": [stops]}, keep=keep, **VALIDATION)
    row, history = result.data.loc[0], result.round_history[0]
    assert (row["round_epochs"], row["own_score"]) == (epochs, 42)
    assert (row["val_loss"], row["mae"]) == (history["val_loss"][kept], history["mae"][kept])
    assert validation_loss(result.best_model()) == pytest.approx(row["val_loss"], 1e-4)


def test_a_shared_callback_judges_each_trial_by_itself():
    shared = [
        keras.callbacks.EarlyStopping(patience=2),
        keras.callbacks.ReduceLROnPlateau(patience=1),
    ]

    def model(x_train, y_train, x_val, y_val, params):
        net = linear_model(params["rate"])
        history = net.fit(
            x_train, y_train, validation_data=(x_val, y_val), epochs=6, callbacks=shared, verbose=0
        )
        return history, None

    slow = quick_scan(model, {"rate": [0.2, 0.01]}, **VALIDATION).round_history[1]
    assert slow["learning_rate"] == pytest.approx([0.01] * 6)


@pytest.mark.parametrize("fast", [True, False])
def test_pruning_stops_a_real_fit(fast):
    import optuna

    pruner = optuna.pruners.ThresholdPruner(upper=1e-9, n_warmup_steps=2)
    result = quick_scan(regression, {"rate": [0.01]}, prune=pruner, fast=fast, **VALIDATION)
    assert result.data.loc[0, ["status", "round_epochs"]].tolist() == ["pruned", 2]
    assert (records(result)[0].ordinary_reason is None) == fast


def test_a_seed_gives_the_same_scores_again(scanned):
    first = quick_scan(regression, {"rate": [0.01, 0.1]}, name="first", together=1, **VALIDATION)
    again = quick_scan(regression, {"rate": [0.1]}, **VALIDATION)
    assert again.round_history[0] == first.round_history[1]
    for name, series in scanned.round_history[2].items():  # Those may have trained together.
        assert again.round_history[0][name] == pytest.approx(series, rel=1e-5)


def untrained(model):
    return {"val_loss": [1.0]}, model


def test_the_third_trial_has_all_devices_and_the_chosen_policy(runtime):
    seen = []

    def model(x_train, y_train, x_val, y_val, params):
        keras.backend.clear_session(free_memory=False)
        layer = linear_model().layers[0]
        kernel = layer.kernel.value
        copies = kernel.sharding.device_set if runtime.backend == "jax" else kernel.values
        seen.append((len(copies), layer.dtype_policy.name))
        keras.config.set_dtype_policy("float64")
        return untrained(None)

    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        quick_scan(model, {"a": [1, 2, 3]})
        assert keras.config.dtype_policy().name == "mixed_bfloat16"
    finally:
        keras.config.set_dtype_policy("float32")
    assert seen == [(runtime.replicas, "mixed_bfloat16")] * 3


def test_own_layers_and_lambdas_load_after_a_scan_and_need_naming_after_load():
    def with_own_layer(*call):
        class Doubler(keras.layers.Layer):
            def call(self, x):
                return 2 * x

        return untrained(linear_model(0.1, Doubler(), keras.layers.Lambda(lambda x: x + 1)))

    result = quick_scan(with_own_layer, {"a": [1]})
    assert type(result.best_model().layers[0]).__name__ == "Doubler"
    assert talos.Predict(result).predict(X, "val_loss", asc=True).shape == (40, 1)
    loaded = tpu_magic.load("quick")
    with pytest.raises(TpuMagicError, match=r"(?s)Doubler.*custom_objects="):
        loaded.best_model()
    with pytest.raises(TpuMagicError, match="If you trust it"):
        loaded.best_model(custom_objects={"Doubler": type(result.best_model().layers[0])})


@pytest.mark.parametrize(("save_models", "files"), [(False, 0), (True, 1)])
def test_save_weights_and_save_models(save_models, files):
    options = {"save_weights": False, "save_models": save_models}
    result = quick_scan(lambda *call: untrained(linear_model()), {"a": [1]}, **options)
    assert sum(path.suffix == ".keras" for path in snapshot(result.path)) == files
    if not files:
        with pytest.raises(TpuMagicError, match="save_weights=True"):
            result.best_model()


def test_a_model_that_cannot_be_saved_keeps_its_score():
    class Stubborn(keras.layers.Identity):
        def get_config(self):
            raise NotImplementedError("no config")

    result, said = noticing(lambda *call: untrained(linear_model(0.1, Stubborn())), {"a": [1]})
    assert result.best_params == {"a": 1}
    assert "Keras cannot save: no config" in said


def test_a_missing_or_damaged_model_file_is_named():
    result = quick_scan(lambda *call: untrained(linear_model()), {"a": [1]})
    (file,) = result.path.glob("models/*")
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(TpuMagicError, match="may be damaged"):
        result.best_model()
    file.unlink()
    with pytest.raises(TpuMagicError, match=r"0\.keras is missing"):
        result.best_model()


@pytest.mark.parametrize("fails", [False, True])
def test_finished_models_are_freed_without_pythons_own_collections(fails, monkeypatch):
    monkeypatch.setattr(garbage, "_MOST_BYTES", 1)
    models = []

    def model(x_train, y_train, x_val, y_val, params):
        history, trained = regression(x_train, y_train, x_val, y_val, params)
        models.append(weakref.ref(trained))
        if fails and params["rate"] == 0.02:
            raise MemoryError
        return history, trained

    gc.disable()
    try:
        result = quick_scan(model, {"rate": [0.01, 0.02, 0.03]}, **VALIDATION)
        assert len(result.data) == 3
        # A compiled program may keep the one model that it was traced from.
        assert [model() for model in models[1:]] == [None, None]
    finally:
        gc.enable()


@pytest.mark.once
def test_a_base_that_models_share_counts_as_garbage_only_once():
    base, waste = keras.layers.Dense(100, use_bias=False), garbage.Garbage()
    assert [waste.size_of(linear_model(0.1, base)) // 400 for _ in range(2)] == [4, 1]


@pytest.mark.once
def test_a_large_copy_that_a_function_leaves_in_a_cycle_is_freed(monkeypatch):
    monkeypatch.setattr(garbage, "_MOST_GROWTH_BYTES", 32 << 20)
    waste = garbage.Garbage()
    gc.disable()
    try:
        cycle = [np.ones(64 << 20, "uint8")]
        cycle.append(cycle)
        copy = weakref.ref(cycle[0])
        del cycle
        waste.collect_if_worthwhile(0)
        assert copy() is None
    finally:
        gc.enable()


@pytest.mark.jax
def test_what_jax_keeps_for_each_architecture_is_bounded(monkeypatch):
    import jax

    traced = []
    probe = jax.jit(lambda value: traced.append(value))
    monkeypatch.setattr(garbage, "_MOST_ARCHITECTURES", 2)
    monkeypatch.setattr(jax, "clear_caches", probe.clear_cache)  # Spares the other tests' caches.
    waste = garbage.Garbage()
    for units, traces in (1, 1), (1, 1), (2, 2), (3, 2), (4, 3):
        waste.limit_traces([[(3, units)]])
        probe(0)
        assert len(traced) == traces
