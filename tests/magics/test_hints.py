"""The errors are the installed libraries' own, so a change in their wording shows here."""

import re
from contextlib import nullcontext
from operator import attrgetter

import numpy as np
import pytest

from tpu_magic import TpuMagicError, scan
from tpu_magic.common.spellings import SPELLINGS, hint_for

LEFTOVERS = {
    "keras.losses.get('logcosh')": "'log_cosh'",
    "model.compile('sgd', 'logcosh'); model.fit(x, x, verbose=0)": "'log_cosh'",
    "keras.optimizers.Adam(lr=0.1)": "`learning_rate=`",
    "keras.optimizers.SGD().lr": "`optimizer.learning_rate`",
    "keras.optimizers.legacy.Adam()": "no legacy optimizers",
    "model.fit_generator(x)": "pass the generator to `fit`",
    "model.predict_generator(x)": "pass the generator to `predict`",
    "model.predict_classes(x)": "argmax",
    "{'val_accuracy': 1}['val_acc']": "'val_accuracy', not 'val_acc'",
    "{'accuracy': 1}['acc']": "'accuracy', not 'acc'",
    "{}['COLAB_TPU_ADDR']": "old TPU set-up code",
    "from keras.utils import np_utils": "keras.utils.to_categorical",
    "import keras.wrappers.scikit_learn": "SKLearnClassifier",
    "import keras.preprocessing.text": "TextVectorization",
    "keras.preprocessing.image.ImageDataGenerator": "image_dataset_from_directory",
    "keras.layers.Dense(1, batch_input_shape=(1, 1))": "batch_shape=",
    "keras.callbacks.ModelCheckpoint('a.hdf5')": "`.keras`",
    "model.save_weights('a.h5')": "`.weights.h5`",
    "model.compile('sgd', 'mse'); model.fit(x, x, nb_epoch=1)": "`epochs=`",
    "model.compile('sgd', 'mse'); model.fit(x, x, workers=2)": "`workers=` belongs to",
    "keras.callbacks.ModelCheckpoint('a.keras', period=2)": "`save_freq=`",
    "keras.optimizers.Nadam(schedule_decay=0.1)": "no `schedule_decay=`",
    "keras.layers.CuDNNLSTM": "`keras.layers.LSTM`",
    "model.reset_states()": "layer.reset_state()",
    "import talos.model.layers": "from talos.utils import hidden_layers",
    "from talos import live": "TrainingPlot",
    "from talos.metrics.keras_metrics import fmeasure_acc": "f1score",
}


@pytest.mark.parametrize(("code", "hint"), LEFTOVERS.items())
def test_the_original_error_leaves_the_scope_with_one_hint(runtime, code, hint):
    import keras

    def run():
        with runtime.scope(), runtime.scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            exec(code, {"keras": keras, "model": model, "x": np.ones((runtime.replicas, 1))})

    with pytest.raises((ValueError, AttributeError, KeyError, ImportError, TypeError)) as caught:
        run()
    (note,) = [note for note in caught.value.__notes__ if note.startswith("Hint: ")]
    assert hint in note
    assert "\n" not in note


@pytest.mark.jax
def test_what_only_tensorflows_strategy_has_gets_a_hint(runtime):
    with pytest.raises(AttributeError) as caught:
        runtime.strategy.experimental_distribute_dataset([])
    assert "has no `experimental_distribute_dataset`" in hint_for(caught.value)


@pytest.mark.tensorflow
def test_tensorflow_beside_a_numpy_whose_functions_are_built_in_gets_a_hint():
    from tensorflow.python.util.tf_export import tf_export

    with pytest.raises(AttributeError) as caught:
        tf_export("experimental.numpy.issubdtype", v1=[])(len)
    assert "numpy<2.6" in hint_for(caught.value)


@pytest.mark.tensorflow
def test_two_strategies_outside_our_scope_get_a_hint(runtime):
    import tensorflow as tf

    other = tf.distribute.MirroredStrategy(["CPU:0"])
    with pytest.raises(RuntimeError) as caught, runtime.strategy.scope(), other.scope():
        pass
    assert "Two strategies are in use" in hint_for(caught.value)


@pytest.mark.tensorflow
def test_the_default_strategy_of_an_old_fallback_gets_a_hint(runtime):
    import tensorflow as tf

    fallback = tf.distribute.get_strategy()
    with pytest.raises(RuntimeError) as caught, runtime.scope(), fallback.scope():
        pass
    assert "run `del strategy`" in hint_for(caught.value)


def test_a_wrapped_error_gets_the_hint_of_its_cause():
    error = RuntimeError("The trial failed")
    error.__cause__ = KeyError("val_acc")
    assert "val_accuracy" in hint_for(error)


@pytest.mark.parametrize(
    "error",
    [
        KeyError("val_accuracy"),
        ValueError("lr"),
        TypeError("build() got an unexpected keyword argument 'lr'"),
        ModuleNotFoundError("No module named 'tensorflow_datasets'"),
        TpuMagicError("No module named 'tensorflow'"),
    ],
    ids=repr,
)
def test_other_errors_get_none(error):
    assert hint_for(error) is None


@pytest.mark.filterwarnings("ignore:Argument `decay`")
@pytest.mark.parametrize("decay", [0.0, 0.5])
@pytest.mark.parametrize("among_params", [False, True])
def test_a_scan_refuses_a_decay_that_keras_ignores(runtime, tmp_path, decay, among_params):
    import keras

    def model(x, y, x_val, y_val, params):
        net = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        net.compile(params["optimizer"] or keras.optimizers.SGD(decay=decay), "mse")
        return net.fit(x, y, validation_data=(x_val, y_val)), net

    x = np.arange(20.0)[:, None] / 20
    refusal = pytest.raises(TpuMagicError, match="InverseTimeDecay") if decay else nullcontext()
    with runtime.scope(), refusal:
        params = {"optimizer": [keras.optimizers.SGD(decay=decay) if among_params else None]}
        scan(x, x, params, model, "decay", directory=tmp_path)


def test_the_cure_for_decay_gives_the_rates_of_keras_2():
    import keras

    schedule = keras.optimizers.schedules.InverseTimeDecay(0.1, 1, 0.5)
    assert float(schedule(7)) == pytest.approx(0.1 / (1 + 0.5 * 7))


def test_each_name_that_a_cure_gives_exists(runtime):
    import keras
    import talos

    cures = [spelling.cure for spelling in SPELLINGS if spelling.code]
    for name in ["mean", "sum", "cast", "one_hot", "argmax", "expand_dims", "binary_crossentropy"]:
        with pytest.raises(AttributeError) as caught:
            getattr(keras.backend, name)
        cures.append(hint_for(caught.value))
    for cure in cures:
        advice = re.sub(r"`[\w.{}]+` is gone", "", cure)
        for package, path in re.findall(r"\b(keras|talos)\.([\w.]*\w)[`(]", advice):
            assert attrgetter(path)({"keras": keras, "talos": talos}[package]), cure
