"""What old notebooks write, what to write today, and the hints that say so beside an error."""

import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import NamedTuple

from tpu_magic.common.errors import TpuMagicError


class Spelling(NamedTuple):
    """An old spelling: its cure, with patterns for the error that it causes and for its code.

    `error` is searched for in "ExceptionName: message". `code` must match the whole of one *use*
    (see `magics/reading.py`), such as "keras.optimizers.Adam(lr=0.1)". "{0}" in the cure is the
    first group that either pattern has caught:

        Spelling("Write `{0}`.", "no attribute '(fit)_old'", ".*(fit)_old")
    """

    cure: str
    error: str | None = None
    code: str | None = None
    beside: str | None = None  # It is old only in a program that also has this use.
    unless: str | None = None  # It is right in a program that has this use.
    only_moved: bool = False  # The import changes, and the name that it binds stays.
    in_tf_keras: Collection[str] = ()  # The backends on which it still works through `tf.keras`.

    def cure_for(self, match: re.Match[str]) -> str:
        return self.cure.format(*(word for word in match.groups() if word is not None))


# Options of Talos 0.x, then those of other tuners.
REPLACED_OPTIONS = {
    "dataset_name": "Pass one `experiment_name=` for `dataset_name` and `experiment_no`.",
    "experiment_no": "Delete it, or make it a part of `experiment_name=`.",
    "grid_downsample": "Pass `fraction_limit=`.",
    "reduce_loss": "Pass `minimize_loss=`.",
    "clear_tf_session": "Pass `clear_session=`.",
    "last_epoch_value": "Delete it where it is True. For False, pass `keep='best'`.",
    "permutation_filter": "Pass `boolean_limit=`, a function of `params` that is True to keep.",
    "search_method": "Delete it. For a random sample, pass `round_limit=` or `fraction_limit=`.",
    "shuffle": "`val_split` always shuffles. Delete it, or pass `cv=` or `x_val=` for your split.",
    "resume": "Running the same scan again resumes it.",
    "experiment_dir": "Pass `directory=`.",
    "objective": "Pass `metric=` and `direction=`.",
    "n_trials": "Pass `round_limit=`.",
    "max_trials": "Pass `round_limit=`.",
    "n_iter": "Pass `round_limit=`.",
    "timeout": "Pass `time_limit=`, such as `time_limit='2h'`.",
    "n_jobs": "Pass `workers=`.",
    "sampler": "Pass `search=`.",
    "pruner": "Pass `prune=`.",
    "folds": "Pass `cv=`.",
    "n_splits": "Pass `cv=`.",
    "executions_per_trial": "Pass `repeats=`.",
    "random_state": "Pass `seed=`.",
}

_BELOW = r"(?:\.[\w.]+)?"  # A module, or anything in it.
_SCAN = r"(?:talos\.(?:scan\.Scan\.)?Scan|tpu_magic\.(?:[\w.]+\.)?scan)"
# Talos's users call the class that they take from `params`.
_OPTIMIZER = r"(?:keras\.optimizers\.(?!schedules)[\w.]+|\?\w+\['(?i:opt|optim|\w*imi[sz]ers?)'\])"
_LAYER = r"keras\.layers\.(?![\w.]*Input)[\w.]+"
_MODEL = r"(?:keras\.[\w.]*(?:Sequential|Model|load_model)\(\)|\?(?:self\.)?\w*model\d*)"
_CHECKPOINT = r"keras\.callbacks\.[\w.]*ModelCheckpoint"
_SAME_IN_OPS = (
    "abs|all|any|cast|clip|cos|cumsum|dot|equal|exp|greater|greater_equal|less|less_equal|log|max"
    "|maximum|mean|min|minimum|not_equal|one_hot|ones|ones_like|prod|reshape|round|shape|sigmoid"
    "|sign|sin|softmax|softplus|sqrt|square|squeeze|stack|std|sum|tanh|tile|transpose|var|zeros"
    "|zeros_like"
)

