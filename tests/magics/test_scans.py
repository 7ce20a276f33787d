"""Talos under the magics, in a real kernel."""

import re

import pytest

pytestmark = pytest.mark.slow

IRIS = """
import keras, talos, tpu_magic
from sklearn.datasets import load_iris
from support.placement import device_count
from talos import Scan as ImportedEarlier

x, species = load_iris(return_X_y=True)
y = keras.utils.to_categorical(species)
devices = []

def iris_model(x_train, y_train, x_val, y_val, params):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, activation="softmax")])
    model.compile("sgd", "categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(x_train, y_train, validation_data=(x_val, y_val),
                        batch_size=params["batch_size"], epochs=1, verbose=0)
    devices.append(device_count(model))
    return history, model

def untrained(x_train, y_train, x_val, y_val, params):
    history = keras.callbacks.History()
    history.history = {"val_loss": [params["a"]], "val_accuracy": [params["a"]]}
    history.epoch = [0]
    return history, keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
"""

SET_UP_IN_THE_FUNCTION = """%%tpu_scan
import os
strategies = []

def old_model(x_train, y_train, x_val, y_val, params):
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(os.environ["COLAB_TPU_ADDR"])
    tf.config.experimental_connect_to_cluster(resolver)
    tf.tpu.experimental.initialize_tpu_system(resolver)
    strategy = tf.distribute.experimental.TPUStrategy(resolver)
    with strategy.scope():
        history, model = untrained(x_train, y_train, x_val, y_val, params)
    strategies.append(strategy)
    devices.append(device_count(model))
    return history, model

for name in "first", "second":
    talos.Scan(x, y, {"a": [1, 2, 3, 4]}, old_model, name)
"""


@pytest.fixture
def iris(kernel, tmp_path):
    kernel.check(f"import os; os.chdir({str(tmp_path)!r})\n{IRIS}")
    return kernel


def test_every_trial_of_a_redirected_scan_is_on_every_device(iris, runtime):
    cell = iris.check(
        "%%tpu_scan\nscan = talos.Scan(x, y, params={'batch_size': [20, 48]}, model=iris_model,"
        " experiment_name='iris')"
    )
    iris.check("import gc; gc.collect()")  # The result must outlive the objects that made it.
    assert iris.value("type(scan) is tpu_magic.ScanResult")
    assert iris.value("list(scan.data['status'])") == ["completed"] * 2
    assert iris.value("devices") == [runtime.replicas] * 2
    assert iris.value("scan.best_model().count_params()") == 15
    assert any(message["msg_type"] == "comm_open" for message in cell.messages)
    assert "started no scan" not in cell.text


def test_every_trial_of_a_real_talos_scan_is_on_every_device(iris, runtime):
    iris.run("%%tpu_scan\nraise ValueError")  # The redirection must not outlive its cell.
    iris.check("%%tpu\nscan = talos.Scan(x, y, {'batch_size': [20, 32, 48]}, iris_model, 'real')")
    assert iris.value("type(scan) is talos.Scan")
    assert iris.value("len(scan.data)") == 3
    assert iris.value("devices") == [runtime.replicas] * 3


@pytest.mark.parametrize(
    "start",
    [
        "scan = ImportedEarlier(",
        "from talos.scan.Scan import Scan as S\nscan = S(",
        "scan = {'scan': ImportedEarlier}['scan'](",
        "scan = tpu_magic.scan(",
    ],
)
def test_flags_reach_a_scan_however_it_is_called(iris, tmp_path, start):
    iris.check("folder = 'elsewhere'")
    cell = iris.check(
        "%%tpu_scan --metric val_accuracy --directory {folder}\n"
        f"{start}x, y, {{'a': [0.25, 0.5]}}, untrained, 'flags')"
    )
    assert iris.value("scan.metric, scan.best_params") == ["val_accuracy", {"a": 0.5}]
    assert (tmp_path / iris.value("str(scan.path)")).is_relative_to(tmp_path / "elsewhere")
    assert "started no scan" not in cell.text


def test_talos_positional_arguments_keep_their_meaning(iris):
    iris.check(
        "%%tpu_scan\nrows = []\n"
        "def counting(*data): rows.append(len(data[2])); return untrained(*data)\n"
        "talos.Scan(x, y, {'a': [1]}, counting, 'positional', x[:7], y[:7]);"
    )
    assert iris.value("rows") == [7]


def test_a_failing_trial_points_at_the_model_function(iris):
    cell = iris.run(
        "%%tpu_scan\ndef broken(*data):\n    return keras.optimizers.Adam(lr=0.1)\n"
        "talos.Scan(x, y, {'a': [1]}, broken, 'broken')"
    )
    assert cell.error.startswith("ValueError: Argument(s) not recognized")
    assert re.search(r"-> 4 talos.Scan.*-> 3 +return keras", cell.text, re.DOTALL)
    assert "tpu_magic/" not in cell.text
    assert "Hint: Keras 3 optimizers take" in cell.text


def test_a_subclass_of_scan_is_refused(iris):
    cell = iris.run("%%tpu_scan\nclass Mine(talos.Scan): pass\nMine(x, y, {}, untrained, 'mine')")
    assert "`Mine` is a subclass of `talos.Scan`" in cell.error


@pytest.mark.parametrize("body", ["ran = True", " "])
def test_a_cell_without_a_scan_is_shown_the_form(iris, body):
    assert "scan = talos.Scan(x, y, params=p" in iris.check(f"%%tpu_scan\n{body}").text


def test_two_scans_that_set_the_tpu_up_in_the_function_share_one_strategy(iris, runtime):
    text = iris.check(SET_UP_IN_THE_FUNCTION).text
    assert iris.value("[each is strategy for each in strategies]") == [True] * 8
    assert iris.value("devices") == [runtime.replicas] * 8
    assert text.count("on lines 6-9 was set aside") == 1
