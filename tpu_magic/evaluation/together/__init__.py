"""Training many evaluations in one device call, from the unchanged model function.

Each evaluation runs in a greenlet (task.py), which pauses when `fit` is about to make a pass over
the data (pausing.py). The passes that wait for one program then run as one call (scheduler.py).
The runner (interleaving.py) gives the tasks their turns, each with its own random generators and
settings (process_state.py) and its own output (output.py).

Under `together="auto"`, guards look for anything by which this could end otherwise than one at a
time: in the code (code_checks.py), in memory (values.py) and outside the process (effects.py).
All but the oldest evaluation then start again (task_queue.py).
"""

from collections.abc import Iterator
from contextlib import contextmanager

import keras

from tpu_magic.evaluation.evaluating import LocalRunner
from tpu_magic.evaluation.runner import Listener, Runner, Setup
from tpu_magic.upstream.keras_session import Sessions
from tpu_magic.upstream.keras_variables import can_defer_values


@contextmanager
def open_together(setup: Setup, listener: Listener, device: str) -> Iterator[Runner]:
    """Inside the scope. Where nothing can train together, the runner is the plain one."""
    is_wanted = setup.together != 1 and setup.fast and keras.config.backend() == "jax"
    if not (is_wanted and Sessions().is_available and can_defer_values()):
        yield LocalRunner(setup, listener, device)
        return
    from tpu_magic.evaluation.together.interleaving import TogetherRunner

    with TogetherRunner(setup, listener, device).opened() as runner:
        yield runner