# The cures for arguments that Keras no longer takes, by what is called and the argument.
_OLD_ARGUMENTS = {
    (_OPTIMIZER, "lr"): "Keras 3 optimizers take `learning_rate=`, not `lr=`.",
    (_OPTIMIZER, "schedule_decay"): "Nadam takes no `schedule_decay=`: delete it.",
    (r".*\.fit(?:_generator)?", "nb_epoch"): "`fit` takes `epochs=`, not `nb_epoch=`.",
    (rf"{_MODEL}\.(?:fit|evaluate|predict)\w*", "workers|use_multiprocessing|max_queue_size"): (
        "`{0}=` belongs to `keras.utils.PyDataset` now: delete it here."
    ),
    (_LAYER, "batch_input_shape"): "For `{0}=`, start with `keras.Input(batch_shape=...)`.",
    (_LAYER, "init"): "Layers take `kernel_initializer=`, not `init=`.",
    (_LAYER, "W_regularizer"): "Layers take `kernel_regularizer=`, not `W_regularizer=`.",
    (_LAYER, "border_mode"): "Layers take `padding=`, not `border_mode=`.",
    (rf"{_LAYER}(?<=\.Dense)", "output_dim"): "`Dense` takes `units=`, not `output_dim=`.",
    (_CHECKPOINT, "period"): "`period=` is gone: delete it, or count batches in `save_freq=`.",
}
# How optimizers, layers and Keras's functions refuse an argument.
_REFUSED = (
    "(?:not recognized|Unrecognized keyword arguments"
    "|(?:Optimizer|Checkpoint|fit|evaluate|predict).* unexpected keyword argument)"
)

# The cures for names that are gone, by their owner and the name, which alone tells the error.
_OLD_NAMES = {
    (rf"(?:{_MODEL}\.optimizer|{_OPTIMIZER}\(\))", "lr"): (
        "Keras 3 calls `optimizer.lr` `optimizer.learning_rate`."
    ),
    (".*", "(fit|evaluate|predict)_generator"): (
        "Keras 3 has no `{0}_generator`: pass the generator to `{0}`."
    ),
    (".*", "predict_classes"): (
        "Keras 3 has no `predict_classes`: write `model.predict(x).argmax(axis=-1)`, or "
        "`model.predict(x) > 0.5` for a single output."
    ),
    (r"keras\.layers", "CuDNN(LSTM|GRU)"): "`CuDNN{0}` is gone: write `keras.layers.{0}`.",
    (r"talos\.[\w.]*", "(fmeasure(?:_acc)?)"): (
        "Talos's `{0}` is gone: write `talos.utils.metrics.f1score`, which reports 'f1score'."
    ),
    (r"talos\.[\w.]*", "(precision|recall)_acc"): (
        "Talos's `{0}_acc` is gone: write `talos.utils.metrics.{0}`."
    ),
}

# The cures for functions of `keras.backend`.
_OLD_IN_BACKEND = {
    _SAME_IN_OPS: "write `keras.ops.{0}`",
    "binary_crossentropy|categorical_crossentropy": "write `keras.ops.{0}`",
    "argmax|argmin|concatenate|expand_dims": "write `keras.ops.{0}`, by default `axis=-1`",
    "pow": "write `keras.ops.power`",
    "flatten": "write `keras.ops.ravel`",
    "permute_dimensions": "write `keras.ops.transpose`",
    "constant": "write `keras.ops.convert_to_tensor`",
    "eval|get_value": "write `keras.ops.convert_to_numpy`",
    "set_value": "write `variable.assign(value)`",
    "int_shape": "write `x.shape`",
    "get_session|set_session|tensorflow_backend": "Keras 3 has no sessions, so delete it",
}

NO_TENSORFLOW = Spelling(
    "TensorFlow is not installed, and Keras does not need it: write `import keras`, and `keras.` "
    "for `tf.keras.`. For `tf.data`, run `%pip install tensorflow-cpu 'numpy<2.6'`.",
    r"No module named 'tensorflow'",
)
IGNORED_DECAY = Spelling(
    "Keras 3 ignores an optimizer's `decay=`. Delete it, and for the same rates pass "
    "`learning_rate=keras.optimizers.schedules.InverseTimeDecay(rate, 1, decay)`.",
    r"Keras 3 ignores an optimizer's `decay=`",
    rf"{_OPTIMIZER}\(decay=(?!(?:0|0\.0|None)\)).*",
)

