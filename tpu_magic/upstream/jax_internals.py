"""What JAX has no public way for: two of its compiler's settings, and its tracers."""

import functools
import math
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

import jax

from tpu_magic.common.patching import patched
from tpu_magic.upstream.names import PrivateName

EXTRA_SWITCHES = "xla_backend_extra_options"  # A map of XLA's, which JAX has no argument for.

TRACER = PrivateName("jax.core", "Tracer")
_LEAST_SECONDS = PrivateName("jax._src.config", "persistent_cache_min_compile_time_secs")
_OPTIONS = PrivateName("jax._src.compiler", "get_compile_options", speeds_up="quick compiling")
# Protobuf tags, from the inside out: a map entry's key, DebugOptions.xla_backend_extra_options,
# ExecutableBuildOptionsProto.debug_options and CompileOptionsProto.executable_build_options.
_TAGS = (b"\x0a", b"\xa2\x1f", b"\x1a", b"\x1a")


def without_gradient(value: Any) -> Any:
    """What `jax.grad` would give for `value` as an auxiliary result.

    Its tracers hold the plain value as `primal`. Without that name, JAX reports a leaked tracer.
    """
    while hasattr(value, "primal"):
        value = value.primal
    return value


def not_written_to_disk() -> AbstractContextManager[None]:
    """For what this thread compiles in the block. JAX's public switches are for all threads."""
    return _LEAST_SECONDS.get()(math.inf)


def compile_with(lowered: jax.stages.Lowered, options: dict[str, Any]) -> jax.stages.Compiled:
    """`lowered.compile(options)`, where `EXTRA_SWITCHES` may list short switches with spaces."""
    original = _OPTIONS.get() if EXTRA_SWITCHES in options else None
    if original is None:
        return lowered.compile({k: v for k, v in options.items() if k != EXTRA_SWITCHES})
    original = getattr(original, "__wrapped__", original)  # Another compilation may be under way.

    @functools.wraps(original)
    def with_switches(*args: Any, env_options_overrides: Any = None, **kwargs: Any) -> Any:
        overrides = dict(env_options_overrides or {})
        switches = overrides.pop(EXTRA_SWITCHES, None)
        built = original(*args, env_options_overrides=overrides or None, **kwargs)
        if switches is None:  # Another thread's program.
            return built
        # A field that is appended to a serialised message is merged into it.
        return type(built).ParseFromString(built.SerializeAsString() + _fields(switches))

    with patched(import_module(_OPTIONS.home), _OPTIONS.name, with_switches):
        return lowered.compile(options)


def _fields(switches: str) -> bytes:
    fields = switches.encode().split()
    for tag in _TAGS:
        fields = [tag + bytes([len(field)]) + field for field in fields]
    return b"".join(fields)
