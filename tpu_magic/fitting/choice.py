"""Choosing the engine of the backend that Keras runs on, without importing the other."""

from typing import Any

import keras

from tpu_magic.fitting.engine import Devices, Engine


def engine_for(model: Any, devices: Devices) -> Engine:
    if keras.config.backend() == "jax":
        from tpu_magic.fitting.on_jax.engine import JaxEngine

        return JaxEngine(model)
    from tpu_magic.fitting.on_tensorflow.engine import TensorFlowEngine

    return TensorFlowEngine(model, devices)
