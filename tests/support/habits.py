"""What model functions in notebooks do, in pieces that can be combined.

Each function makes one habit anew, with the objects that an earlier cell would have made.
"""

import contextlib
import enum
import functools
import io
import os
import shutil
import tempfile
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import jax
import keras
import numpy as np
import pandas as pd
import tqdm
from sklearn.preprocessing import LabelEncoder, StandardScaler
from support.together import X, Y, fit, network, weight_sum

import tpu_magic


def _nothing(*arguments):
    return ()


class Habit(NamedTuple):
    before: Callable = _nothing  # Given the params and the data.
    after: Callable = _nothing  # Given the params and the model, it may return a score.
    callbacks: Callable = _nothing  # Given the params, as are the next two.
    layers: Callable = _nothing
    around_fit: Callable = lambda params, fit: fit()


def function_with(*habits):
    def function(*arguments):
        *data, params = arguments
        for habit in habits:
            habit.before(params, data)
        model = network(params, *(layer for habit in habits for layer in habit.layers(params)))
        callbacks = [callback for habit in habits for callback in habit.callbacks(params)]
        train = functools.partial(fit, model, data, params["epochs"], callbacks=callbacks)
        for habit in habits:
            train = functools.partial(habit.around_fit, params, train)
        history = train().history
        seen = {f"seen {n}": [float(h.after(params, model) or 0)] for n, h in enumerate(habits)}
        return history | seen | {"weights": [weight_sum(model)]}, model

    return function


# The habits that make trials go one at a time, with words by which the note says why.
SHARING = {}
HARMLESS = []


def shares(words):
    return lambda make: SHARING.setdefault(make, words) and make


def harmless(make):
    HARMLESS.append(make)
    return make


def _reloading(path):
    def reload(params, model):
        if path(params):
            model.load_weights(path(params))

    def saving(params):
        saver = functools.partial(keras.callbacks.ModelCheckpoint, save_weights_only=True)
        return [saver(path(params), save_best_only=True)] if path(params) else []

    return Habit(after=reload, callbacks=saving)


@shares("the file 'best.weights.h5'")
def checkpoint_path():
    return _reloading(lambda params: "best.weights.h5")


@shares("the file 'some.weights.h5'")
def checkpoint_path_of_some():
    return _reloading(lambda params: params["rate"] > 0.05 and "some.weights.h5")


@shares("the file 'rate.txt'")
def file_written_before():
    def write(params, data):
        Path("rate.txt").write_text(str(params["rate"]))

    return Habit(write, lambda params, model: Path("rate.txt").read_text())


@shares("the file 'log.txt'")
def file_appended_to():
    def note(params, model):
        with open("log.txt", "a") as log:
            print(params["rate"], file=log)
        return len(Path("log.txt").read_text())

    return Habit(after=note)


@shares("the file 'model-0.txt'")
def file_named_before_it_is_written():
    def name_first(params, fit):
        name = f"model-{len(list(Path().glob('model-*')))}.txt"
        history = fit()
        Path(name).write_text(str(params["rate"]))
        return history

    return Habit(around_fit=name_first)


@shares("the file 'last.txt'")
def file_that_the_first_must_have_written():
    def read(params, data):
        if params["rate"] > 0.05:
            data[0] = data[0] * float(Path("last.txt").read_text())

    return Habit(read, lambda params, model: Path("last.txt").write_text(str(params["rate"])))


@shares("the file 'events.txt'")
def file_written_under_a_library_s_lock():
    def log(*arguments):
        assert _LIBRARY.lock.acquire(timeout=5)
        try:
            with open("events.txt", "a") as events:
                print(arguments[0]["rate"], file=events)
        finally:
            _LIBRARY.lock.release()

    return Habit(lambda params, data: params["rate"] > 0.05 and log(params), log)


@shares("the file 'all'")
def listed_directory():
    def saving(params):
        return [keras.callbacks.ModelCheckpoint(f"all/{params['rate']}.keras")]

    return Habit(after=lambda params, model: len(os.listdir("all")), callbacks=saving)


@shares("folders of other trials")
def folders_of_all_trials():
    return Habit(after=lambda params, model: len(os.listdir(tpu_magic.trial().folder.parent)))


@shares("`config`")
def global_dict():
    config = {}
    return Habit(lambda params, data: config.update(params), lambda params, model: config["rate"])


def _cell(source):
    namespace = {}
    exec(source, namespace)
    return Habit(namespace["before"], namespace["after"])


