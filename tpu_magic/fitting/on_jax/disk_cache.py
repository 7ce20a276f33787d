"""JAX's persistent compilation cache, so that a new kernel starts with the last one's programs."""

import os
from contextlib import suppress
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from tpu_magic.common.process import process_state
from tpu_magic.fitting.on_jax.state import Placement

MAX_BYTES = 512 << 20
MAX_FILES = 4096
# JAX's default of one second would leave out most programs of a small model.
_MIN_COMPILE_SECONDS = 0.05


def keep_programs_on_disk() -> None:
    """Once in a process, unless the user has set JAX's cache up or turned it off."""
    state = process_state()
    if state.get("disk cache chosen"):
        return
    state["disk cache chosen"] = True
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:
        return
    try:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(home, "tpu_magic", "jax").absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds code that will be run.
    except (OSError, RuntimeError):
        return  # Without a home or a disk, programs are only compiled again.
    if not os.access(folder, os.W_OK):
        return
    trim(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", _MIN_COMPILE_SECONDS)
    compilation_cache.reset_cache()  # JAX may already have decided that there is none.


def is_safe_on_disk(placement: Placement) -> bool:
    """A TPU is reported to crash on a stored program that leaves out its first chip (jax#38004)."""
    return placement.device.platform != "tpu" or placement.device.id == 0


def trim(folder: Path) -> None:
    """Keep the programs that were used last. JAX's own limit reads every entry at each write."""
    entries = []
    for path in folder.glob("*-cache"):
        with suppress(OSError):  # Another kernel may be trimming too.
            status = path.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    total = 0
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), start=1):
        total += size
        if total > MAX_BYTES or count > MAX_FILES or not size:
            with suppress(OSError):
                path.unlink()
