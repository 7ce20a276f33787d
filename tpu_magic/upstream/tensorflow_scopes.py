"""TensorFlow's refusal to open one strategy's scope inside another's."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

from tpu_magic.common.patching import patched
from tpu_magic.upstream.names import PrivateName

_REFUSE = PrivateName("tensorflow.python.distribute.distribute_lib", "_wrong_strategy_scope")


def explaining_mixed_strategies(explain: Callable[[], Exception]) -> AbstractContextManager[None]:
    """In a block, raise `explain()` in place of "Mixing different tf.distribute.Strategy..."."""
    refuse = _REFUSE.get()

    def explained(strategy: Any, context: Any) -> None:
        try:
            refuse(strategy, context)
        except RuntimeError as error:
            if "Mixing different" not in str(error):
                raise
            raise explain() from None

    return patched(import_module(_REFUSE.home), _REFUSE.name, explained)
