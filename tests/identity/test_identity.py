"""Which edits make other work of a scan, and which cannot matter."""

import json
import sys
import tracemalloc

import pytest
from support.identities import cell, compared, history_from, identity_of

from tpu_magic.common.notices import recording

KERAS = (
    "import time, keras, numpy as np\nfrom keras import layers\nkeras.utils.set_random_seed(0)\n"
)
READS_IT = "\ndef model(*call): return it"


@pytest.fixture(autouse=True)
def _own_modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for name in [name for name in sys.modules if name.split(".")[0] == "zoo"]:
        del sys.modules[name]


def check_edit(source, old, new):
    """The cell is the same work when it runs again, and other work after the edit."""
    history = history_from(identity_of(cell(source.replace("@@", old))))
    assert identity_of(cell(source.replace("@@", old))).compare(history).changed == []
    assert identity_of(cell(source.replace("@@", new))).compare(history).changed != []


GRAPH = """
inputs = keras.Input((4,))
a = layers.Dense(4)(inputs); b = layers.Dense(4)(a)
it = keras.Model(inputs, @@)"""
OWN_LAYER = """
class Gate(layers.Layer):
    def __init__(self, gain, inner):
        super().__init__()
        self.gain, self.inner, self.bias = gain, inner, self.add_weight((2,), "uniform")
    def call(self, x): return self.inner(x) * self.gain + self.bias
"""


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        (
            "it = keras.Sequential([keras.Input((2, 2)), layers.Global@@Pooling1D()])",
            "Max",
            "Average",
        ),
        ("it = keras.Sequential([layers.@@])", "RandomRotation(0.1)", "RandomZoom(0.1)"),
        ("it = keras.Sequential([keras.Input((@@,)), layers.Dense(2)])", "3", "4"),
        ("it = keras.Sequential([layers.Dense(2)]); it.layers[0].trainable = @@", "True", "False"),
        ("it = layers.Embedding(5, 3, trainable=@@)", "True", "False"),
        ("it = layers.Dense(2, kernel_regularizer=keras.regularizers.L2(@@))", "0.1", "0.2"),
        ("it = layers.Bidirectional(layers.LSTM(2, dropout=@@))", "0.1", "0.2"),
        ("def f(x): return x * @@\nit = keras.Sequential([layers.Dense(2, f)])", "2", "3"),
        ("it = keras.Sequential([layers.Lambda(lambda x: x * @@)])", "2", "3"),
        (GRAPH, "layers.Add()([a, b])", "layers.Add()([inputs, b])"),
        (GRAPH, "a + b", "a * b"),
        (GRAPH, "layers.Dropout(0.5)(b)", "layers.Dropout(0.5)(b, training=True)"),
        (OWN_LAYER + "it = keras.Sequential([Gate(@@, layers.Dense(2))])", "2", "3"),
        (OWN_LAYER + "it = Gate(2, layers.Dense(2, @@))", "'relu'", "'tanh'"),
        ("it = keras.Sequential([layers.Dense(1)]); it.compile('sgd', @@)", "'mse'", "'mae'"),
        ("class Stop(keras.callbacks.EarlyStopping): pass\nit = Stop(patience=@@)", "1", "2"),
        ("it = keras.callbacks.ModelCheckpoint('a.keras', monitor=@@)", "'loss'", "'mae'"),
        ("it = keras.applications.@@.preprocess_input", "resnet", "vgg16"),
        ("it = keras.applications.@@", "resnet", "vgg16"),
        ("it = layers.Dense(1); it.build((1, 2)); it.bias.assign([@@])", "1.0", "2.0"),
        ("a, b = layers.Dense(1), layers.Dense(1); it = [a, b, @@]", "a", "b"),
    ],
)
def test_keras_objects_count_by_wiring_configuration_and_flags(source, old, new):
    check_edit(KERAS + source + READS_IT, old, new)


ZOO = "module('zoo', 'def small(): return @@')\n"


