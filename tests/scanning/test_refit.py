"""`refit`: the winner on all rows equals a `fit` by hand, and nothing is decided by its scores."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint, ReduceLROnPlateau
from scipy import sparse
from support.scans import Calls, X, Y, linear_model, noticing, quick_scan

import tpu_magic
from tpu_magic import TpuMagicError
from tpu_magic.evaluation.progress import saving

pytestmark = pytest.mark.usefixtures("runtime")
X, Y = X[:36], Y[:36]  # Each split is whole batches on three devices.
RATES = {"rate": [0.01, 0.2]}
ONE_BATCH = {"batch_size": 36, "verbose": 0}  # So the order of the rows does not matter.


def network(rate, frozen=False):
    start = keras.initializers.Constant(0.1)
    base = keras.layers.Dense(3, kernel_initializer="identity", trainable=not frozen)
    net = keras.Sequential(
        [keras.Input((3,)), base, keras.layers.Dense(1, kernel_initializer=start)]
    )
    net.compile(keras.optimizers.SGD(rate), "mse")
    return net


def best_at(*epochs):
    """Makes a fold's `val_loss` lowest at its epoch. In the refit it is lowest at the first."""
    trial = tpu_magic.trial()
    best = 1 if "refit" in trial.folder.name else epochs[trial.fold]

    class Scores(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["val_loss"] = (
                abs(epoch + 1 - best)
                + 1
                - float(keras.ops.convert_to_numpy(self.model.optimizer.learning_rate))
            )

    return Scores()


def by_hand(*fits, rate=0.2, frozen=False):
    net = network(rate, frozen)
    for rates in fits:
        schedule = keras.callbacks.LearningRateScheduler(lambda epoch, rates=rates: rates[epoch])
        net.fit(X, Y, epochs=len(rates), callbacks=[schedule], **ONE_BATCH)
        net.trainable = True
        net.compile(keras.optimizers.SGD(rate), "mse")
    return net


def assert_same(model, expected):
    for own, theirs in zip(model.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(own, theirs, rtol=1e-4, atol=1e-5)


def stopping_early(x_train, y_train, x_val, y_val, params):
    net = network(params["rate"])
    callbacks = [best_at(3, 7, 4), EarlyStopping(patience=1, restore_best_weights=True)]
    options = {"validation_data": (x_val, y_val), "callbacks": callbacks, **ONE_BATCH}
    return net.fit(x_train, y_train, epochs=9, **options), net


@pytest.mark.parametrize(
    ("options", "epochs"),
    [
        ({"x": X, "y": Y, "cv": 3}, 4),
        ({"x": X, "y": Y, "val_split": 0.25}, 3),
        ({"x": X[:24], "y": Y[:24], "x_val": X[24:], "y_val": Y[24:]}, 3),
    ],
    ids=["folds", "a hold-out", "own rows"],
)
def test_it_equals_a_fit_by_hand_for_the_median_of_the_kept_epochs(options, epochs):
    result = quick_scan(stopping_early, RATES, refit=True, keep_models=1, **options)
    assert len(result.data) == 2
    for shown in result, tpu_magic.load("quick"):
        assert_same(shown.best_model(), by_hand([0.2] * epochs))
        assert "trained again on all rows" in " ".join(repr(shown).split())
    assert not np.allclose(result.load_model(1)(X), result.best_model()(X))


def two_fits(x_train, y_train, x_val, y_val, params):
    net, best = network(params["rate"], frozen=True), tpu_magic.trial().folder / "best.weights.h5"
    options = {"validation_data": (x_val, y_val), **ONE_BATCH}
    saver = ModelCheckpoint(best, save_best_only=True, save_weights_only=True)
    net.fit(x_train, y_train, epochs=4, callbacks=[best_at(2), saver], **options)
    net.load_weights(best)
    net.trainable = True
    net.compile(keras.optimizers.SGD(params["rate"]), "mse")
    slower = ReduceLROnPlateau(factor=0.5, patience=1)
    return net.fit(
        x_train, y_train, epochs=5, callbacks=[best_at(3), slower, FAULT], **options
    ), net


class Fault(keras.callbacks.Callback):
    """Interrupts the refit's second `fit`, where a file asks for that."""

    def on_epoch_begin(self, epoch, logs=None):
        wish = tpu_magic.trial().folder.parents[3] / "interrupt"
        if epoch == 3 and "refit" in tpu_magic.trial().folder.name and wish.exists():
            wish.unlink()
            raise KeyboardInterrupt


FAULT = Fault()


def test_two_fits_on_a_frozen_base_follow_the_winner_s_rates_also_after_a_kill(
    monkeypatch, tmp_path
):
    monkeypatch.setattr(saving, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(saving, "LARGEST_SHARE_OF_TIME", 1e9)
    (tmp_path / "interrupt").touch()
    options = {"params": {"rate": [0.2]}, "x": X, "y": Y, "val_split": 0.25, "refit": True}
    with pytest.raises(KeyboardInterrupt):
        quick_scan(two_fits, **options)
    result, said = noticing(two_fits, **options)
    assert "goes on after epoch 3" in said
    assert_same(result.best_model(), by_hand([0.2] * 2, [0.2] * 4 + [0.1], frozen=True))


@pytest.mark.once
@pytest.mark.parametrize("keep", ["last", "best"])
def test_the_function_s_own_stopping_and_validation_split_decide_nothing(keep):
    def model(x_train, y_train, x_val, y_val, params):
        net, seen = network(0.2), []

        def stop(epoch, logs):
            if seen and logs["val_loss"] > seen[-1][0]:
                net.set_weights(seen[-1][1])
                net.stop_training = True
            else:
                seen.append((logs["val_loss"], net.get_weights()))

        callbacks = [best_at(3), LambdaCallback(on_epoch_end=stop)][: 2 if keep == "last" else 1]
        options = {"validation_split": 0.2, "callbacks": callbacks, **ONE_BATCH}
        return net.fit(x_train, y_train, epochs=6, **options), net

    result = quick_scan(model, {"a": [1]}, X, Y, refit=True, keep=keep)
    assert result.data["val_loss"][0] == pytest.approx(0.8)  # That of the third epoch.
    assert_same(result.best_model(), by_hand([0.2] * 3))


def averaging(callback):
    def model(x_train, y_train, x_val, y_val, params, epochs=6):
        net = network(0.2)
        net.compile(keras.optimizers.SGD(0.2, use_ema=True, ema_momentum=0.7), "mse")
        options = {"validation_data": (x_val, y_val), "callbacks": callback(), **ONE_BATCH}
        return net.fit(x_train, y_train, epochs=epochs, **options), net

    return model


def test_averaged_weights_end_as_they_did_in_the_search():
    options = {"params": {"a": [1]}, "x": X, "y": Y, "val_split": 0.25, "refit": True}
    swapping = averaging(lambda: [keras.callbacks.SwapEMAWeights()])
    assert_same(quick_scan(swapping, **options).best_model(), swapping(X, Y, X, Y, {})[1])
    # It restores the weights of an epoch, which are not the averages.
    stopping = averaging(lambda: [best_at(3), EarlyStopping(patience=2, restore_best_weights=True)])
    assert_same(quick_scan(stopping, name="stop", **options).best_model(), by_hand([0.2] * 3))


def looping(score):
    """The held-out rows have other targets, so they soon turn worse. In the refit they do not."""

    def model(x_train, y_train, x_val, y_val, params):
        net, best = network(0.05), np.inf
        for _ in range(6):
            net.fit(x_train, y_train, **ONE_BATCH)
            if (loss := score(net, x_val, y_val)) > best:
                break
            best = loss
        return {"val_loss": loss, "model": net}

    return model


UNLIKE = {"x": X[:6], "y": -Y[:6], "x_val": X[6:], "y_val": Y[6:], "refit": True}


@pytest.mark.once
def test_a_loop_of_the_functions_own_hears_the_winners_scores():
    result = quick_scan(looping(lambda net, *rows: net.evaluate(*rows)), {"a": [1]}, **UNLIKE)
    expected = network(0.05)
    expected.fit(X, np.vstack([-Y[:6], Y[6:]]), epochs=2, **ONE_BATCH)
    assert_same(result.best_model(), expected)


def on_the_notebooks_rows(x_train, y_train, x_val, y_val, params):
    net = network(0.05)
    return net.fit(X[:6], -Y[:6], validation_data=(x_val, y_val), **ONE_BATCH), net


@pytest.mark.once
@pytest.mark.parametrize(
    ("model", "cure"),
    [
        (looping(lambda net, x, y: np.mean((net.predict(x) - y) ** 2)), "Decide by `evaluate`"),
        (on_the_notebooks_rows, "own `x_train`"),
    ],
)
def test_a_refit_that_is_not_the_winner_on_all_rows_is_refused(model, cure):
    result, _ = noticing(model, {"a": [1]}, **UNLIKE)
    with pytest.raises(TpuMagicError, match=cure):
        result.best_model()
    assert result.load_model(0).built


@pytest.mark.once
def test_a_refit_that_diverges_is_not_covered_up_by_the_winners_scores():
    def model(x_train, y_train, x_val, y_val, params):
        net = network(np.inf if len(x_train) == len(X) else 0.1)
        return net.fit(x_train, y_train, validation_data=(x_val, y_val), **ONE_BATCH), net

    with pytest.raises(TpuMagicError, match="NaN"):
        noticing(model, {"a": [1]}, **UNLIKE)[0].best_model()


class Saving(Calls):
    __slots__ = ()

    def __call__(self, *arguments):
        super().__call__(*arguments)
        net = linear_model()
        net.layers[0].bias.assign([10 * arguments[4]["a"] + (arguments[0].shape[0] == 40)])
        return {"val_loss": [arguments[4]["a"]]}, net


def bias(result):
    return result.best_model().get_weights()[1].item()


@pytest.mark.once
class TestStoring:
    def test_it_is_added_reused_and_made_again_for_a_new_winner(self):
        calls = Saving()
        assert bias(quick_scan(calls, {"a": [2, 3]})) == 20
        for _ in range(2):
            result = quick_scan(calls, {"a": [2, 3]}, refit=True)
            assert (bias(result), len(calls.params), len(result.folds)) == (21, 3, 2)
        outdated = quick_scan(calls, {"a": [1, 2, 3]})
        assert bias(outdated) == 10
        assert "changed since the refit" in " ".join(repr(outdated).split())
        result = quick_scan(calls, {"a": [1, 2, 3]}, refit=True, keep_models=1)
        assert (bias(result), len(list(result.path.glob("models/*")))) == (11, 2)

    def test_a_failure_is_shown_and_the_results_stand(self):
        calls = Saving()
        calls.faults = {2: MemoryError("too many rows")}
        result, said = noticing(calls, {"a": [2]}, refit=True)
        assert "The refit failed" in said
        assert "too many rows" in said
        assert "too many rows" in " ".join(repr(tpu_magic.load("quick")).split())
        with pytest.raises(TpuMagicError, match="too many rows"):
            result.best_model()
        assert bias(quick_scan(calls, {"a": [2]}, refit=True)) == 21

    def test_it_counts_in_the_time_limit(self):
        quick_scan(Saving(), {"a": [2]})
        result, said = noticing(Saving(), {"a": [2]}, refit=True, time_limit="2020-01-01 00:00")
        assert (bias(result), "no time for `refit`" in said) == (20, True)

    def test_frames_sparse_rows_and_nests_are_joined(self):
        def nest(rows):
            return {"frame": pd.DataFrame({"n": rows}), "sparse": sparse.csr_matrix(rows[:, None])}

        calls, rows = Calls(), np.arange(6)
        quick_scan(
            calls,
            {"a": [1]},
            nest(rows[:4]),
            rows[:4],
            x_val=nest(rows[4:]),
            y_val=rows[4:],
            refit=True,
        )
        x, y, _, y_val = calls.data[-1]
        assert (
            x["frame"]["n"].tolist()
            == x["sparse"].toarray()[:, 0].tolist()
            == y.tolist()
            == [*rows]
        )
        assert y_val.tolist() == [4, 5]

    @pytest.mark.parametrize(
        "x_val", [X[:, :2], pd.DataFrame(X), [X, X]], ids=["narrow", "frame", "two"]
    )
    def test_data_that_cannot_be_joined_is_refused_before_any_trial(self, x_val):
        calls = Calls()
        with pytest.raises(TpuMagicError, match="cannot be joined"):
            quick_scan(calls, x=X, y=Y, x_val=x_val, y_val=Y, refit=True)
        assert not calls.params
