"""Keras on TensorFlow, distributed by `tf.distribute`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import tensorflow as tf

from tpu_magic.backends import Hardware
from tpu_magic.backends.detection import Tpu
from tpu_magic.common.patching import patched
from tpu_magic.common.process import process_state
from tpu_magic.upstream.keras_state import surviving_clear_session


def adopt() -> Hardware | None:
    strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else _in_notebook()
    if strategy is None:
        return None
    device = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0])
    kind = (device.device_type or "cpu").lower()
    return Hardware(kind, strategy, remote=kind == "tpu" and device.job not in (None, "localhost"))


def emulate(count: int) -> Hardware:
    cpu = tf.config.list_physical_devices("CPU")[0]
    # Once TensorFlow has started this fails, but it may have enough devices all the same.
    with suppress(RuntimeError):
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * count
        )
    return _spanning("cpu", tf.config.list_logical_devices("CPU")[:count])


def attach(tpu: Tpu | None) -> Hardware:
    if tpu:
        strategy = tf.distribute.TPUStrategy(_initialised_resolver(tpu))
        return Hardware("tpu", strategy, remote=tpu.address is not None)
    if gpus := tf.config.list_logical_devices("GPU"):
        return _spanning("gpu", gpus)
    return _spanning("cpu", tf.config.list_logical_devices("CPU"))


@contextmanager
def scope(strategy: Any) -> Iterator[None]:
    def is_worth_showing(record: logging.LogRecord) -> bool:
        """A notebook would show several "Reduce to ..." lines for each model."""
        return record.levelno > logging.INFO or not str(record.msg).startswith("Reduce to ")

    tf.get_logger().addFilter(is_worth_showing)
    try:
        with (
            # `clear_session()` calls this, and the graph that it discards holds the open scopes.
            patched(tf.compat.v1, "reset_default_graph", lambda: None),
            surviving_clear_session(),
            strategy.scope(),
        ):
            yield
    finally:
        tf.get_logger().removeFilter(is_worth_showing)


def on_cpu() -> AbstractContextManager[object]:
    return nullcontext() if tf.distribute.has_strategy() else tf.device("/CPU:0")


def _initialised_resolver(tpu: Tpu) -> Any:
    # Initialising a second time would discard the TPU's variables.
    state = process_state()
    if "tpu_resolver" not in state:
        # With any other name, the resolver would ask a cloud metadata server.
        name = f"grpc://{tpu.address}" if tpu.address else "local"
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(name)
        if tpu.address:
            tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        state["tpu_resolver"] = resolver
    return state["tpu_resolver"]


def _spanning(kind: str, devices: list[Any]) -> Hardware:
    # Under any strategy but the default one, Keras goes without XLA. A lone CPU beside a GPU
    # needs a real one all the same, or TensorFlow would pick the GPU.
    if len(devices) == 1 and (kind == "gpu" or not tf.config.list_logical_devices("GPU")):
        return Hardware(kind, tf.distribute.get_strategy())
    # The default reduction fails with `steps_per_execution > 1`.
    reduction = tf.distribute.ReductionToOneDevice()
    names = [device.name for device in devices]
    return Hardware(kind, tf.distribute.MirroredStrategy(names, cross_device_ops=reduction))


def _in_notebook() -> Any:
    """A strategy of an earlier cell: the user's models may belong to it."""
    names = vars(sys.modules["__main__"])
    candidates = [names.get("strategy")]
    # Of several, the newest. Names with an underscore are IPython's old outputs.
    candidates += [value for name, value in reversed(names.items()) if not name.startswith("_")]
    default = tf.distribute.get_strategy()
    for value in candidates:
        if issubclass(type(value), tf.distribute.Strategy) and value is not default:
            return value
    return None