_OF_KERAS = (
    IGNORED_DECAY,
    *(
        Spelling(cure, rf"{_REFUSED}.*'({argument})'", rf"{called}\(({argument})=.*")
        for (called, argument), cure in _OLD_ARGUMENTS.items()
    ),
    *(
        Spelling(cure, rf"^(?:Import|Attribute)Error: .*'{name}'", rf"{owner}\.{name}")
        for (owner, name), cure in _OLD_NAMES.items()
    ),
    *(
        Spelling(
            f"`keras.backend.{{0}}` is gone: {cure}.",
            rf"module 'keras\.(?:api\.)?backend' has no attribute '({names})'",
            rf"keras\.backend\.({names})",
            in_tf_keras=["tensorflow"],
        )
        for names, cure in _OLD_IN_BACKEND.items()
    ),
    Spelling(
        "Keras 3 has no legacy optimizers: write `keras.optimizers.Adam`, and so on.",
        r"keras\.optimizers\.legacy` is not supported",
        rf"keras\.optimizers\.legacy{_BELOW}",
        only_moved=True,
    ),
    Spelling(
        "Keras 3 spells 'logcosh' as 'log_cosh'.",
        r"^ValueError: .*['\" ]logcosh\b|^(?:Import|Attribute)Error: .*'logcosh'",
        r"keras\.\w+\.logcosh|(?:.*\.compile|dict)\((?:\w*(?i:loss)\w*|metrics)?=logcosh\)",
    ),
    Spelling(
        "Keras 3 has no `predict_proba`: write `predict`.",
        r"'(?:Sequential|Functional)' object has no attribute 'predict_proba'",
        r"keras\.[\w.]*Sequential\(\)\.predict_proba",
    ),
    Spelling(
        "A model has no `reset_states`: call `layer.reset_state()` on each stateful layer.",
        r"'(?:Sequential|Functional)' object has no attribute 'reset_states'",
        rf"{_MODEL}\.reset_states",
    ),
    Spelling(
        "With `metrics=['accuracy']`, Keras 3 reports '{0}accuracy', not '{0}acc'.",
        r"^KeyError: .*'(val_|)acc'|^ValueError: .*monitor=(val_|)acc\b",
        r"(?:.*\.history|\?logs)\['(val_|)acc'\]"
        r"|(?:keras|talos|tpu_magic).*\((?:monitor|objective|\w*metric)?=(val_|)acc\)",
        beside=r".*\.compile\(metrics=accuracy\)",
        unless=r".*\((?:metrics|name)=acc\)",
    ),
    Spelling(
        "A checkpoint's name ends in `.keras`, or in `.weights.h5` with `save_weights_only=True`.",
        r"filepath provided must end in `\.(?:keras|weights\.h5)`",
        rf"{_CHECKPOINT}\((?:filepath)?=.*\.hdf5\)",
    ),
    Spelling(
        "With `save_weights_only=True`, a checkpoint's name ends in `.weights.h5`.",
        code=rf"{_CHECKPOINT}\((?:filepath)?=.*(?<!\.weights)\.h5\)",
        beside=rf"{_CHECKPOINT}\(save_weights_only=True\)",
    ),
    Spelling(
        "The name of a file of weights alone ends in `.weights.h5`.",
        r"filename must end in `\.weights\.h5`",
        rf"{_MODEL}\.save_weights\((?:filepath)?=.*(?:\.hdf5|(?<!\.weights)\.h5)\)",
    ),
    Spelling(
        "`np_utils` is gone: its functions are in `keras.utils`, as `keras.utils.to_categorical`.",
        r"^(?:Import|ModuleNotFound|Attribute)Error: .*np_utils'",
        rf"keras\.utils\.np_utils{_BELOW}",
        only_moved=True,
    ),
    Spelling(
        "`keras.layers.{0}` is gone: take its layers from `keras.layers`.",
        r"No module named 'keras\.layers\.(\w+)'",
        r"keras\.layers\.(advanced_activations|convolutional|core|embeddings|experimental|merge"
        rf"|noise|normalization|pooling|recurrent|wrappers){_BELOW}",
        only_moved=True,
    ),
    Spelling(
        "`keras.wrappers.scikit_learn` is gone: write `keras.wrappers.SKLearnClassifier` or "
        "`SKLearnRegressor`, with a function of `(X, y)` that returns the compiled model.",
        r"No module named '(?:tensorflow\.)?keras\.wrappers\.scikit_learn'",
        rf"keras\.wrappers\.scikit_learn{_BELOW}",
    ),
    Spelling(
        "`keras.preprocessing.text` is gone: `adapt` a `keras.layers.TextVectorization` to the "
        "texts, and call it on them before the model. It needs TensorFlow installed.",
        r"'keras\.preprocessing\.text'|'keras\.preprocessing' has no attribute 'text'",
        rf"keras\.preprocessing\.text{_BELOW}",
        in_tf_keras=["jax", "tensorflow"],
    ),
    Spelling(
        "`ImageDataGenerator` is gone: put layers such as `keras.layers.Rescaling` and "
        "`RandomFlip` in the model. For files, use `keras.utils.image_dataset_from_directory`.",
        r"^(?:Import|Attribute)Error: .*'ImageDataGenerator'",
        r"keras\.preprocessing\.image\.ImageDataGenerator",
        in_tf_keras=["jax", "tensorflow"],
    ),
)

