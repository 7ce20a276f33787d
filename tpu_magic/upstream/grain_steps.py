"""What a step of a grain pipeline keeps of its arguments, which has no public form."""

from functools import cached_property
from typing import Any

# These change as it is read, repeat its other attributes, or change only the speed. The list is
# safe when a release renames an entry: the digest then differs, and a new run starts with a notice.
_NEUTRAL = (
    *("_stats", "_generator_cache", "_lock", "has_child", "_record_metrics", "_dataset"),
    *("_read_options", "_prefetch_buffer_size", "_mp_context", "_parallel_batch_executor"),
    *("_readers", "_reader_locks", "_read_instructions", "_reader_options_string"),
)


def is_step(value: Any) -> bool:
    """Whether it is a data set, source, sampler, transform or loader of grain's, or extends one."""
    kinds = () if isinstance(value, type) else type(value).__mro__
    return any(str(kind.__module__).startswith("grain.") for kind in kinds)


def arguments(step: Any) -> dict[str, Any]:
    """All attributes that could bear on the rows, the steps before it included."""
    return {
        name: value
        for name, value in sorted(vars(step).items())
        if name not in _NEUTRAL and not isinstance(getattr(type(step), name, None), cached_property)
    }
