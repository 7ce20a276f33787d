"""Old cells as people wrote them: one run lists every edit, and the edited cell runs."""

import re
from importlib.util import find_spec

import pytest

DATA = """
import keras, numpy as np, talos
x = np.random.default_rng(0).normal(size=(40, 4)).astype("float32")
y = (x[:, 0] > 0).astype(int)
"""
# In these programs, `«old|new»` marks an edit.
DENSE = """%%tpu_scan --directory {folder}
from keras.models import Sequential
from keras.layers«.core|» import Dense
from keras.optimizers import Adam, Nadam
from talos.«model.layers|utils» import hidden_layers
from talos.model.normalizers import lr_normalizer
«from talos.metrics.keras_metrics import fmeasure_acc|»
«from talos import live|»
from keras.utils import «np_utils|to_categorical»

def dense(x_train, y_train, x_val, y_val, params):
    model = Sequential([Dense(4, input_dim=4, «init|kernel_initializer»='uniform')])
    hidden_layers(model, params, 1)
    model.add(Dense(2, activation='softmax'))
    rate = «lr_normalizer(1.0, params['optimizer'])|1.0 / 500»
    model.compile(params['optimizer'](«lr|learning_rate»=rate), params['losses'],
                  metrics=['accuracy', «fmeasure_acc|talos.utils.metrics.f1score»])
    out = model.fit(x_train, y_train, validation_data=(x_val, y_val), shuffle=True,
                    «nb_epoch|epochs»=1,
                    callbacks=[«live()|»])
    return out, model

p = {'optimizer': [Nadam], 'first_neuron': [4], 'hidden_layers': [0], 'shapes': ['brick'],
     'dropout': [0], 'activation': ['relu', 'elu'],
     'losses': ['«logcosh|log_cosh»']}
talos.Scan(x, «np_utils.|»to_categorical(y), params=p, model=dense,
           «dataset_name|experiment_name»='dense',
           «experiment_no='1',|»
           «grid_downsample|fraction_limit»=0.5,
           reduction_metric='«val_acc|val_accuracy»',
           «shuffle=True|»)
"""
EARLIER = """from keras import backend as K

def unused():
    return «K.sum|keras.ops.sum»(1)

def error(truth, guess):
    return «K.mean|keras.ops.mean»((truth - guess) ** 2)

def recurrent(x_train, y_train, x_val, y_val, params):
    model = keras.Sequential()
    model.add(«keras.layers.LSTM(2, batch_input_shape=(None, 4, 1))|keras.layers.LSTM(2)»)
    model.add(keras.layers.Dense(1))
    model.compile(keras.optimizers.SGD(«0.1, decay=0.5|DECAYING»), error)
    path = str(tpu_magic.trial().folder) + '/best.«hdf5¦keras»'
    saver = keras.callbacks.ModelCheckpoint(«path|path»)
    out = model.fit(x_train, y_train, validation_data=(x_val, y_val), callbacks=[saver])
    model.«reset_states|layers[0].reset_state»()
    return out, model
"""
MODULE = """import keras
from keras.layers«.normalization|» import BatchNormalization

def build(rate):
    model = keras.Sequential([BatchNormalization(), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(«lr|learning_rate»=rate), 'mse')
    return model
"""
MODERN = """
class K:
    mean = staticmethod(np.mean)

class Own:
    def fit_generator(self): ...

def make_optimizer(lr, decay):
    return keras.optimizers.SGD(learning_rate=lr, weight_decay=decay, decay=0.0)

def modern(x_train, y_train, x_val, y_val, params):
    lr = K.mean(params['lr'])
    Own().fit_generator()
    layer = keras.layers.LSTM(1, stateful=True)
    layer.reset_states()
    model = keras.Sequential([keras.layers.InputLayer(batch_input_shape=(2, 4, 1)), layer])
    model.compile(make_optimizer(lr=lr, decay=0.1), 'log_cosh', metrics=['acc'])
    saver = keras.callbacks.ModelCheckpoint('a.weights.h5', 'val_acc', save_weights_only=True)
    out = model.fit(x_train, y_train, shuffle=False, callbacks=[saver])
    model.save('a.hdf5')
    return out.history['val_acc'], dict(lr=lr, shuffle=True), talos.utils.lr_normalizer(1, 2)

keras.optimizers.Adam(«lr|learning_rate»=0.1)
"""
_EDIT = re.compile("«(.*?)[|¦](.*?)»")


