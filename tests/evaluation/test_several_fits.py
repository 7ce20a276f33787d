"""A model function with several `fit` calls, or one that changes the weights after its last."""

import keras
import numpy as np
import optuna
import pytest
from support.scans import X, Y, linear_model, noticing, quick_scan

import tpu_magic
from tpu_magic import storage

pytestmark = pytest.mark.usefixtures("runtime")
VALIDATION = {"x_val": X[:13], "y_val": Y[:13], "seed": 0}
ONE = {"a": [1]}


def fit(model, epochs, **options):
    options = {"validation_data": (X[:13], Y[:13]), "batch_size": 40, "verbose": 0, **options}
    return model.fit(X, Y, epochs=epochs, **options)


def validation_loss(model):
    return float(np.mean((keras.ops.convert_to_numpy(model(X[:13])) - Y[:13]) ** 2))


def only_record(result):
    (trial,) = storage.read_run(result.path).trials.values()
    return trial


def three_phases(*call):
    """The second does harm, and the third mends a little of it."""
    model = linear_model()
    for rate, epochs in (0.1, 3), (-0.1, 2), (0.01, 1):
        model.optimizer.learning_rate = rate
        history = fit(model, epochs)
    history.history["after_fit"] = [validation_loss(model)]
    return history, model


def test_further_fits_continue_the_history_and_the_best_epoch_spans_them():
    last = quick_scan(three_phases, ONE, **VALIDATION)
    best = quick_scan(three_phases, ONE, keep="best", **VALIDATION)
    curve = last.round_history[0]["val_loss"]
    assert best.round_history[0]["val_loss"] == curve  # Keeping the best steers no training.
    assert (len(curve), np.argmin(curve)) == (6, 2)
    for result, score in (last, curve[5]), (best, curve[2]):
        row = result.data.loc[0]
        assert (row["round_epochs"], row["val_loss"]) == (6, score)
        assert row["after_fit"] == pytest.approx(score, 1e-4)
        assert validation_loss(result.best_model()) == pytest.approx(score, 1e-4)


@pytest.mark.once
def test_a_history_that_the_function_joined_is_not_joined_again():
    def model(*call):
        net = linear_model()
        first, second = fit(net, 2).history, fit(net, 1).history
        return {name: first[name] + second[name] for name in first}, net

    result, said = noticing(model, ONE, **VALIDATION)
    assert (len(result.round_history[0]["loss"]), said) == (3, "")


@pytest.mark.once
@pytest.mark.parametrize("returns", ["the first history", "its own choice"])
def test_the_row_is_that_of_the_last_fit_unless_the_function_chose_a_score(returns):
    def model(*call):
        net = linear_model()
        first, _ = fit(net, 1).history, fit(net, 1)
        return first if returns == "the first history" else {"val_loss": first["val_loss"]}, net

    result = quick_scan(model, ONE, **VALIDATION)
    describes = result.data["val_loss"][0] == pytest.approx(
        validation_loss(result.best_model()), 1e-4
    )
    assert describes == (returns == "the first history")


@pytest.mark.once
def test_a_model_that_a_callback_fits_is_no_part_of_the_trial():
    def model(*call):
        probe = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: fit(linear_model(), 1))
        return fit(linear_model(), 2, callbacks=[probe]), None

    result, said = noticing(model, ONE, **VALIDATION)
    assert (only_record(result).epochs, only_record(result).curves, said) == (2, [], "")


@pytest.mark.once
def test_a_loop_of_single_epochs_is_pruned():
    def model(*call):
        net = linear_model()
        return [fit(net, 1) for _ in range(9)][-1], net

    pruner = optuna.pruners.ThresholdPruner(upper=1e-9, n_warmup_steps=2)
    trial = only_record(quick_scan(model, ONE, prune=pruner, **VALIDATION))
    assert (trial.status, trial.epochs) == ("pruned", 2)
    assert trial.metrics["val_loss"] == trial.history["val_loss"][1]


def looping(returns, starts):
    def model(*call):
        folds = [(X[start : start + 5], Y[start : start + 5]) for start in starts]
        histories = [fit(linear_model(), 2, validation_data=fold).history for fold in folds]
        scores = [history["val_loss"][-1] for history in histories]
        own = {"last": {}, "list": {"val_loss": scores}, "mean": {"val_loss": [np.mean(scores)]}}
        return histories[-1] | own[returns], None

    return model


