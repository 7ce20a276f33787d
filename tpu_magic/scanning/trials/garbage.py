"""When to free finished models.

A Keras model is full of reference cycles, so only a full collection frees it, and Python does
not count device memory in deciding when to run one. One takes longer than a small trial.
"""

import gc

_MOST_BYTES = 32 << 20
# What a model's Python objects and traced functions weigh, beside its variables.
_BYTES_OF_ANY_MODEL = 256 << 10
_LONG_TRIAL_SECONDS = 10

_uncollected_bytes = 0


def collect_if_worthwhile(model_bytes: int | None, trial_seconds: float) -> None:
    """`model_bytes` is None after a failure, which may have been for want of memory."""
    global _uncollected_bytes
    _uncollected_bytes += _MOST_BYTES if model_bytes is None else model_bytes + _BYTES_OF_ANY_MODEL
    if _uncollected_bytes >= _MOST_BYTES or trial_seconds >= _LONG_TRIAL_SECONDS:
        gc.collect()
        _uncollected_bytes = 0
