"""What old notebooks write, and what to write today: the table behind hints and lists of edits."""

import re
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Use:
    """One thing that code does: it names something, or passes it an argument.

    `name` is the dotted origin, whatever the code's alias. An unknown start has a "?", and a call's
    result has "()". So `model.compile(loss="mse")` may be
    `Use("keras.Sequential().compile", "loss", "mse")`, and `p["a"]` is `Use("?p['a']")`.
    """

    name: str
    argument: str | None = None  # The keyword, or "" for a positional argument.
    text: str = ""  # A literal that the argument holds, or the known end of its text.
    is_bare: bool = False  # A variable alone, which spells no path.


@dataclass  # Not frozen, because `%autoreload` sets the class of live instances.
class Code:
    """A regular expression for each field of a `Use`."""

    name: str
    argument: str | None = None
    text: str = ".*"

    def words_in(self, use: Use) -> list[str] | None:
        """What the groups have caught. None if `use` is something else."""
        if (self.argument is None) != (use.argument is None):
            return None
        words = []
        patterns = (self.name, self.argument or "", self.text)
        for pattern, value in zip(patterns, (use.name, use.argument or "", use.text), strict=True):
            if not (match := re.fullmatch(pattern, value)):
                return None
            words += [word for word in match.groups() if word is not None]
        return words

    def is_among(self, uses: Collection[Use]) -> bool:
        return any(self.words_in(use) is not None for use in uses)


@dataclass
class Spelling:
    """An old spelling: its cure, the error that it causes, and the ways that it looks in code.

    "{0}" in the cure is the first group that the error's pattern, or the code's, has caught:

        Spelling("Write `{0}`.", "no attribute '(fit)_old'", [Code(".*(fit)_old")])
    """

    cure: str
    error: str | None = None  # A pattern for "ExceptionName: message".
    code: Collection[Code] = ()
    beside: Code | None = None  # It is old only in a program that also has this.
    unless: Collection[Code] = ()  # It is right in a program that has one of these.
    only_moved: bool = False  # The import changes, and the name that it binds stays.
    in_tf_keras: Collection[str] = ()  # The backends on which it still works through `tf.keras`.

    def cure_for_error(self, text: str) -> str | None:
        match = re.search(self.error, text) if self.error else None
        return match and self.cure.format(*(word for word in match.groups() if word is not None))

    def cure_for_use(self, use: Use, program: Collection[Use]) -> str | None:
        if use.is_bare and self.only_moved:
            return None
        for code in self.code:
            if (words := code.words_in(use)) is not None:
                is_old = self.beside is None or self.beside.is_among(program)
                is_right = any(each.is_among(program) for each in self.unless)
                return self.cure.format(*words) if is_old and not is_right else None
        return None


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

_BOTH_BACKENDS = ("jax", "tensorflow")
_BELOW = r"(?:\.[\w.]+)?"  # A module, or anything in it.
_SCAN = r"talos\.(?:scan\.Scan\.)?Scan|tpu_magic\.(?:[\w.]+\.)?scan"
# Talos's users call the class that they take from `params`.
_OPTIMIZER = r"keras\.optimizers\.(?!schedules)[\w.]+|\?\w+\['(?i:opt|optim|\w*optimi[sz]ers?)'\]"
_LAYER = r"keras\.layers\.(?![\w.]*Input)[\w.]+"
_MODEL = r"(?:keras\.[\w.]*(?:Sequential|Model|load_model)\(\)|\?(?:self\.)?\w*model\d*)"
_CHECKPOINT = r"keras\.callbacks\.[\w.]*ModelCheckpoint"
_SAME_IN_OPS = (
    "abs|all|any|cast|clip|cos|cumsum|dot|equal|exp|greater|greater_equal|less|less_equal|log|max"
    "|maximum|mean|min|minimum|not_equal|one_hot|ones|ones_like|prod|reshape|round|shape|sigmoid"
    "|sign|sin|softmax|softplus|sqrt|square|squeeze|stack|std|sum|tanh|tile|transpose|var|zeros"
    "|zeros_like"
)