@pytest.mark.once
@pytest.mark.parametrize("returns", ["last", "list"])
def test_a_ranking_by_one_fold_of_the_functions_own_is_refused(returns):
    with pytest.raises(tpu_magic.TpuMagicError, match="`cv=5`"):
        quick_scan(looping(returns, [0, 5, 10]), ONE, **VALIDATION)


@pytest.mark.once
@pytest.mark.parametrize(("returns", "starts"), [("mean", [0, 5, 10]), ("last", [0, 0, 0])])
def test_a_mean_of_folds_or_a_restart_on_the_same_rows_keeps_a_curve_each(returns, starts):
    result, said = noticing(looping(returns, starts), ONE, **VALIDATION)
    assert ([len(curve["val_loss"]) for curve in only_record(result).curves], said) == ([2] * 3, "")


@pytest.mark.once
def test_a_score_that_the_function_chose_is_left_alone_even_if_it_is_the_last_epochs():
    def model(*call):
        stop = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
        history = fit(net := linear_model(-0.1), 3, callbacks=[stop]).history
        return {"history": history, "val_loss": history["val_loss"][-1], "model": net}

    result = quick_scan(model, ONE, **VALIDATION)
    row, history = result.data.loc[0], result.round_history[0]
    assert (row["val_loss"], row["val_mae"]) == (history["val_loss"][2], history["val_mae"][0])


@pytest.mark.once
def test_the_row_of_a_quantized_model_is_its_own():
    def model(*call):
        history = fit(net := linear_model(0.1, keras.layers.Dense(4)), 30)
        net.quantize("int4")
        return history, net

    result = quick_scan(model, ONE, **VALIDATION)
    score = result.data["val_loss"][0]
    assert score == pytest.approx(validation_loss(result.best_model()), 1e-3)
    assert score != pytest.approx(result.round_history[0]["val_loss"][-1], 0.01)


@pytest.mark.once
def test_pretraining_another_model_is_no_loop_over_folds():
    def model(*call):
        fit(linear_model(0.05, keras.layers.Dense(2)), 1)
        return fit(net := linear_model(), 2), net

    result, said = noticing(model, ONE, **VALIDATION)
    assert (result.data["round_epochs"][0], said) == (2, "")


def test_the_row_of_averaged_weights_is_their_own():
    def model(*call):
        net = linear_model()
        net.compile(keras.optimizers.SGD(0.2, use_ema=True), "mse")
        return fit(net, 5), net

    result = quick_scan(model, ONE, **VALIDATION)
    score = result.data["val_loss"][0]
    assert validation_loss(result.best_model()) == pytest.approx(score, 1e-4)
    assert score > 2 * result.round_history[0]["val_loss"][-1]


def test_the_row_follows_a_checkpoint_that_the_function_loads():
    def model(*call):
        net, path = linear_model(), tpu_magic.trial().folder / "best.weights.h5"
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 if epoch < 2 else -0.1),
            keras.callbacks.ModelCheckpoint(path, save_best_only=True, save_weights_only=True),
        ]
        history = fit(net, 4, callbacks=callbacks)
        net.load_weights(path)
        return history, net

    result = quick_scan(model, ONE, **VALIDATION)
    assert result.data["val_loss"][0] == result.round_history[0]["val_loss"][1]
    assert validation_loss(result.best_model()) == pytest.approx(result.data["val_loss"][0], 1e-4)


def with_an_idle_head():
    inputs = keras.Input((3,))
    net = keras.Model(inputs, linear_model()(inputs))
    net.idle = keras.layers.Dense(1)
    net.idle.build((1, 3))
    return net


def with_only_statistics():
    """Of its weights, only those that are not trainable change."""
    net = linear_model(
        0.0, keras.layers.BatchNormalization(momentum=0.5, center=False, scale=False)
    )
    net.layers[-1].trainable = False
    return net