@pytest.mark.once
@pytest.mark.parametrize(
    "source",
    [
        ZOO + "import zoo\ndef model(*call): return getattr(zoo, call[4]['name'])()",
        ZOO + "import zoo\ndef model(*call): return zoo.__dict__[call[4]['name']]()",
        ZOO + "import zoo\nit = {'models': zoo}" + READS_IT,
        ZOO + "def model(*call):\n import zoo as z\n return print(call, z)",
        ZOO + "def model(*call):\n import zoo\n return zoo.small()",
        "module('zoo.nets', 'N = @@')\ndef model(*call):\n from zoo import nets\n return nets.N",
        "module('zoo.nets', 'N = @@')\nimport zoo.nets\ndef model(*call): return zoo.nets.N",
        "def of(k):\n def f():\n  class C: n = k\n return f\nit = of(@@)" + READS_IT,
        ZOO + "import importlib\ndef model(*call): return importlib.import_module('zoo')",
        ZOO + "params = {'m': ['zoo']}\ndef model(*call): return __import__(call[4]['m'])",
        "module('zoo.nets', 'N = @@')\nimport zoo.nets\ndef model(*call): return print(zoo.nets)",
        "module('zoo.a', 'def f(*c):\\n from .b import N\\n return N'); module('zoo.b', 'N = @@')\n"
        "from zoo.a import f as model",
        "def small(): return @@\nparams = {'net': ['small']}\n"
        "def model(*call): return globals()[call[4]['net']]()",
        "N = @@\ndef model(*call): return eval('N + 1')",
        "N = @@\ndef model(*call): get_ipython().run_line_magic('time', 'fit(N)')",
        "def of(k): return lambda: k\nit = [of(1), of(5), of(@@)]" + READS_IT,
        "class C:\n __slots__ = ('n',)\nit = C(); it.n = @@" + READS_IT,
        "import json\nclass C(json.JSONDecoder):\n n: int\nit = C(); it.n = @@" + READS_IT,
        "import pandas as pd\nit = pd.Series([1, 2], index=[0, 1 + @@])" + READS_IT,
        "import collections\nit = collections.defaultdict(lambda: @@)" + READS_IT,
        "class C(dict):\n def rate(self): return @@\nit = C()" + READS_IT,
        "def f(): pass\nf.rate = @@\ndef model(*call): return f.rate",
        "C = {'epochs': @@}\ndef model(*call):\n C.update(call[4])\n return C['epochs']",
        "def of(k): return lambda: k\na, b = of(1), of(5); it = [a, b, [a, b][@@ // 5]]" + READS_IT,
        "def build_net(): return @@\ndef model(*call): return globals()[f'build_{call}']()",
        "N = @@\nclass H:\n def build(self): return N\n def fit(self): pass\nmodel = H().fit",
        "class Net:\n def __call__(self, *call): return self.n\nmodel = Net(); model.n = @@",
        "import numpy as np\nit = np.random.default_rng(@@)" + READS_IT,
        "import numpy as np\nit = np.random.RandomState(@@)" + READS_IT,
        "import random\nit = random.Random(@@)" + READS_IT,
        "it = {'a': @@}.get" + READS_IT,
        "from sklearn.preprocessing import MaxAbsScaler as S\nit = S().fit([[@@]])" + READS_IT,
        "def make(): return [@@]\ndef model(*call): make().append(1)",
    ],
)
def test_code_that_is_reached_indirectly_counts(source):
    check_edit(source, "1", "5")


@pytest.mark.once
@pytest.mark.parametrize("body", ["return zoo.small()", "from zoo import small; return small()"])
def test_the_rest_of_a_module_that_is_not_handed_on_does_not_count(body):
    source = (
        "module('zoo', 'def small(): pass\\nOTHER = @@')\nimport zoo\ndef model(*call): " + body
    )
    assert compared(source.replace("@@", "1"), source.replace("@@", "2")).changed == []


