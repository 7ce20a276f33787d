"""A trial that is stopped in mid-training ends with the weights and history of an unbroken one."""

import io
import os
import random
import shutil
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace

import keras
import numpy as np
import optuna
import pytest
from support.scans import X, Y, disk_that_holds, linear_model, noticing, quick_scan

import tpu_magic
from tpu_magic import storage
from tpu_magic.evaluation.progress import saving as progress
from tpu_magic.evaluation.progress.saving import NotExact

pytestmark = pytest.mark.usefixtures("runtime")
OPTIONS = {"x_val": X[:13], "y_val": Y[:13], "seed": 0}
ONE = {"a": [1]}


@pytest.fixture
def saving_each_epoch(monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(progress, "LARGEST_SHARE_OF_TIME", np.inf)


class Announce(keras.callbacks.Callback):
    """Prints each epoch as it begins, and is interrupted at the one that the environment names."""

    def __init__(self, name="a"):
        super().__init__()
        self.name = name

    def on_epoch_begin(self, epoch, logs=None):
        if os.environ.get("_INTERRUPT_AT") == f"{self.name}{epoch}":
            raise KeyboardInterrupt
        print(f"epoch:{self.name}{epoch}")


@pytest.fixture
def broken(monkeypatch, capsys, saving_each_epoch):
    """Interrupts a scan and runs it again. Gives the result, notices and epochs trained."""

    def run(model, at, between=lambda: None, **options):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setenv("_INTERRUPT_AT", at)
            quick_scan(model, ONE, **OPTIONS, **options)
        between()
        capsys.readouterr()
        result, said = noticing(model, ONE, **OPTIONS, **options)
        assert not list(result.path.glob("progress/*"))
        words = capsys.readouterr().out.split()
        return result, said, " ".join(word[6:] for word in words if word.startswith("epoch:"))

    return run


def fit(model, epochs, *callbacks, x=X, y=Y, **options):
    options = {"validation_data": (X[:13], Y[:13]), "verbose": 0, **options}
    if y is not None:
        options.setdefault("batch_size", 24)
    return model.fit(x, y, epochs=epochs, callbacks=list(callbacks), **options)


def assert_same(result, unbroken):
    (ours,), (theirs,) = (storage.read_run(r.path).trials.values() for r in (result, unbroken))
    for field in "status", "metrics", "history", "epochs", "curves", "reported":
        assert getattr(ours, field) == getattr(theirs, field)
    weights = (r.best_model().get_weights() for r in (result, unbroken))
    np.testing.assert_equal(*weights)


def with_everything(*call):
    """Two fits, of which the second gets worse, slows down and stops early."""
    folder = tpu_magic.trial().folder
    layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    model = linear_model(0.05, *layers)
    model.compile(keras.optimizers.Adam(0.1), "mse")
    checkpoint = keras.callbacks.ModelCheckpoint(
        folder / "best.weights.h5", save_best_only=True, save_weights_only=True
    )
    first = fit(model, 4, Announce("a"), checkpoint, keras.callbacks.CSVLogger(folder / "log.csv"))
    model.load_weights(checkpoint.filepath)
    model.optimizer.learning_rate = 0.3 + random.random() / 100
    history = fit(
        model,
        30,
        Announce("b"),
        keras.callbacks.ReduceLROnPlateau(patience=2, min_delta=1e3),
        keras.callbacks.EarlyStopping(patience=4, min_delta=1e3, restore_best_weights=True),
        checkpoint,
    )
    history.history["own"] = [sum(first.history["loss"]) + sum(first.epoch) + np.random.rand()]
    return history, model


@pytest.fixture(scope="module")
def unbroken(runtime, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return cache(
        lambda keep: quick_scan(with_everything, ONE, keep=keep, directory=folder / keep, **OPTIONS)
    )


@pytest.mark.parametrize(
    ("at", "keep", "trained"),
    [
        pytest.param("a2", "last", "a2 a3 b0 b1 b2 b3 b4", marks=pytest.mark.once),
        pytest.param("b0", "best", "b0 b1 b2 b3 b4", marks=pytest.mark.once),
        pytest.param("b4", "last", "b4", marks=pytest.mark.once),
        ("b2", "best", "b2 b3 b4"),
    ],
)
def test_it_goes_on_exactly(broken, unbroken, at, keep, trained):
    def lose_the_users_files():
        shutil.rmtree("quick/run-001/trials")

    result, _, epochs = broken(with_everything, at, lose_the_users_files, keep=keep)
    assert epochs == trained
    assert_same(result, unbroken(keep))
    logs = (next(r.path.rglob("log.csv")).read_text() for r in (result, unbroken(keep)))
    assert len(set(logs)) == 1


def over_folds(*call):
    class Report(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            tpu_magic.trial().report(logs["loss"], 10 * fold + epoch)

    scores = []
    for fold, name in enumerate("ab"):  # noqa: B007
        model = linear_model()
        stop = keras.callbacks.EarlyStopping(patience=2, min_delta=1e3)
        fit(model, 9, Announce(name), stop, Report(), steps_per_epoch=3)
        scores.append(model.evaluate(X, Y, batch_size=24, verbose=0)[0])
    return {"val_loss": np.mean(scores), "model": model}


@pytest.mark.once
def test_finished_folds_are_not_trained_again_and_the_pruner_hears_of_every_epoch(broken):
    options = {"prune": optuna.pruners.ThresholdPruner(upper=1e9)}
    result, _, epochs = broken(over_folds, "b2", **options)
    assert epochs == "b2"
    assert_same(result, quick_scan(over_folds, ONE, name="unbroken", **OPTIONS, **options))


@pytest.mark.once
def test_folds_that_train_together_each_go_on(monkeypatch, capsys, saving_each_epoch):
    def model(x_train, y_train, x_val, y_val, params):
        net = linear_model(params["rate"], keras.layers.Dropout(0.2))
        name = f"{tpu_magic.trial().number}.{tpu_magic.trial().fold}."
        return fit(net, 8, Announce(name), x=x_train, y=y_train), net

    def scan(name):
        return quick_scan(model, {"rate": [0.01, 0.1]}, name=name, cv=2, together=4, seed=0)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setenv("_INTERRUPT_AT", "1.1.4")
        scan("broken")
    capsys.readouterr()
    result = scan("broken")
    trained = [word for word in capsys.readouterr().out.split() if word.startswith("epoch:")]
    assert "epoch:1.1.4" in trained
    assert min(int(word[-1]) for word in trained) >= 3
    unbroken = scan("unbroken")
    assert unbroken.details["together"] > 1
    np.testing.assert_allclose(result.folds["val_loss"], unbroken.folds["val_loss"], rtol=1e-5)


class Batches(keras.utils.PyDataset):
    """Other rows in each epoch."""

    epoch = 0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        rows = slice(self.epoch + 12 * index, self.epoch + 12 * index + 12)
        return X[rows], Y[rows]

    def on_epoch_end(self):
        self.epoch += 1


def filtered_dataset():
    """TensorFlow does not know its length."""
    import tensorflow as tf

    rows = tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda x, y: y[0] > -2)
    return rows.batch(12, drop_remainder=True)


@pytest.mark.parametrize(
    "make", [Batches, pytest.param(filtered_dataset, marks=pytest.mark.tensorflow)]
)
def test_a_finite_stream_goes_on_and_says_that_its_order_may_differ(broken, make):
    def model(*call):
        net = linear_model(0.05, keras.layers.Dropout(0.2))
        options = {"validation_data": make(), "shuffle": False, "y": None}
        return fit(net, 4, Announce(), x=make(), **options), net

    result, said, epochs = broken(model, "a2")
    assert epochs == "a2 a3"
    assert "reads its stream from the start" in said
    unbroken = quick_scan(model, ONE, name="unbroken", **OPTIONS)
    assert_same(result, unbroken)


class Counting(keras.callbacks.Callback):
    count = 0

    def on_epoch_end(self, epoch, logs=None):
        self.count += 1
        logs["count"] = self.count


class Unfreezing(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.optimizer.nesterov = True


def hard_to_resume(kind):
    def model(*call):
        settings, seen = ModuleType("settings"), 0
        settings.__file__, settings.rate = "settings.py", 0.04

        def counting(epoch):
            nonlocal seen
            seen += 1
            return 0.04 / seen

        def halving(epoch):
            vars(settings)["rate"] /= 2
            return vars(settings)["rate"]

        net, rates, chance = linear_model(), [0.04, 0.03, 0.02, 0.01], np.random.default_rng(0)
        callback = {
            "attribute": Counting(),
            "closure": keras.callbacks.LearningRateScheduler(lambda epoch: rates.pop()),
            "generator": keras.callbacks.LearningRateScheduler(lambda epoch: chance.random() / 9),
            "counter": keras.callbacks.LearningRateScheduler(counting),
            "module": keras.callbacks.LearningRateScheduler(halving),
            "setting": Unfreezing(),
        }[kind]
        return fit(net, 4, Announce(), callback), net

    return model


@pytest.mark.once
@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("attribute", "Counting has a state"),
        ("closure", "LearningRateScheduler has a state"),
        ("generator", "LearningRateScheduler has a state"),
        ("counter", "LearningRateScheduler has a state"),
        ("module", "LearningRateScheduler has a state"),
        ("setting", "changed a setting"),
    ],
)
def test_what_cannot_be_exact_starts_again_and_says_why(broken, kind, reason):
    result, said, epochs = broken(hard_to_resume(kind), "a3")
    assert epochs == "a0 a1 a2 a3"
    assert any("cannot be saved" in line and reason in line for line in said.splitlines())
    assert_same(result, quick_scan(hard_to_resume(kind), ONE, name="unbroken", **OPTIONS))


@pytest.mark.tensorflow
def test_tensorflows_own_random_numbers_cannot_be_saved(broken):
    import tensorflow as tf

    class Noise(keras.layers.Layer):
        def call(self, inputs):
            return inputs + tf.random.normal(tf.shape(inputs))

    _, said, epochs = broken(
        lambda *_: (fit(linear_model(0.1, Noise()), 2, Announce()), None), "a1"
    )
    assert epochs == "a0 a1"
    assert "TensorFlow's random numbers" in said


class Halving(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            kernel = self.model.layers[2].kernel
            kernel.assign(kernel / 2)


def on_a_frozen_base(*call):
    """Its callback halves one of the base's two large kernels, and then the score gets worse."""
    base = [keras.layers.Dense(size, trainable=False) for size in (400, 400, 400)]
    net = linear_model(0.01, *base, keras.layers.BatchNormalization())
    base[1].kernel.assign(base[1].kernel * float(os.environ.get("_BASE", "1")))

    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.001 if epoch == 0 else -0.001),
        keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
        Halving(),
    ]
    return fit(net, 4, Announce(), *callbacks), net


