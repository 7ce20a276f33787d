"""Under "auto", evaluations that share something end as they would have one at a time."""

import enum
import functools
import io
import os
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import jax
import keras
import numpy as np
import pandas as pd
import pytest
import tqdm
from support.scans import quick_scan
from support.together import RATES, X, Y, assert_agree, fit, network, run, weight_sum

import tpu_magic

pytestmark = [pytest.mark.jax, pytest.mark.once, pytest.mark.usefixtures("runtime")]

# The later ones end first.
POINTS = [point | {"epochs": 4 - place} for place, point in enumerate(RATES)]


def around(before=None, after=None, callbacks=None):
    """A model function. What `after(params, model)` returns is a score."""

    def function(*arguments):
        *data, params = arguments
        if before:
            before(params, data)
        model = network(params)
        given = callbacks(params) if callbacks else []
        history = fit(model, data, params["epochs"], callbacks=given).history
        seen = after(params, model) if after else 0
        return history | {"seen": [float(seen)], "weights": [weight_sum(model)]}, model

    return function


def reloading(path):
    def reload(params, model):
        if path(params):
            model.load_weights(path(params))
        return 0

    def saving(params):
        saver = functools.partial(keras.callbacks.ModelCheckpoint, save_weights_only=True)
        return [saver(path(params), save_best_only=True)] if path(params) else []

    return around(after=reload, callbacks=saving)


def checkpoint_path():
    return reloading(lambda params: "best.weights.h5")


def checkpoint_path_of_some():
    return reloading(lambda params: params["rate"] > 0.05 and "best.weights.h5")


def file_written_before():
    def write(params, data):
        Path("rate.txt").write_text(str(params["rate"]))

    return around(write, lambda params, model: Path("rate.txt").read_text())


def file_appended_to():
    def note(params, model):
        with open("log.txt", "a") as log:
            print(params["rate"], file=log)
        return len(Path("log.txt").read_text())

    return around(after=note)


def warm_start():
    def function(*arguments):
        *data, params = arguments
        model = network(params)
        if os.path.exists("last.weights.h5"):
            model.load_weights("last.weights.h5")
        history = fit(model, data, params["epochs"])
        model.save_weights("last.weights.h5")
        return history, model

    return function


def listed_directory():
    def saving(params):
        return [keras.callbacks.ModelCheckpoint(f"all/{params['rate']}.keras")]

    return around(after=lambda params, model: len(os.listdir("all")), callbacks=saving)


def global_callback():
    stopper = keras.callbacks.EarlyStopping(patience=0, min_delta=0.02)
    return around(callbacks=lambda params: [stopper])


def global_dict():
    config = {}
    return around(lambda params, data: config.update(params), lambda params, model: config["rate"])


def dict_changed_by_some_through_an_alias():
    config = {"factor": 1}

    def change(params, data):
        alias = config
        if params["rate"] == 0.1:
            alias["factor"] += 1

    return around(change, lambda params, model: config["factor"])


def list_changed_after_training():
    scores = []

    def note(params, model, into=scores):
        into.append(params["rate"])
        return sum(into)

    return around(after=note)


def attribute_changed_by_a_callback():
    state = SimpleNamespace(epochs=0)

    def count(epoch, logs, holder=state):
        holder.epochs += 1

    def counting(params):
        return [keras.callbacks.LambdaCallback(on_epoch_end=count)]

    return around(after=lambda params, model: state.epochs, callbacks=counting)


def counter():
    count = 0

    def step(params, data):
        nonlocal count
        count += 1

    return around(step, lambda params, model: count)


def random_generator():
    generator = np.random.default_rng(0)
    return around(after=lambda params, model: generator.random())


def base_model():
    base = keras.Sequential([keras.Input((6,)), keras.layers.Dense(6, kernel_initializer="ones")])

    def function(*arguments):
        model = network(arguments[-1], base)
        return fit(model, arguments[:4]), model

    return function


def cached_layer():
    make = functools.cache(lambda: keras.layers.Dense(6, name="cached"))

    def function(*arguments):
        model = network(arguments[-1], make())
        return fit(model, arguments[:4]), model

    return function


def data_changed_by_some():
    def scale(params, data):
        if params["rate"] == 0.1:
            data[0] *= 2

    return around(scale)


def frame_changed_by_some():
    frame = pd.DataFrame({"a": [1.0], "b": [2.0]})

    def drop(params, data, own=frame):
        if params["rate"] == 0.1:
            own.drop(columns="b", inplace=True)

    return around(drop, lambda params, model: frame.shape[1])


def environment_variable():
    def set_rate(params, data):
        os.environ["TEST_RATE"] = str(params["rate"])

    return around(set_rate, lambda params, model: os.environ.pop("TEST_RATE"))


def global_progress_bar():
    bar = tqdm.tqdm(file=io.StringIO())
    return around(after=lambda params, model: (bar.update(), bar.n)[1])


def keras_progress_bar():
    def function(*arguments):
        model = network(arguments[-1])
        return fit(model, arguments[:4], verbose=1), model

    return function