def test_a_further_text_that_names_no_variable_changes_nothing():
    source = "def a(): pass\nparams = {'net': ['a'], 'activation': [@@]}\n"
    source += "def model(*call): return globals()[call[4]['net']]"
    one, two = (source.replace("@@", listed) for listed in ("'elu'", "'elu', 'relu'"))
    assert compared(one, two).changed == compared(two, one).changed == []


@pytest.mark.once
@pytest.mark.parametrize(
    ("origin", "installer", "use", "counts"),
    [
        ("vcs_info", "pip", "import zoo\ndef model(*call): return zoo.small()", True),
        ("dir_info", "uv", "from zoo import small as it" + READS_IT, True),
        ("dir_info", "pip", "def model(*call): from zoo import small", True),
        ("dir_info", "pip", "import zoo\ndef model(*call): pass", False),
        ("dir_info", "conda", "import zoo as it" + READS_IT, False),
        ("archive_info", "pip", "import zoo as it" + READS_IT, False),
    ],
)
def test_a_used_package_counts_if_it_was_installed_from_its_source(
    origin, installer, use, counts, tmp_path, monkeypatch
):
    (notes := tmp_path / "site-packages/zoo-1.0.dist-info").mkdir(parents=True)
    (notes.parent / "zoo.py").write_text("def small(): pass")
    (notes / "direct_url.json").write_text(json.dumps({origin: {}}))
    (notes / "INSTALLER").write_text(installer)
    monkeypatch.syspath_prepend(notes.parent)
    identities = []
    for content in "one", "one", "two":
        (notes / "RECORD").write_text(f"zoo.py,sha256={content},17")
        identities.append(identity_of(cell(use)))
    first, again, edited = identities
    assert again.compare(history_from(first)).changed == []
    assert (
        list(map(str, edited.compare(history_from(first)).changed)) == ["the package zoo"] * counts
    )


TIMES = """
class Times(keras.callbacks.Callback):
    def __init__(self, log_dir): self.log_dir, self.times = log_dir, []
    def on_train_begin(self, logs): self.began = np.random.rand()
    def on_epoch_end(self, epoch, logs): self.times.append(epoch)
it = Times(str(np.random.rand()))
"""
SHUFFLING = """
class Batches(keras.utils.PyDataset):
    def __init__(self): self.order, self.chance = np.arange(20), np.random.RandomState()
    def __getitem__(self, index): return self.order[index], self.chance.rand()
it = Batches()
"""
FIT = """
net = keras.Sequential([keras.Input((1,)), layers.Dense(1)]); net.compile("sgd", "mse")
net.fit(np.ones((2, 1)), np.ones(2), verbose=0, callbacks=it)
"""


@pytest.mark.usefixtures("runtime")
@pytest.mark.parametrize(
    ("source", "use"),
    [
        ("it = keras.Sequential([layers.GaussianNoise(0.1)])", "it(np.eye(2))"),
        ("it = np.random.default_rng()", ""),
        ("from random import random as it", "it()"),
        ("from numpy.random import rand as it", "it()"),
        (SHUFFLING, "np.random.shuffle(it.order)"),
        ("it = keras.callbacks.ModelCheckpoint(f'{time.time_ns()}.keras')", ""),
        ("it = [keras.callbacks.CSVLogger(f'{time.time_ns()}.csv')]", ""),
        ("it = [keras.callbacks.EarlyStopping('loss', min_delta=0.1)]", FIT),
    ],
)
def test_use_by_hand_and_output_paths_do_not_count(source, use):
    source = KERAS + source + READS_IT
    assert compared(f"{source}\n{use}", source).changed == []


def test_what_the_code_takes_from_a_base_or_a_callback_is_not_compared_by_value():
    source = KERAS + GRAPH.replace("@@", "b") + "\nstop = keras.callbacks.EarlyStopping()\n"
    source += "def model(*call): return it.output, it.trainable_weights, stop.stopped_epoch"
    assert compared(source + "\nstop.stopped_epoch = 3", source).changed == []