@pytest.mark.once
def test_only_what_the_trial_changed_is_saved(broken):
    def count_the_large_arrays():
        with np.load(next(Path().rglob("fit-0.npz"))) as arrays:
            assert [array.shape for array in arrays.values()].count((400, 400)) == 1

    result, _, epochs = broken(on_a_frozen_base, "a3", count_the_large_arrays, keep="best")
    assert epochs == "a3"
    assert_same(result, quick_scan(on_a_frozen_base, ONE, name="unbroken", keep="best", **OPTIONS))


@pytest.mark.once
def test_with_another_base_it_starts_again(broken, monkeypatch):
    _, said, epochs = broken(on_a_frozen_base, "a3", lambda: monkeypatch.setenv("_BASE", "0.5"))
    assert epochs == "a0 a1 a2 a3"
    assert "frozen weights are not those" in said


@pytest.mark.once
@pytest.mark.parametrize("is_lost", [False, True])
def test_it_starts_again_if_a_numbered_checkpoint_is_gone(broken, is_lost):
    def model(*call):
        saver = keras.callbacks.ModelCheckpoint("{epoch}.weights.h5", save_weights_only=True)
        return fit(linear_model(), 3, Announce(), saver), None

    _, said, epochs = broken(model, "a2", lambda: is_lost and os.remove("1.weights.h5"))
    assert epochs == ("a0 a1 a2" if is_lost else "a2")
    assert ("1.weights.h5 is gone" in said) == is_lost