def with_lora():
    """Saving merges its adapters into the kernel."""
    net = linear_model()
    net.layers[0].enable_lora(1)
    return net


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:.*(trainable weights|Gradients)")
@pytest.mark.parametrize(
    ("make", "returned"),
    [
        (with_an_idle_head, lambda net: net),
        (with_only_statistics, lambda net: net),
        (with_lora, lambda net: net),
        (linear_model, lambda net: keras.Sequential([keras.Input((3,)), net, spare_layer()])),
    ],
)
def test_the_row_follows_a_checkpoint_whichever_weights_changed(make, returned):
    def model(*call):
        net, folder = make(), tpu_magic.trial().folder
        net.compile(keras.optimizers.SGD(0.2), "mse")
        saver = keras.callbacks.ModelCheckpoint(
            folder / "{epoch}.weights.h5", save_weights_only=True
        )
        history = fit(net, 4, callbacks=[saver])
        net.load_weights(folder / "2.weights.h5")
        return history, returned(net)

    result, said = noticing(model, ONE, **VALIDATION)
    row, history = result.data.loc[0], result.round_history[0]
    assert history["val_loss"][1] != pytest.approx(history["val_loss"][3], 1e-3)
    assert row["val_loss"] == pytest.approx(history["val_loss"][1], 1e-5)
    assert (row["loss"], said) == (history["loss"][1], "")


def spare_layer():
    return keras.layers.Dense(1, kernel_initializer="ones")


class Shrinking(keras.callbacks.Callback):
    def on_train_end(self, logs=None):
        shrink(self.model)


def shrink(model):
    model.set_weights([weight / 2 for weight in model.get_weights()])


@pytest.mark.parametrize("by", ["the function", "a callback"])
def test_weights_of_no_epoch_are_validated(by):
    def model(*call):
        history = fit(net := linear_model(0.3), 3, callbacks=[Shrinking()] * (by == "a callback"))
        if by == "the function":
            shrink(net)
        return history, net

    result = quick_scan(model, ONE, **VALIDATION)
    score = result.data["val_loss"][0]
    assert score == pytest.approx(validation_loss(result.best_model()), 1e-4)
    assert score > 2 * result.round_history[0]["val_loss"][-1]


@pytest.mark.once
def test_a_best_epoch_that_a_callback_altered_after_its_validation_is_validated():
    def model(*call):
        net = linear_model(0.3)
        alter = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: shrink(net))
        return fit(net, 2, callbacks=[alter]), net

    result = quick_scan(model, ONE, keep="best", **VALIDATION)
    assert result.data["val_loss"][0] == pytest.approx(validation_loss(result.best_model()), 1e-4)


@pytest.mark.once
def test_weights_of_no_epoch_that_cannot_be_validated_are_refused():
    def model(*call):
        history = fit(net := linear_model(), 1)
        return history, keras.Sequential.from_config(net.get_config())  # It is not compiled.

    with pytest.raises(tpu_magic.TpuMagicError, match="Score the model in the function"):
        quick_scan(model, ONE, **VALIDATION)


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="From Keras 3.16")
def test_averaged_weights_inside_several_optimizers_are_validated():
    def model(*call):
        net, averaging = linear_model(), keras.optimizers.SGD(0.2, use_ema=True)
        net.compile(
            keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(averaging)), "mse"
        )
        return fit(net, 5, callbacks=[keras.callbacks.LambdaCallback()]), net

    result = quick_scan(model, ONE, **VALIDATION)
    assert result.data["val_loss"][0] == pytest.approx(validation_loss(result.best_model()), 1e-4)


@pytest.mark.once
def test_a_metric_with_a_value_for_each_class_can_rank():
    labels = np.eye(2, dtype="float32")[(Y[:, 0] > 0).astype(int)]

    def model(x_train, y_train, x_val, y_val, params):
        net = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "softmax")])
        net.compile("sgd", "categorical_crossentropy", metrics=[keras.metrics.F1Score()])
        return net.fit(x_train, y_train, validation_data=(x_val, y_val), verbose=0), net

    result = quick_scan(model, ONE, y=labels, x_val=X, y_val=labels, metric="val_f1_score")
    per_class = keras.metrics.F1Score()(labels, result.best_model()(X))
    row = result.data.loc[0, ["val_f1_score_0", "val_f1_score_1", "val_f1_score"]]
    assert row.tolist() == pytest.approx([*np.array(per_class), np.mean(np.array(per_class))])


@pytest.mark.once
def test_weights_of_an_epoch_that_was_not_validated_are_validated():
    def model(*call):
        return fit(net := linear_model(), 3, validation_freq=2), net

    result = quick_scan(model, ONE, **VALIDATION)
    assert result.data["val_loss"][0] == pytest.approx(validation_loss(result.best_model()), 1e-4)