def _backend(names: str, cure: str) -> Spelling:
    return Spelling(
        f"`keras.backend.{{0}}` is gone: {cure}.",
        rf"module 'keras\.(?:api\.)?backend' has no attribute '({names})'",
        [Code(rf"keras\.backend\.({names})")],
        in_tf_keras=["tensorflow"],
    )


def _layer_argument(old: str, cure: str) -> Spelling:
    error = rf"Unrecognized keyword arguments passed to .*'{old}':"
    return Spelling(f"Layers take no `{old}=`: {cure}.", error, [Code(_LAYER, old)])


NO_TENSORFLOW = Spelling(
    "TensorFlow is not installed, and Keras does not need it: write `import keras`, and `keras.` "
    "for `tf.keras.`. For `tf.data`, run `%pip install tensorflow-cpu 'numpy<2.6'`.",
    r"No module named 'tensorflow'",
)
IGNORED_DECAY = Spelling(
    "Keras 3 ignores an optimizer's `decay=`. Delete it, and for the same rates pass "
    "`learning_rate=keras.optimizers.schedules.InverseTimeDecay(rate, 1, decay)`.",
    r"Keras 3 ignores an optimizer's `decay=`",
    [Code(_OPTIMIZER, "decay", r"(?!(?:0|0\.0|None)$).*")],
)

