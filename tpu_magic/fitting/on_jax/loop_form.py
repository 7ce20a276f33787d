"""Whether a step runs in a loop on the device, or is called from Python for each batch."""

from dataclasses import dataclass
from typing import Any

from tpu_magic.fitting.caches import cache
from tpu_magic.fitting.on_jax.tracing import Computation

# Above this, calling from Python costs a few percent at most, so a loop has nothing to win.
_SLOW_STEP_SECONDS = 0.002
# About what a second program takes to compile: the other form is not tried for less.
_WORTH_A_TRY_SECONDS = 1.0


@dataclass
class LoopForm:
    """The choice for one computation. It starts from the device and is corrected by the clock.

    XLA's CPU compiler runs some operations several times slower inside a loop. Convolutions are
    known to be among them; any others show as a slow step, and get the other form measured.
    """

    looped: bool
    settled: bool
    _loop_seconds: float = 0.0
    _loop_steps: int = 0

    def record(self, looped: bool, steps: int, seconds: float) -> None:
        if looped:
            self._loop_seconds += seconds
            self._loop_steps += steps
            slow = self._loop_seconds > _SLOW_STEP_SECONDS * self._loop_steps
            self.looped = not (slow and self._loop_seconds > _WORTH_A_TRY_SECONDS)
            self.settled = not slow
        else:
            self.looped = self._loop_seconds / self._loop_steps < seconds / steps
            self.settled = True


def loop_form(computation: Computation, device: Any) -> LoopForm:
    """The process's one choice for this computation."""
    forms = cache("JAX loop forms")
    if computation.key not in forms:
        on_cpu = device.platform == "cpu"
        looped = not (on_cpu and computation.uses("conv_general_dilated"))
        forms[computation.key] = LoopForm(looped, settled=not (on_cpu and looped))
    return forms[computation.key]
