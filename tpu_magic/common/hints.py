"""One-line hints for errors that old notebooks run into. The error itself is left as it is."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from tpu_magic.common.errors import TpuMagicError

_NO_TENSORFLOW = (
    "TensorFlow is not installed, and Keras does not need it: write `import keras`, and `keras.` "
    "for `tf.keras.`. For `tf.data`, run `%pip install tensorflow-cpu 'numpy<2.6'`."
)

# Patterns for "ExceptionName: message". The first match wins.
_HINTS = {
    r"No module named 'tensorflow'": _NO_TENSORFLOW,
    r"^AttributeError: 'builtin_function_or_method' object has no attribute '_tf_api_names'": (
        "This TensorFlow cannot be imported beside NumPy 2.6, and Keras imports it on JAX too. Run "
        "`%pip install 'numpy<2.6'`, and restart the kernel."
    ),
    r"^ValueError: .*['\" ]logcosh\b": "Keras 3 spells 'logcosh' as 'log_cosh'.",
    r"not recognized: \{.*'lr':|Optimizer.*keyword argument 'lr'": (
        "Keras 3 optimizers take `learning_rate=`, not `lr=`."
    ),
    r"object has no attribute 'lr'": "Keras 3 calls `optimizer.lr` `optimizer.learning_rate`.",
    r"has no attribute '(fit|evaluate|predict)_generator'": (
        r"Keras 3 has no `\1_generator`: pass the generator to `\1`."
    ),
    r"has no attribute 'predict_classes'": (
        "Keras 3 has no `predict_classes`: write `model.predict(x).argmax(axis=-1)`."
    ),
    r"^KeyError: .*'((?:val_)?)acc'|^ValueError: .*monitor=((?:val_)?)acc\b": (
        r"With `metrics=['accuracy']`, Keras 3 reports '\1\2accuracy', not '\1\2acc'."
    ),
    r"keras\.optimizers\.legacy` is not supported": (
        "Keras 3 has no legacy optimizers: write `keras.optimizers.Adam`, and so on."
    ),
    r"^KeyError: 'COLAB_TPU_ADDR'": (
        "This is old TPU set-up code: Colab's TPUs no longer have an address. Delete the line, and "
        "put `%%tpu` on top of the cells that connect or that use the model."
    ),
    r"Please provide a TPU Name|No OpKernel.*ConfigureDistributedTPU": (
        "This is old TPU set-up code. Delete it, or put `%%tpu` on top of the cell that has it."
    ),
    r"module 'tensorflow' has no attribute 'contrib'": (
        "`tf.contrib` is gone. Delete any `keras_to_tpu_model` call, and put `%%tpu` on top of the "
        "cell that builds the model."
    ),
    r"Mixing different tf\.distribute\.Strategy objects|Must not nest tf\.distribute": (
        "Two strategies are in use. Delete the code that makes your own, run `del strategy`, and "
        "build, compile and fit the model under `%%tpu`."
    ),
    r"'JaxStrategy' object has no attribute '(\w+)'": (
        r"On JAX, `strategy` has no `\1`, only `scope()` and `num_replicas_in_sync`. Pass your "
        "data straight to `fit`, or set KERAS_BACKEND=tensorflow."
    ),
}


def hint_for(error: BaseException) -> str | None:
    """A line that helps with `error`, or with an error that it was raised from."""
    seen = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        if not isinstance(cause, TpuMagicError) and (hint := _match(cause)):
            return f"Hint: {hint}"
        cause = cause.__cause__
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


def _match(error: BaseException) -> str | None:
    if isinstance(error, NameError) and error.name == "tf" and "tensorflow" not in sys.modules:
        return None if find_spec("tensorflow") else _NO_TENSORFLOW
    try:
        text = f"{type(error).__name__}: {error}"
    except Exception:  # A broken `__str__` must not replace the error that the user has to see.
        return None
    for pattern, hint in _HINTS.items():
        if match := re.search(pattern, text):
            return match.expand(hint)
    return None
