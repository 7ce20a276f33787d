"""Calls that `train` turns down, or answers, without starting a process."""

import threading
from pathlib import Path

import keras
import numpy as np
import pytest

from tpu_magic import TpuMagicError, TpuMagicWarning, train
from tpu_magic.data.table import Table
from tpu_magic.storage.checkpoints import CheckpointFolder
from tpu_magic.training import models, worker_group
from tpu_magic.training.run import stored_digest

X = np.random.default_rng(0).normal(size=(12, 3))
Y = X.sum(axis=1)


@pytest.fixture(autouse=True)
def _no_ray(monkeypatch):
    monkeypatch.setattr(worker_group, "ray_session", lambda *_: pytest.fail("Ray was started"))


def builder(units=4, activation="relu", optimizer="Adam", rate=0.01):
    def build():
        model = keras.Sequential([keras.layers.Dense(units, activation), keras.layers.Dense(1)])
        model.compile(getattr(keras.optimizers, optimizer)(rate), "mse")
        return model

    return build


def call(**changes):
    return train(**{"build": builder(), "x": X, "y": Y, "epochs": 2, "batch_size": 4} | changes)


def locked(lock):
    return lambda: lock


@pytest.mark.once
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epochs": 0}, "`epochs` is 0"),
        ({"batch_size": 2.5}, "`batch_size` is 2.5"),
        ({"workers": 0}, "`workers` is 0"),
        ({"parameter_servers": -1}, "`parameter_servers` is -1"),
        ({"parameter_servers": 1}, "need the TensorFlow backend, and Keras runs on jax"),
        ({"seed": "7"}, "`seed` is '7'"),
        ({"checkpoint": "a"}, "Did you mean `checkpoints`"),
        ({"callbacks": []}, "`checkpoints=` saves each epoch.*`model.fit` under `%%tpu`"),
        ({"class_weight": {}}, "Put the weights into the loss"),
        ({"sample_weight": Y}, "Put the weights into the loss"),
        ({"build": "model"}, "Pass a function that returns a compiled Keras model"),
        ({"build": lambda params: None}, "called without arguments"),
        ({"build": locked(threading.Lock())}, "captures `lock`, which cannot be pickled"),
        ({"x": None}, "`x` is a NoneType.*Pass arrays"),
        ({"x": iter(X)}, "`x` is a iterator.*Pass arrays"),
        ({"x": np.full((12, 3), 2**40)}, "`x` holds 1099511627776, which would wrap"),
        ({"y": Y[:5]}, "`x` has 12 rows.*`y` has 5 rows"),
        ({"validation_data": X}, r"must be `\(x, y\)`"),
        ({"validation_data": (X, Y[:5])}, r"`validation_data\[1\]` has 5 rows"),
    ],
)
def test_a_bad_call_is_refused_before_anything_is_written(changes, message, tmp_path):
    with pytest.raises(TpuMagicError, match=message):
        call(checkpoints="folder", **changes)
    assert not list(tmp_path.iterdir())


@pytest.mark.jax
def test_large_integers_pass_where_jax_keeps_64_bits():
    import jax

    jax.config.update("jax_enable_x64", True)
    try:
        with pytest.raises(pytest.fail.Exception, match="Ray was started"):
            call(x=np.full((12, 3), 2**40))
    finally:
        jax.config.update("jax_enable_x64", False)


def stateful():
    model = keras.Sequential([keras.layers.SimpleRNN(2, stateful=True)])
    model.compile("sgd", "mse")
    return model


def adversarial():
    model = builder()()
    model.critic_optimizer = keras.optimizers.Adam()
    return model


