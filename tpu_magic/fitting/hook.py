"""The hook on `keras.Model`, which exists only while a scope is open."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from tpu_magic.common.notices import notify_once_per_process
from tpu_magic.common.patching import wrapped
from tpu_magic.data.table import PARTS, with_class_weights
from tpu_magic.fitting import keras_patches, loops
from tpu_magic.fitting.context import current_context
from tpu_magic.fitting.engine import FitScope
from tpu_magic.fitting.feeds import read_table
from tpu_magic.upstream.keras_trainer import ASSERT_COMPILED

_METHODS: dict[str, Callable[..., Any]] = {
    "fit": loops.fit,
    "evaluate": loops.evaluate,
    "predict": loops.predict,
}
_ON_BATCH = {"train_on_batch": "train", "test_on_batch": "test", "predict_on_batch": "predict"}
_IN_ANOTHER_THREAD = (
    "A model is trained in another thread, where it runs as in plain Keras: on one device, without "
    "the fast path. The scope belongs to the thread that opened it. Train in that thread (in "
    "Optuna, `n_jobs=1`), or start the other's function with `with tpu_magic.connect().scope():`."
)
_open_scopes: list[FitScope] = []


@contextmanager
def safe_fitting(strategy: Any, *, remote: bool = False) -> Iterator[None]:
    """Hook `keras.Model` for a block that runs in `strategy`'s scope. Blocks may nest.

    `remote` says that the devices belong to a TPU node, which cannot call back into Python.
    """
    replicas = int(strategy.num_replicas_in_sync)
    with ExitStack() as stack:
        for name in (*_METHODS, *_ON_BATCH):
            stack.enter_context(wrapped(keras.Model, name, functools.partial(_method, name)))
        stack.enter_context(wrapped(keras.layers.RNN, "call", keras_patches.allowing_short_batches))
        stack.enter_context(wrapped(keras.Optimizer, "__init__", keras_patches.noting_decay))
        if keras.config.backend() == "jax":
            from tpu_magic.fitting.on_jax import carrying, compiler, frozen, initializers
            from tpu_magic.fitting.on_jax.engine import JaxEngine

            scope = FitScope(replicas, remote, JaxEngine, frozen.unshare)
            compiler.keep_programs_on_disk()
            stack.enter_context(initializers.sharing_programs())
            stack.enter_context(keras_patches.keeping_layer_metrics())
            stack.enter_context(carrying.in_step_functions())
        else:
            from tpu_magic.fitting.on_tensorflow.engine import TensorFlowEngine

            scope = FitScope(replicas, remote, lambda model: TensorFlowEngine(model, strategy))
        _open_scopes.append(scope)
        stack.callback(_open_scopes.remove, scope)
        yield


def _method(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    loop = _METHODS.get(name) or functools.partial(_on_batch, _ON_BATCH[name], original)
    names = list(inspect.signature(original).parameters)[1:]

    @functools.wraps(original)
    def method(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        scopes = _open_scopes[::-1]
        for scope in scopes:
            if scope.thread == threading.get_ident():
                arguments = dict(zip(names, args, strict=False)) | kwargs
                current_context().observer.on_call(name, model, arguments)
                return loop(scope, model, *args, **kwargs)
        if scopes and name in ("fit", "train_on_batch"):
            notify_once_per_process(_IN_ANOTHER_THREAD)
        return original(model, *args, **kwargs)

    return method


def _on_batch(
    phase: str,
    original: Callable[..., Any],
    scope: FitScope,
    model: keras.Model,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`train_on_batch` and its relatives: one batch, of any size, as it is.

    Keras's own methods do the work, because releases differ in whether they reset the metrics. On
    one device they need no help.
    """
    scope.unshare(model)
    if scope.replicas == 1:
        return original(model, *args, **kwargs)
    options = inspect.signature(original).bind(model, *args, **kwargs).arguments
    del options["self"]
    batch = read_table(model, {part: options.pop(part, None) for part in PARTS}).take(slice(None))
    if class_weight := options.pop("class_weight", None):
        batch = with_class_weights(batch, class_weight)
    if phase != "predict":
        ASSERT_COMPILED.of(model)(f"{phase}_on_batch")
    method = functools.partial(original, model, **options)
    return scope.engine_for(model).single_batch(phase, batch, method)