@shares("`globals`")
def params_put_in_the_globals():
    return _cell("before = lambda p, _: globals().update(p)\nafter = lambda *_: rate")


@shares("the global `rate`")
def global_of_an_own_module():
    config = ModuleType("config")
    config.__file__ = "config.py"

    def set_rate(params, data):
        vars(config).update(params)

    return Habit(set_rate, lambda params, model: config.rate)


@shares("`eval`")
def list_reached_by_eval():
    return _cell(
        "tally = []\nbefore = lambda *_: eval('tally').append(1)\n"
        "after = lambda *_: eval('len(tally)')"
    )


@shares("`config`")
def dict_changed_by_some_through_an_alias():
    config = {"factor": 1}

    def change(params, data):
        alias = config
        if params["rate"] == 0.1:
            alias["factor"] += 1

    return Habit(change, lambda params, model: config["factor"])


@shares("`into`")
def list_changed_after_training():
    def note(params, model, into=[]):  # noqa: B006
        into.append(params["rate"])
        return sum(into)

    return Habit(after=note)


@shares("the file 'turn.txt'")
def list_changed_just_before_a_file():
    def note(params, model, into=[]):  # noqa: B006
        into.append(params["rate"])
        Path("turn.txt").write_text(str(into))

    return Habit(after=note)


@shares("`state`")
def attribute_changed_by_a_callback():
    state = SimpleNamespace(epochs=0)

    def count(epoch, logs, holder=state):
        holder.epochs += 1

    def counting(params):
        return [keras.callbacks.LambdaCallback(on_epoch_end=count)]

    return Habit(after=lambda params, model: state.epochs, callbacks=counting)


@shares("`schedule`")
def global_callback_whose_function_counts():
    def rate(epoch, *, calls=[]):  # noqa: B006
        calls.append(epoch)
        return 1 / len(calls)

    schedule = keras.callbacks.LearningRateScheduler(rate)
    return Habit(callbacks=lambda params: [schedule])


@shares("`stopper`")
def global_callback_that_some_set():
    stopper = keras.callbacks.EarlyStopping(patience=9)

    def set_patience(params, data):
        if params["rate"] == 0.1:
            stopper.patience = 5

    return Habit(set_patience, lambda params, model: stopper.patience)


@shares("`count`")
def counter():
    count = 0

    def step(params, data):
        nonlocal count
        count += 1

    return Habit(step, lambda params, model: count)


@shares("`generator`")
def random_generator():
    generator = np.random.default_rng(0)
    return Habit(after=lambda params, model: generator.random())


@shares("`scaler`")
def scaler_fitted_again():
    scaler = StandardScaler()
    return Habit(
        lambda params, data: scaler.partial_fit(data[0] * params["rate"]),
        lambda params, model: scaler.mean_[0],
    )


def _base(*layers, trainable=True):
    dense = keras.layers.Dense(6, kernel_initializer=keras.initializers.HeNormal(seed=0))
    base = keras.Sequential([keras.Input((6,)), dense, *layers])
    base.trainable = trainable
    return base


@shares("`base`")
def base_that_trains():
    base = _base()
    return Habit(layers=lambda params: [base])


@shares("`base`")
def base_whose_statistics_move():
    base = _base(trainable=False)
    base.add(keras.layers.BatchNormalization(center=False, scale=False))
    return Habit(layers=lambda params: [base])


@shares("`base`")
def frozen_base_that_some_give_other_weights():
    base = _base(trainable=False)

    def load(params, data):
        if params["rate"] == 0.1:
            base.set_weights([weights / 2 for weights in base.get_weights()])

    return Habit(load, layers=lambda params: [base])


@shares("`make`")
def cached_layer():
    make = functools.cache(lambda: keras.layers.Dense(6, name="cached"))
    return Habit(layers=lambda params: [make()])


@shares("`x_train`")
def data_changed_by_some():
    def scale(params, data):
        if params["rate"] == 0.1:
            data[0] *= 2

    return Habit(scale)


@shares("`own`")
def frame_changed_by_some():
    frame = pd.DataFrame({"a": [1.0], "b": [2.0]})

    def drop(params, data, own=frame):
        if params["rate"] == 0.1:
            own.drop(columns="b", inplace=True)

    return Habit(drop, lambda params, model: frame.shape[1])