_OF_TALOS = (
    *(
        Spelling(f"A scan has no `{option}=`. {cure}", code=rf"{_SCAN}\({option}=.*")
        for option, cure in REPLACED_OPTIONS.items()
    ),
    Spelling(
        REPLACED_OPTIONS["dataset_name"],
        r"(?:scan|Scan\.__init__)\(\) missing 1 required positional argument: 'experiment_name'",
    ),
    Spelling(
        "`lr_normalizer` no longer knows Nadam and Adadelta. For the rates of Talos 0.x, write "
        "`lr / 500` for Nadam, and `lr` for Adadelta.",
        r"(?:Nadam|Adadelta).* is not supported by lr_normalizer",
        r"talos\.[\w.]*lr_normalizer\(=\)",
        beside=r"keras\.optimizers\.[\w.]*(?:Nadam|Adadelta)",
    ),
    Spelling(
        "`talos.model.layers` is gone: write `from talos.utils import hidden_layers`.",
        r"No module named 'talos\.model\.layers'",
        rf"talos\.model\.layers{_BELOW}",
        only_moved=True,
    ),
    Spelling(
        "Talos's `live` is gone. Delete it, as a scan draws its own curves, or write "
        "`talos.callbacks.TrainingPlot()`.",
        r"name 'live' from 'talos|'talos\.utils' has no attribute 'live'|^AttributeError: live$",
        r"talos\.(?:utils\.)?live",
    ),
)

# These show only as errors: a magic sets old TPU code aside, and the rest is not in the code.
_OF_SET_UP = (
    NO_TENSORFLOW,
    Spelling(
        "This TensorFlow cannot be imported beside NumPy 2.6, and Keras imports it on JAX too. Run "
        "`%pip install 'numpy<2.6'`, and restart the kernel.",
        r"^AttributeError: 'builtin_function_or_method' object has no attribute '_tf_api_names'",
    ),
    Spelling(
        "This is old TPU set-up code: Colab's TPUs no longer have an address. Delete the line, and "
        "put `%%tpu` on top of the cells that connect or that use the model.",
        r"^KeyError: 'COLAB_TPU_ADDR'",
    ),
    Spelling(
        "This is old TPU set-up code. Delete it, or put `%%tpu` on top of the cell that has it.",
        r"Please provide a TPU Name|No OpKernel.*ConfigureDistributedTPU",
    ),
    Spelling(
        "`tf.contrib` is gone. Delete any `keras_to_tpu_model` call, and put `%%tpu` on top of the "
        "cell that builds the model.",
        r"module 'tensorflow' has no attribute 'contrib'",
    ),
    Spelling(
        "Two strategies are in use. Delete the code that makes your own, run `del strategy`, and "
        "build, compile and fit the model under `%%tpu`.",
        r"Mixing different tf\.distribute\.Strategy objects|Must not nest tf\.distribute",
    ),
    Spelling(
        "On JAX, `strategy` has no `{0}`, only `scope()` and `num_replicas_in_sync`. Pass your "
        "data straight to `fit`, or set KERAS_BACKEND=tensorflow.",
        r"'JaxStrategy' object has no attribute '(\w+)'",
    ),
)

SPELLINGS = (*_OF_SET_UP, *_OF_KERAS, *_OF_TALOS)  # The first match wins.


def hint_for(error: BaseException) -> str | None:
    """A line that helps with `error`, or with an error that it was raised from."""
    for cause in causes(error):
        if not isinstance(cause, TpuMagicError) and (cure := cure_for(cause)):
            return f"Hint: {cure}"
    return None


@contextmanager
def hinting() -> Iterator[None]:
    """Add the hint, as a note, to an error that leaves this block."""
    try:
        yield
    except Exception as error:
        hint = hint_for(error)
        if hint and hint not in getattr(error, "__notes__", ()):
            error.add_note(hint)
        raise


def causes(error: BaseException) -> list[BaseException]:
    """`error`, then each error that it was raised from."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and not any(cause is e for e in chain):
        chain.append(cause)
    return chain


def cure_for(error: BaseException) -> str | None:
    if isinstance(error, NameError) and error.name == "tf" and "tensorflow" not in sys.modules:
        return None if find_spec("tensorflow") else NO_TENSORFLOW.cure
    try:
        text = f"{type(error).__name__}: {error}"
    except Exception:  # A broken `__str__` must not replace the error that the user has to see.
        return None
    for spelling in SPELLINGS:
        if spelling.error and (match := re.search(spelling.error, text)):
            return spelling.cure_for(match)
    return None
