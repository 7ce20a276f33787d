"""Keeping one program out of JAX's cache on disk, whose public switches are for all threads."""

import math
from contextlib import AbstractContextManager

from tpu_magic.upstream.names import PrivateName

_LEAST_SECONDS = PrivateName("jax._src.config", "persistent_cache_min_compile_time_secs")


def not_written_to_disk() -> AbstractContextManager[None]:
    """For what this thread compiles in the block."""
    return _LEAST_SECONDS.get()(math.inf)