def old(program):
    return _EDIT.sub(r"\1", program)


def edited(program):
    return _EDIT.sub(r"\2", program)


def marked(program):
    """The lines to list. `¦` marks an edit that is listed where its value is used."""
    return {n for n, line in enumerate(program.splitlines(), 1) if re.search(r"«[^»]*\|", line)}


def listed(cell):
    places = {}
    for line in cell.text.partition(" to edit.\n")[2].splitlines():
        if place := re.fullmatch("In (.*):", line):
            lines = places[place[1]] = set()
        elif entry := re.match(r"  lines? ([\d, -]+):", line):
            for span in entry[1].split(", "):
                ends = [int(end) for end in span.split("-")]
                lines.update(range(ends[0], ends[-1] + 1))
    return places


@pytest.fixture
def notebook(kernel):
    kernel.check(f"import tpu_magic\n{DATA}")
    return kernel


def test_a_cell_that_fails_on_its_imports_lists_all_its_edits(notebook, tmp_path):
    program = DENSE.replace("{folder}", str(tmp_path))
    cell = notebook.run(old(program))
    assert listed(cell) == {"this cell": marked(program)}, cell.text
    assert "1 of 1 trial" in notebook.run(edited(program)).text


def test_a_failed_trial_lists_the_edits_of_an_earlier_cell_and_its_helpers(notebook, tmp_path):
    scan = f"%%tpu_scan --directory {tmp_path}\n"
    scan += "scan = talos.Scan(x[..., None], y, {'a': [1]}, recurrent, 'recurrent')"
    notebook.check(old(EARLIER))
    cell = notebook.run(scan)
    assert listed(cell) == {"the cell that defines `recurrent`": marked(EARLIER)}, cell.text
    notebook.check("DECAYING = keras.optimizers.schedules.InverseTimeDecay(0.1, 1, 0.5)")
    notebook.check(edited(EARLIER))
    notebook.check(scan)
    assert notebook.value("list(scan.data['status'])") == ["completed"]


def test_a_module_that_the_cell_has_not_got_to_import_is_read(notebook, tmp_path):
    module = tmp_path / "old_zoo.py"
    module.write_text(old(MODULE))
    notebook.check(f"sys.path.append({str(tmp_path)!r})")
    program = "%%tpu\n«from keras.utils import np_utils|»\nimport old_zoo\n"
    program += "old_zoo.build(0.1).«fit_generator|fit»(x, y)"
    cell = notebook.run(old(program))
    assert listed(cell) == {"this cell": marked(program), str(module): marked(MODULE)}, cell.text
    module.write_text(edited(MODULE))
    notebook.check(edited(program))


def test_a_function_that_the_cell_has_not_got_to_call_is_read(notebook):
    notebook.check("def later():\n    return keras.backend.mean(1)")
    notebook.check("def unrelated():\n    return keras.backend.sum(1)")
    cell = notebook.run("keras.optimizers.Adam(lr=0.1)\nlater()")
    assert listed(cell) == {"this cell": {1}, "the cell that defines `later`": {2}}, cell.text


def test_an_earlier_version_of_the_cell_is_not_listed(notebook):
    rest = "losses = [lambda y, guess: y - guess]\nprint(losses)\n"
    notebook.run(f"{rest}keras.backend.mean")
    cell = notebook.run(f"keras.optimizers.Adam(lr=0.1)\n{rest}")
    assert listed(cell) == {"this cell": {1}}, cell.text


def test_modern_code_gets_no_entries(notebook):
    program = MODERN.lstrip()
    assert listed(notebook.run(old(program))) == {"this cell": marked(program)}


def test_another_error_gets_no_list(notebook):
    assert not listed(notebook.run("1 / 0\nkeras.optimizers.Adam(lr=0.1)"))


def test_tf_keras_is_listed_for_what_it_lacks_here(notebook):
    cell = notebook.run(
        "keras.optimizers.Adam(lr=0.1)\n"
        "from tensorflow.keras.preprocessing.image import ImageDataGenerator"
    )
    assert listed(cell) == {"this cell": {1} if find_spec("tensorflow") else {1, 2}}