def simple(*call):
    net, rows = linear_model(), int(os.environ.get("_ROWS", "0"))
    backup = keras.callbacks.BackupAndRestore("backup")
    return fit(net, 3, Announce(), backup, x=np.roll(X, rows, 0), y=np.roll(Y, rows, 0)), net


@pytest.mark.once
@pytest.mark.parametrize("fault", ["cut short", "flipped", "other rows", "another version"])
def test_a_state_that_does_not_fit_is_not_used(broken, monkeypatch, fault):
    def spoil():
        (path,) = Path().rglob("fit-0.npz")
        content = path.read_bytes()
        if fault == "other rows":
            monkeypatch.setenv("_ROWS", "1")
        elif fault == "another version":
            monkeypatch.setattr(progress, "_FORMAT", 0)
        else:
            flipped = content.replace(b'"is_stopped": false', b'"is_stopped": true ')
            path.write_bytes(flipped if fault == "flipped" else content[:-100])

    result, said, epochs = broken(simple, "a2", spoil)
    assert epochs == "a0 a1 a2"
    assert ("damaged" if fault in ("cut short", "flipped") else fault) in said
    assert_same(result, quick_scan(simple, ONE, name="unbroken", **OPTIONS))


@pytest.mark.once
def test_a_full_disk_costs_the_progress_and_not_the_trial(saving_each_epoch):
    def model(*call):
        with disk_that_holds(1000):
            history = fit(linear_model(), 2)
        assert not list(Path().glob("quick/*/progress/*/*"))
        return history, None

    result, said = noticing(model, ONE, **OPTIONS)
    assert result.data["status"][0] == "completed"
    assert "progress cannot be saved" in said