_OF_KERAS = (
    IGNORED_DECAY,
    Spelling(
        "Keras 3 optimizers take `learning_rate=`, not `lr=`.",
        r"not recognized: \{.*'lr':|Optimizer.*keyword argument 'lr'",
        [Code(_OPTIMIZER, "lr")],
    ),
    Spelling(
        "Nadam takes no `schedule_decay=`: delete it.",
        r"not recognized: \{.*'schedule_decay':",
        [Code(_OPTIMIZER, "schedule_decay")],
    ),
    Spelling(
        "Keras 3 calls `optimizer.lr` `optimizer.learning_rate`.",
        r"object has no attribute 'lr'",
        [Code(rf"(?:{_MODEL}\.optimizer|(?:{_OPTIMIZER})\(\))\.lr")],
    ),
    Spelling(
        "Keras 3 has no legacy optimizers: write `keras.optimizers.Adam`, and so on.",
        r"keras\.optimizers\.legacy` is not supported",
        [Code(rf"keras\.optimizers\.legacy{_BELOW}")],
        only_moved=True,
    ),
    Spelling(
        "Keras 3 spells 'logcosh' as 'log_cosh'.",
        r"^ValueError: .*['\" ]logcosh\b|^(?:Import|Attribute)Error: .*'logcosh'",
        [
            Code(r"keras\.(?:losses|metrics)\.logcosh"),
            Code(r".*\.compile|dict", r"|\w*(?i:loss)\w*|metrics", "logcosh"),
        ],
    ),
    Spelling(
        "Keras 3 has no `{0}_generator`: pass the generator to `{0}`.",
        r"has no attribute '(fit|evaluate|predict)_generator'",
        [Code(r".*\.(fit|evaluate|predict)_generator")],
    ),
    Spelling(
        "Keras 3 has no `predict_classes`: write `model.predict(x).argmax(axis=-1)`, or "
        "`model.predict(x) > 0.5` for a single output.",
        r"has no attribute 'predict_classes'",
        [Code(r".*\.predict_classes")],
    ),
    Spelling(
        "Keras 3 has no `predict_proba`: write `predict`.",
        r"'(?:Sequential|Functional)' object has no attribute 'predict_proba'",
        [Code(r"keras\.[\w.]*Sequential\(\)\.predict_proba")],
    ),
    Spelling(
        "A model has no `reset_states`: call `layer.reset_state()` on each stateful layer.",
        r"'(?:Sequential|Functional)' object has no attribute 'reset_states'",
        [Code(rf"{_MODEL}\.reset_states")],
    ),
    Spelling(
        "`fit` takes `epochs=`, not `nb_epoch=`.",
        r"unexpected keyword argument 'nb_epoch'",
        [Code(r".*\.fit(?:_generator)?", "nb_epoch")],
    ),
    Spelling(
        "`{0}=` belongs to `keras.utils.PyDataset` now: delete it here.",
        r"(?:fit|evaluate|predict)\(\) got an unexpected keyword argument "
        r"'(workers|use_multiprocessing|max_queue_size)'",
        [
            Code(
                rf"{_MODEL}\.(?:fit|evaluate|predict)(?:_generator)?",
                "(workers|use_multiprocessing|max_queue_size)",
            )
        ],
    ),
    Spelling(
        "With `metrics=['accuracy']`, Keras 3 reports '{0}accuracy', not '{0}acc'.",
        r"^KeyError: .*'((?:val_)?)acc'|^ValueError: .*monitor=((?:val_)?)acc\b",
        [
            Code(r"(?:.*\.history|\?logs)\['((?:val_)?)acc'\]"),
            Code(r"(?:keras|talos|tpu_magic).*", "|monitor|objective|.*metric", "((?:val_)?)acc"),
        ],
        beside=Code(r".*\.compile", "metrics", "accuracy"),
        unless=[Code(".*", "metrics|name", "acc")],
    ),
    _layer_argument("batch_input_shape", "start the model with `keras.Input(batch_shape=...)`"),
    _layer_argument("init", "write `kernel_initializer=`"),
    _layer_argument("W_regularizer", "write `kernel_regularizer=`"),
    _layer_argument("border_mode", "write `padding=`"),
    Spelling(
        "`Dense` takes `units=`, not `output_dim=`.",
        code=[Code(r"keras\.layers\.(?:[\w.]+\.)?Dense", "output_dim")],
    ),
    Spelling(
        "A checkpoint's name ends in `.keras`, or in `.weights.h5` with `save_weights_only=True`.",
        r"filepath provided must end in `\.(?:keras|weights\.h5)`",
        [Code(_CHECKPOINT, "|filepath", r".*\.hdf5")],
    ),
    Spelling(
        "The name of a file of weights alone ends in `.weights.h5`.",
        r"filename must end in `\.weights\.h5`",
        [
            Code(rf"{_MODEL}\.save_weights", "|filepath", r".*(?:\.hdf5|(?<!\.weights)\.h5)"),
            Code(_CHECKPOINT, "weights_filepath", r".*(?<!\.weights)\.h5"),
        ],
    ),
    Spelling(
        "`ModelCheckpoint` takes no `period=`: delete it, or count batches in `save_freq=`.",
        r"ModelCheckpoint.*unexpected keyword argument 'period'",
        [Code(_CHECKPOINT, "period")],
    ),
    Spelling(
        "`np_utils` is gone: its functions are in `keras.utils`, as `keras.utils.to_categorical`.",
        r"^(?:Import|ModuleNotFound|Attribute)Error: .*np_utils'",
        [Code(rf"keras\.utils\.np_utils{_BELOW}")],
        only_moved=True,
    ),
    Spelling(
        "`keras.layers.{0}` is gone: take its layers from `keras.layers`.",
        r"No module named 'keras\.layers\.(\w+)'",
        [
            Code(
                r"keras\.layers\.(advanced_activations|convolutional|core|embeddings|experimental"
                rf"|merge|noise|normalization|pooling|recurrent|wrappers){_BELOW}"
            )
        ],
        only_moved=True,
    ),
    Spelling(
        "`CuDNN{0}` is gone: write `keras.layers.{0}`.",
        r"^(?:Import|Attribute)Error: .*'CuDNN(LSTM|GRU)'",
        [Code(r"keras\.layers\.CuDNN(LSTM|GRU)")],
    ),
    Spelling(
        "`keras.wrappers.scikit_learn` is gone: write `keras.wrappers.SKLearnClassifier` or "
        "`SKLearnRegressor`, with a function of `(X, y)` that returns the compiled model.",
        r"No module named '(?:tensorflow\.)?keras\.wrappers\.scikit_learn'",
        [Code(rf"keras\.wrappers\.scikit_learn{_BELOW}")],
    ),
    Spelling(
        "`keras.preprocessing.text` is gone: `adapt` a `keras.layers.TextVectorization` to the "
        "texts, and call it on them before the model. It needs TensorFlow installed.",
        r"'keras\.preprocessing\.text'|'keras\.preprocessing' has no attribute 'text'",
        [Code(rf"keras\.preprocessing\.text{_BELOW}")],
        in_tf_keras=_BOTH_BACKENDS,
    ),
    Spelling(
        "`ImageDataGenerator` is gone: put layers such as `keras.layers.Rescaling` and "
        "`RandomFlip` in the model. For files, use `keras.utils.image_dataset_from_directory`.",
        r"^(?:Import|Attribute)Error: .*'ImageDataGenerator'",
        [Code(r"keras\.preprocessing\.image\.ImageDataGenerator")],
        in_tf_keras=_BOTH_BACKENDS,
    ),
    _backend(_SAME_IN_OPS, "write `keras.ops.{0}`"),
    _backend(
        "argmax|argmin|concatenate|expand_dims", "write `keras.ops.{0}`, by default `axis=-1`"
    ),
    _backend("binary_crossentropy|categorical_crossentropy", "write `keras.ops.{0}`"),
    _backend("pow", "write `keras.ops.power`"),
    _backend("flatten", "write `keras.ops.ravel`"),
    _backend("permute_dimensions", "write `keras.ops.transpose`"),
    _backend("constant", "write `keras.ops.convert_to_tensor`"),
    _backend("eval|get_value", "write `keras.ops.convert_to_numpy`"),
    _backend("set_value", "write `variable.assign(value)`"),
    _backend("int_shape", "write `x.shape`"),
    _backend("get_session|set_session|tensorflow_backend", "Keras 3 has no sessions, so delete it"),
)

