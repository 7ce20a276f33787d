"""Adopting a layer, model or optimizer that was made outside the scope."""

import gc
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from tpu_magic.fitting.engine import all_variables
from tpu_magic.upstream import keras_placement


def move_to_devices(model: Any, strategy: Any) -> None:
    """Give each variable that `strategy` did not make a copy on every replica, for good."""
    outsiders = {
        id(variable): variable
        for variable in all_variables(model)
        if not strategy.extended.variable_created_in_scope(variable.value)
    }
    if outsiders:
        moves = [(variable.value, _moved(variable)) for variable in outsiders.values()]
        # Other models may share the variables, and their graphs would read the old ones.
        for other in [item for item in gc.get_objects() if issubclass(type(item), keras.Model)]:
            variables = getattr(other, "variables", ())  # Its `__init__` may have failed.
            if other is model or any(id(variable) in outsiders for variable in variables):
                _forget_graphs(other)
                _rename_variables(other, moves)
        for optimizer in _optimizers(model):
            keras_placement.set_optimizer_strategy(optimizer, strategy)
    if model.distribute_strategy is not strategy or outsiders:
        keras_placement.set_model_strategy(model, strategy)
        _forget_graphs(model)


def _moved(variable: Any) -> Any:
    old = variable.value
    value = tf.convert_to_tensor(old.numpy(), old.dtype)
    new = tf.Variable(
        value,
        trainable=old.trainable,
        name=variable.name,
        synchronization=old.synchronization,
        aggregation=old.aggregation,
    )
    new.assign(value)  # A variable that is read as a sum over the replicas shares the value out.
    keras_placement.set_storage(variable, new)
    return new


def _forget_graphs(model: Any) -> None:
    model.train_function = model.test_function = model.predict_function = None


def _rename_variables(model: Any, moves: list[tuple[Any, Any]]) -> None:
    for optimizer in _optimizers(model):
        if optimizer.built:
            key = partial(keras_placement.optimizer_key, optimizer)
            keras_placement.rename_keys(optimizer, {key(old): key(new) for old, new in moves})


def _optimizers(model: Any) -> list[Any]:
    """Also those of a GAN, and the one inside a LossScaleOptimizer."""
    own = [value for value in vars(model).values() if isinstance(value, keras.Optimizer)]
    return own + [each.inner_optimizer for each in own if hasattr(each, "inner_optimizer")]
