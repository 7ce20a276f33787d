"""Training many evaluations in one device call, from the unchanged model function.

Each evaluation runs in a greenlet (tasks.py), which pauses when `fit` is about to make a pass over
the data (pausing.py). The passes that wait for one program then run as one call (scheduler.py).
The runner (runner.py) gives the tasks their turns, each with its own random generators and
settings (process_state.py).

Under `together="auto"`, guards look for anything by which this could end otherwise than one at a
time (guards.py). All but the oldest evaluation then start again.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import keras

from tpu_magic.evaluation.evaluating import LocalRunner
from tpu_magic.evaluation.runner import Listener, Runner, Setup
from tpu_magic.upstream.keras_state import session
from tpu_magic.upstream.keras_variables import can_defer_values


@contextmanager
def open_together(setup: Setup, listener: Listener, device: str) -> Iterator[Runner]:
    """Inside the scope. Where nothing can train together, the runner is the plain one."""
    is_wanted = setup.together != 1 and setup.fast and keras.config.backend() == "jax"
    if not (is_wanted and session() is not None and can_defer_values()):
        yield LocalRunner(setup, listener, device)
        return
    from tpu_magic.evaluation.together.runner import TogetherRunner

    with TogetherRunner(setup, listener, device).opened() as runner:
        yield runner