def test_the_classes_inside_a_base_are_known_for_loading_the_winner():
    names = cell(KERAS + OWN_LAYER + "it = keras.Sequential([Gate(2, abs)])" + READS_IT)
    assert identity_of(names).definitions["Gate"] is names["Gate"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import sqlite3; it = sqlite3.connect(':memory:')" + READS_IT, "`it`"),
        (KERAS + "it = layers.Dense(1)(keras.Input((1,)))" + READS_IT, "`it`"),
        ("def model(*call): eval(call[0])", "the model function"),
        ("import logging, sys; it = logging.getLogger(), sys.stdout" + READS_IT, None),
        (
            KERAS + TIMES + OWN_LAYER + "it = it, Gate(1, abs), keras.optimizers.Adam()" + READS_IT,
            None,
        ),
    ],
)
def test_what_cannot_be_seen_into_is_named(source, words):
    identity = identity_of(cell(source))
    with recording() as notices:
        identity.say_blind_spots()
    assert [words in notice for notice in notices] == ([True] if words else [])


HDF5 = """
import h5py, keras
class Batches(keras.utils.PyDataset):
    def __init__(self, rows): super().__init__(); self.rows = rows
    def __len__(self): return len(self.rows) // 32
    def __getitem__(self, i): return self.rows[32 * i : 32 * i + 32]
file = h5py.File(f"{id(object())}-{id(Batches)}.h5", "w")
stream = Batches(file.create_dataset("x", (ROWS, 250), "f4", chunks=(32, 250), fillvalue=1))
stream.rows[-1] = @@
def model(*call): pass
"""


@pytest.mark.once
@pytest.mark.parametrize("rows", [100, 1_000_000])
def test_an_array_on_disk_counts_and_is_not_loaded(rows):
    import keras  # noqa: F401 (its import is not to be measured)

    tracemalloc.start()
    try:
        check_edit(HDF5.replace("ROWS", str(rows)), "1", "2")
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


IMAGES = """
png = tf.io.encode_png(np.zeros((8, 8, 3), 'u1'))
for n in range(12): tf.io.write_file(f'pictures/{n % 2}/{n}.png', png)
stream = keras.utils.image_dataset_from_directory('pictures', verbose=False, @@).cache()
"""
GENERATOR = """
def rows(a): yield a * FIRST
stream = tf.data.Dataset.from_generator(rows, args=[SECOND], output_signature=tf.TensorSpec(()))
"""


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        (IMAGES, "image_size=(8, 8)", "image_size=(4, 4)"),
        (IMAGES, "interpolation='nearest'", "interpolation='bicubic'"),
        (GENERATOR.replace("FIRST", "@@").replace("SECOND", "1"), "1", "2"),
        (GENERATOR.replace("FIRST", "1").replace("SECOND", "@@"), "1", "2"),
        ("stream = tf.data.Dataset.range(8).shard(2, @@).shuffle(4)", "0", "1"),
        (
            "stream = tf.data.Dataset.range(8).flat_map(lambda n: tf.data.Dataset.range(@@))",
            "1",
            "2",
        ),
        ("stream = tf.data.Dataset.range(8).shuffle(4, seed=@@)", "1", "2"),
        ("stream = tf.data.TFRecordDataset(['@@.tfrecord']).prefetch(2)", "a", "b"),
        ("stream = tf.data.Dataset.from_tensor_slices({'a': [1, @@]}).batch(1)", "2", "3"),
        ("stream = keras.utils.timeseries_dataset_from_array(np.ones(30), None, 3, @@)", "1", "2"),
    ],
)
def test_a_tf_dataset_counts_by_its_source_and_steps(source, old, new):
    check_edit(f"{KERAS}import tensorflow as tf\n{source}\ndef model(*call): pass", old, new)