@pytest.mark.once
@pytest.mark.parametrize(
    ("epoch_seconds", "save_seconds", "saves"),
    [(1, 1, []), (10, 1, [6, 12, 18, 20]), (30, 10, [2, 13, 20])],
)
def test_it_saves_once_a_minute_within_a_twentieth_of_the_time(
    monkeypatch, epoch_seconds, save_seconds, saves
):
    epochs, saved_after = [], []
    write = progress.ProgressFolder.write

    def noting(store, name, content):
        saved_after.append(len(epochs))
        write(store, name, content)

    def monotonic():
        return epoch_seconds * len(epochs) + save_seconds * len(saved_after)

    def noting_an_epoch(self, *, ends_fit, is_due=progress.SavedProgress.is_due):
        epochs.append(None)
        return is_due(self, ends_fit=ends_fit)

    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=monotonic))
    monkeypatch.setattr(progress.SavedProgress, "is_due", noting_an_epoch)
    monkeypatch.setattr(progress.ProgressFolder, "write", noting)
    quick_scan(lambda *call: (fit(linear_model(), 20), None), ONE, **OPTIONS)
    assert saved_after == saves


@pytest.mark.once
def test_on_a_slow_disk_those_that_train_together_are_saved_in_turn(monkeypatch):
    now, saved = [0], []

    def write(key):
        saved.append(key)
        now[0] += 10

    def evaluation(key):
        context = SimpleNamespace(is_over=False, evaluation=SimpleNamespace(key=key))
        return progress.SavedProgress(context, SimpleNamespace(write=lambda *_: write(key)), budget)

    def train(group):
        for _ in range(9):
            now[0] += 200  # Enough for about one save.
            for one in group:
                if one.is_due(ends_fit=False):
                    one.save("fit-0.npz", dict, ())

    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    budget = progress.SavingBudget()
    train([evaluation(key) for key in range(4)])
    assert saved[:8] == [0, 1, 2, 3] * 2
    train([evaluation(4)])  # Those that have ended hold nobody up.
    assert 10 * len(saved) == pytest.approx(now[0] * progress.LARGEST_SHARE_OF_TIME, abs=10)


@pytest.mark.once
def test_the_file_holds_plain_arrays_and_gives_back_each_type():
    halves = np.arange(3).astype("bfloat16")
    state = {"a": [1, 2.5, -np.inf, None, "text", {"float": np.float32(3)}], "b": halves}
    content = progress.pack(state)
    assert all(array.dtype != object for array in np.load(io.BytesIO(content)).values())
    assert repr(progress.unpack(content, {})) == repr(state)
    with pytest.raises(NotExact, match="not a number or an array"):
        progress.pack({"a": object()})


def test_the_state_of_a_recurrent_layer_and_a_variable_of_the_loss_come_back(broken):
    def model(*call):
        weight = keras.Variable(1.0, trainable=False)

        def loss(true, guess):
            weight.assign(weight * 0.99)
            return weight * (true - guess) ** 2

        layers = [keras.layers.Reshape((3, 1)), keras.layers.SimpleRNN(1, stateful=True)]
        net = keras.Sequential([keras.Input((3,), batch_size=24), *layers])
        net.compile(keras.optimizers.SGD(0.1), loss)
        return fit(net, 3, Announce(), shuffle=False), net

    result, _, trained = broken(model, "a2")
    assert trained == "a2"
    assert result.round_history == quick_scan(model, ONE, name="whole", **OPTIONS).round_history