def jax_option():
    def function(*arguments):
        with jax.numpy_rank_promotion("allow" if arguments[-1]["rate"] != 0.1 else "warn"):
            mode = len(jax.config.jax_numpy_rank_promotion)
            history, model = around()(*arguments)
            return history | {"mode": [mode, len(jax.config.jax_numpy_rank_promotion)]}, model

    return function


# What is shared, and the words by which the note names it.
SHARED = {
    checkpoint_path: "the file 'best.weights.h5'",
    checkpoint_path_of_some: "the file 'best.weights.h5'",
    file_written_before: "the file 'rate.txt'",
    file_appended_to: "the file 'log.txt'",
    warm_start: "the file 'last.weights.h5'",
    listed_directory: "the file 'all'",
    global_callback: "`stopper`",
    global_dict: "`config`",
    dict_changed_by_some_through_an_alias: "`config`",
    list_changed_after_training: "`into`",
    attribute_changed_by_a_callback: "`state`",
    counter: "`count`",
    random_generator: "`generator`",
    base_model: "`base`",
    cached_layer: "`make`",
    data_changed_by_some: "`x_train`",
    frame_changed_by_some: "`own`",
    environment_variable: "environment variables",
    global_progress_bar: "`bar`",
    keras_progress_bar: "progress bar",
    jax_option: "`jax_numpy_rank_promotion`",
}


def in_a_new_folder(name, make, together):
    os.mkdir(name)
    os.chdir(name)
    ran = run(make(), POINTS, together)
    texts = {path.name: path.read_text() for path in Path().glob("*.txt")}
    os.chdir("..")
    return ran, texts


@pytest.mark.parametrize("make", SHARED, ids=lambda make: make.__name__)
def test_what_is_shared_changes_no_result_and_is_named(make):
    alone, expected_texts = in_a_new_folder("alone", make, 1)
    ran, texts = in_a_new_folder("auto", make, "auto")
    assert {result.status for result in alone.results} == {"completed"}
    assert_agree(ran, alone)
    assert texts == expected_texts
    assert "one at a time" in ran.note
    assert SHARED[make] in ran.note


def test_a_stream_trains_alone():
    def function(x, y, x_val, y_val, params):
        model = network(params)
        batches = iter(lambda: (x[:16], y[:16]), None)
        return model.fit((batch for batch in batches), steps_per_epoch=2, verbose=0), model

    ran = run(function)
    assert ran.together == 1
    assert "stream" in ran.note
    assert_agree(ran, run(function, together=1))


class Kind(enum.Enum):
    WIDE = 1


class Sizes(NamedTuple):
    units: int
    kind: Kind
    penalty: object


def test_files_of_their_own_and_values_that_are_only_read_keep_them_together():
    widths, table = {"hidden": Sizes(6, Kind.WIDE, keras.regularizers.L2())}, X.copy()
    Path("shared.txt").write_text("3")
    os.mkdir("models")

    def prepare(params, data):
        os.makedirs("models", exist_ok=True)
        (tpu_magic.trial().folder / "notes.txt").write_text(Path("shared.txt").read_text())

    def saving(params):
        path = f"checkpoints/{params['rate']}-{{epoch}}.keras"
        return [
            keras.callbacks.ModelCheckpoint(path),
            keras.callbacks.CSVLogger(f"{params['rate']}.csv"),
        ]

    def finish(params, model):
        model.save(f"models/{params['rate']}.keras")
        shutil.copy2(f"models/{params['rate']}.keras", tpu_magic.trial().folder)
        first = keras.saving.load_model(f"checkpoints/{params['rate']}-1.keras")
        return (
            weight_sum(first)
            + widths["hidden"][0]
            + table[0, 0]
            + Y[0]
            + len(Sizes._fields)
            + len(Kind)
        )

    ran = run(around(prepare, finish, saving), POINTS)
    assert (ran.together, ran.note) == (3, "")
    assert_agree(ran, run(around(prepare, finish, saving), POINTS, 1))


def test_a_width_is_the_user_s_word_that_nothing_is_shared():
    ran = run(counter(), POINTS, together=3)
    assert (ran.together, ran.note) == (3, "")
    assert [result.metrics["seen"] for result in ran.results] == [3, 3, 3]


@pytest.mark.parametrize("changing", [[0.02], [0.1], [0.02, 0.1, 0.3]])
def test_data_that_is_changed_in_place_trains_like_a_changed_copy(changing):
    def in_place(params, data):
        if params["rate"] in changing:
            data[0] *= 2

    def copied(params, data):
        data[0] = data[0] * (2 if params["rate"] in changing else 1)

    assert_agree(run(around(in_place), POINTS), run(around(copied), POINTS, together=1))


def test_a_notice_of_an_evaluation_that_starts_again_is_shown_once(capsys):
    def function(x_train, y_train, x_val, y_val, params):
        if params["rate"] == 0.1:
            x_train *= 2
        model = network(params)
        return fit(model, (x_train, y_train, x_val, y_val)), model

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *place: print(message)
        quick_scan(function, {"rate": [0.02, 0.1]}, X, Y)
    assert capsys.readouterr().out.count("Each call gets the original values") == 1