@shares("environment variables")
def environment_variable():
    def set_rate(params, data):
        os.environ["TEST_RATE"] = str(params["rate"])

    return Habit(set_rate, lambda params, model: os.environ["TEST_RATE"])


@shares("`bar`")
def global_progress_bar():
    bar = tqdm.tqdm(file=io.StringIO())
    return Habit(after=lambda params, model: (bar.update(), bar.n)[1])


@shares("`jax_default_matmul_precision`")
def jax_block():
    def precisely(params, fit):
        with jax.default_matmul_precision("highest"):
            return fit()

    return Habit(around_fit=precisely)


@shares("`jax_numpy_rank_promotion`")
def jax_option_set_by_some():
    def set_option(params, data):
        if params["rate"] == 0.1:
            jax.config.update("jax_numpy_rank_promotion", "warn")

    return Habit(set_option, lambda params, model: len(jax.config.jax_numpy_rank_promotion))


@shares("`with pd.option_context`")
def library_s_block():
    def with_option(params, fit):
        with pd.option_context("display.max_rows", params["epochs"]):
            return fit()

    return Habit(around_fit=with_option)


@shares("one failed beside others")
def library_with_one_run_at_a_time():
    def as_a_run(params, fit):
        assert _LIBRARY.run.acquire(blocking=False), "A run is active."
        try:
            return fit()
        finally:
            _LIBRARY.run.release()

    return Habit(around_fit=as_a_run)


# No guard looks into an installed library.
_LIBRARY = type(contextlib)("contextlib.library")
_LIBRARY.lock, _LIBRARY.run = threading.Lock(), threading.Lock()


class _Kind(enum.Enum):
    WIDE = 1


class _Sizes(NamedTuple):
    units: int
    kind: _Kind
    penalty: object


@harmless
def values_that_are_only_read():
    widths, table = {"hidden": _Sizes(6, _Kind.WIDE, keras.regularizers.L2())}, X.copy()
    encoder, scaler = LabelEncoder().fit(["a", "b"]), StandardScaler().fit(X)

    def read(params, model):
        prepared = encoder.transform(["b"])[0] + scaler.transform(table)[0, 0]
        return prepared + widths["hidden"][0] + Y[0] + len(_Sizes._fields) + len(_Kind)

    return Habit(after=read)


@harmless
def files_in_the_trial_s_folder():
    Path("shared.txt").write_text("3")
    os.mkdir("models")

    def prepare(params, data):
        os.makedirs("models", exist_ok=True)
        with open(tpu_magic.trial().folder / "notes.txt", "a") as notes:
            notes.write(Path("shared.txt").read_text())

    reloading = _reloading(lambda params: tpu_magic.trial().folder / "best.weights.h5")
    return reloading._replace(before=prepare)


@harmless
def temporary_files():
    def with_a_log(params, fit):
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            Path(folder, "log.txt").write_text("begun")
            history = fit()
            shutil.copy2(Path(folder, "log.txt"), tempfile.mkdtemp(dir=folder))
        return history

    return Habit(lambda params, data: os.close(tempfile.mkstemp(dir=".")[0]), around_fit=with_a_log)


@harmless
def one_environment_for_all():
    return Habit(lambda params, data: os.environ.update(TEST_SEED="0"))


@harmless
def callbacks_of_an_earlier_cell():
    stopper = keras.callbacks.EarlyStopping(patience=0, min_delta=0.02, restore_best_weights=True)
    slower, history = keras.callbacks.ReduceLROnPlateau(patience=0), keras.callbacks.History()
    return Habit(
        after=lambda params, model: stopper.best + sum(history.history["loss"]),
        callbacks=lambda params: [stopper, slower, history],
    )


class _Dots(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.optimizer.learning_rate *= 1 - 1 / self.params["epochs"]


@harmless
def own_callback_without_a_state():
    dots = _Dots()
    return Habit(callbacks=lambda params: [dots])


@harmless
def frozen_base_with_dropout():
    layers = keras.layers.BatchNormalization(), keras.layers.Dropout(0.3, seed=1)
    base = _base(*layers, trainable=False)
    return Habit(layers=lambda params: [base])


@harmless
def base_that_the_function_freezes():
    base = _base()

    def freeze(params, data):
        base.trainable = False

    return Habit(
        freeze, lambda params, model: len(model.trainable_weights), layers=lambda _: [base]
    )


@harmless
def keras_progress_bar():
    return Habit(around_fit=lambda params, fit: fit(verbose=1))