@pytest.mark.once
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (dict, "returned dict"),
        (keras.Sequential, "not compiled"),
        (stateful, "is stateful"),
        (adversarial, "a second optimizer, `critic_optimizer`"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused(build, message):
    with pytest.raises(TpuMagicError, match=message):
        models.build_model(build, Table.read({"x": X, "y": Y}))


def test_a_loss_that_a_step_logs_without_tracking_it_is_not_reported_as_zero():
    model = models.build_model(builder(), Table.read({"x": X, "y": Y}))
    assert models.epoch_logs(model, {"loss": 3.0}) == {"loss": 3}
    model.metrics[0].update_state(2.0)
    assert models.epoch_logs(model, {"loss": 3.0, "own": 5.0}) == {"loss": 2, "own": 5}


@pytest.fixture(scope="module")
def epochs():
    model = models.build_model(builder(), Table.read({"x": X, "y": Y}))
    files = []
    for _ in range(2):
        model.train_on_batch(X, Y)
        files.append((models.to_file(model), models.get_state(model)))
    return files


@pytest.fixture
def folder(epochs):
    folder = CheckpointFolder("folder")
    with folder.training({"seed": 5, "data": stored_digest(Table.read({"x": X, "y": Y}))}):
        for epoch, (file, _) in enumerate(epochs, 1):
            folder.save(epoch, file, {"loss": 1 / epoch})
    return folder


def notices(**changes):
    with pytest.warns(TpuMagicWarning) as caught:
        history, model = call(checkpoints="folder", **changes)
    return history, model, [str(w.message) for w in caught if w.category is TpuMagicWarning]


@pytest.mark.parametrize("asked", [1, 2])
def test_epochs_that_are_done_come_from_the_folder(folder, epochs, asked):
    history, model, said = notices(epochs=asked)
    assert history.history == {"loss": [1, 0.5][:asked]}
    assert len(said) == 1
    assert "nothing is trained" in said[0]
    np.testing.assert_equal(models.get_state(model), epochs[asked - 1][1])
    assert folder.settings()["seed"] == 5


def test_under_the_magic_the_model_that_comes_back_works_on_its_devices(folder, epochs, runtime):
    with runtime.scope():
        _, model, _ = notices()
        np.testing.assert_equal(models.get_state(model), epochs[-1][1])
        model.fit(np.vstack([X, X]), np.hstack([Y, Y]), batch_size=24, verbose=0)
    assert model.optimizer.iterations.numpy() == 3


def test_a_folder_without_a_digest_of_build_is_refused_for_other_settings(folder):
    with pytest.raises(TpuMagicError, match=r"another model.*new `checkpoints` folder"):
        notices(build=builder(rate=0.5))


def with_constant(draw):
    class Features(keras.layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.projection = draw(size=(3, 3)).astype("float32")

        def call(self, inputs):
            return keras.ops.matmul(inputs, self.projection)

    def build():
        model = keras.Sequential([keras.Input((3,)), Features(), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    return build


@pytest.fixture
def in_this_process(monkeypatch):
    """One member in place of Ray's, whose epochs call `fit`. Gives the models that it trained."""
    trained = []

    class Stepper:
        def start(self, build, job):
            trained.append(build())
            return trained[-1]

        def run_epoch(self, epoch):
            return {"loss": trained[-1].fit(X, Y, verbose=0).history["loss"][0]}

    def reports(job, *_):
        return worker_group.train_model(Stepper(), job, leads=True)

    monkeypatch.setattr(worker_group, "_reports", reports)
    return trained


@pytest.mark.once
@pytest.mark.filterwarnings("ignore::tpu_magic.TpuMagicWarning")
def test_what_build_draws_is_the_same_in_the_result_and_in_a_later_call(in_this_process):
    options = {"build": with_constant(lambda size: np.random.normal(size=size)), "workers": 1}
    _, model = call(epochs=1, seed=7, checkpoints="folder", **options)
    np.testing.assert_allclose(model(X), in_this_process[0](X))
    _, later = call(epochs=2, checkpoints="folder", **options)
    # 0.1 could go on under another seed.
    with CheckpointFolder("folder").training({"seed": 8, "build_seed": 7}):
        pass
    _, of_old = call(epochs=2, checkpoints="folder", **options)
    for other in (in_this_process[1], later, of_old):
        np.testing.assert_equal(other.layers[0].projection, model.layers[0].projection)


def with_power(power):
    def loss(y_true, y_pred):
        return abs(y_true - y_pred) ** power

    def build():
        model = keras.Sequential([keras.layers.Dense(1), keras.layers.Lambda(lambda x: 2 * x)])
        model.compile("sgd", loss, metrics=[lambda y_true, y_pred: y_pred])
        return model

    return build


@pytest.mark.once
@pytest.mark.filterwarnings("ignore::tpu_magic.TpuMagicWarning")
def test_a_folder_is_refused_to_any_other_training(in_this_process):
    options = {"build": with_power(2), "workers": 1, "checkpoints": "folder", "epochs": 1}
    call(seed=7, **options)
    header = Path("folder/checkpoints.json").read_text()
    for change, cause in [
        ({"y": -Y}, "other data"),
        ({"y": -Y, "epochs": 2}, "other data"),
        ({"validation_data": (X, Y)}, "`validation_data`"),
        ({"build": with_power(1)}, "`build`"),
        ({"batch_size": 6}, "`batch_size`"),
        ({"seed": 8}, "`seed`"),
    ]:
        with pytest.raises(TpuMagicError, match=f"{cause}.*new `checkpoints` folder"):
            call(**options | change)
    assert Path("folder/checkpoints.json").read_text() == header
    history, _ = call(**options | {"build": with_power(2), "epochs": 2})
    assert history.epoch == [0, 1]


def test_a_constant_that_no_seed_fixes_is_refused(in_this_process):
    build = with_constant(lambda size: np.random.default_rng().normal(size=size))
    with pytest.raises(TpuMagicError, match=r"`Features\.projection` differs between two calls"):
        call(build=build, workers=1)


def test_validation_rows_of_another_form_are_refused_before_any_step(in_this_process):
    with pytest.raises(TpuMagicError, match="cannot be evaluated on `validation_data`"):
        call(validation_data=(X[:, :2], Y), workers=1)
    assert in_this_process[0].optimizer.iterations.numpy() == 0


@pytest.mark.parametrize("x", [X, [X, X], {"a": X}], ids=["array", "list", "dict"])
def test_without_targets_a_step_gets_what_keras_hands_it(x):
    seen = []

    class Noting(keras.Model):
        def call(self, inputs):
            return keras.tree.flatten(inputs)[0]

        def test_step(self, *arguments):
            seen.append(keras.tree.map_structure(lambda _: 0, arguments[-1]))
            return {} if len(arguments) == 1 else ({}, arguments[0])

    table = Table.read({"x": x, "y": None})
    for score in (lambda m: m.evaluate(x, verbose=0), lambda m: models.validate(m, table, 32)):
        (model := Noting()).compile("sgd")
        score(model)
    ours = keras.tree.map_structure(lambda _: 0, models.batch_of(table, slice(2)))
    assert len(seen) >= 2
    assert [keras.tree.lists_to_tuples(data) for data in seen] == [ours] * len(seen)


@pytest.mark.parametrize("change", [{"units": 5}, {"optimizer": "SGD"}])
def test_a_checkpoint_of_another_model_is_refused_and_kept(folder, change):
    with pytest.raises(TpuMagicError, match="another model or optimizer"):
        notices(build=builder(**change))
    assert max(folder.models()) == 2


@pytest.mark.once
def test_a_damaged_checkpoint_names_the_way_on(folder):
    folder.models()[2].write_bytes(b"half a file")
    with pytest.raises(TpuMagicError, match=r"Delete its \.keras file"):
        notices()


@pytest.mark.jax
def test_a_step_that_changes_a_variable_outside_the_model_is_refused():
    from tpu_magic.fitting.on_jax.state import Variables
    from tpu_magic.training.models import build_model
    from tpu_magic.training.on_jax import train_step

    steps = keras.Variable(0.0, trainable=False, name="steps")

    def annealed(y_true, y_pred):
        steps.assign_add(1.0)
        return (y_true - y_pred) ** 2 / steps

    def build():
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", annealed)
        return model

    model = build_model(build, Table.read({"x": X, "y": Y}))
    with pytest.raises(TpuMagicError, match=r"changes `steps`.*add_weight"):
        train_step(model, Variables.of(model, "train").read(), (X, Y))