_OF_TALOS = (
    *(
        Spelling(f"A scan has no `{option}=`. {cure}", code=[Code(_SCAN, option)])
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
        [Code(r"talos\.[\w.]*lr_normalizer", "", "")],
        beside=Code(r"keras\.optimizers\.[\w.]*(?:Nadam|Adadelta)"),
    ),
    Spelling(
        "`talos.model.layers` is gone: write `from talos.utils import hidden_layers`.",
        r"No module named 'talos\.model\.layers'",
        [Code(rf"talos\.model\.layers{_BELOW}")],
        only_moved=True,
    ),
    Spelling(
        "Talos's `live` is gone. Delete it, as a scan draws its own curves, or write "
        "`talos.callbacks.TrainingPlot()`.",
        r"name 'live' from 'talos|'talos\.utils' has no attribute 'live'|^AttributeError: live$",
        [Code(r"talos\.(?:utils\.)?live")],
    ),
    Spelling(
        "Talos's `{0}` is gone: write `talos.utils.metrics.f1score`, which reports 'f1score'.",
        r"^(?:Import|Attribute)Error: .*\b(fmeasure(?:_acc)?)\b",
        [Code(r"talos\.[\w.]*\.(fmeasure(?:_acc)?)")],
    ),
    Spelling(
        "Talos's `{0}_acc` is gone: write `talos.utils.metrics.{0}`.",
        r"^(?:Import|Attribute)Error: .*\b(precision|recall)_acc\b",
        [Code(r"talos\.[\w.]*\.(precision|recall)_acc")],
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
