"""Picking the Keras backend, which Keras reads once, when it is imported."""

import json
import os
import sys
from pathlib import Path

from tpu_magic.backends import installed
from tpu_magic.backends.detection import Tpu, find_tpu
from tpu_magic.common.notices import inform
from tpu_magic.common.process import notify_once_per_process


def choose_backend() -> str:
    """The backend that Keras has, or will have. Where that is still open, settle it."""
    tpu = find_tpu()
    if problem := backend_set_too_late():
        notify_once_per_process(problem)
    backend = imported_backend() or os.environ.get("KERAS_BACKEND") or _pick(tpu)
    if backend == "tensorflow" and tpu:
        _prepare_tensorflow(tpu)
    return backend


def imported_backend() -> str | None:
    keras = sys.modules.get("keras")
    return keras.backend.backend() if hasattr(keras, "backend") and keras else None


def backend_set_too_late() -> str | None:
    backend, asked = imported_backend(), os.environ.get("KERAS_BACKEND")
    if not backend or not asked or asked == backend:
        return None
    return (
        f"KERAS_BACKEND is {asked!r}, but Keras was already imported with {backend!r}, which "
        "stays in use. To change it, restart the kernel and set it before Keras is imported."
    )


def _pick(tpu: Tpu | None) -> str:
    own = _keras_own_choice()
    candidates = [name for name in (own, "jax", "tensorflow") if installed.importable(name)]
    able = [name for name in candidates if tpu and _can_drive(name, tpu)]
    # Only one framework can own the chip, and one that is imported may have taken it.
    able.sort(key=lambda name: name not in sys.modules)
    backend = next(iter(able or candidates), own)
    if backend != own:
        os.environ["KERAS_BACKEND"] = backend
        if own not in candidates:
            reason = f"{own} is not installed"
        elif own not in able:
            reason = f"the installed {own} cannot drive the {tpu}"
        else:
            reason = f"it is already imported and may hold the {tpu}"
        notify_once_per_process(f"Keras will run on {backend}, because {reason}.", inform)
    return backend


def _can_drive(backend: str, tpu: Tpu) -> bool:
    if tpu.address:
        return backend == "tensorflow"
    return backend == "jax" or (backend == "tensorflow" and installed.has_tpu_tensorflow())


def _keras_own_choice() -> str:
    home = os.path.expanduser("~")
    default = Path(home if os.access(home, os.W_OK) else "/tmp", ".keras")
    folder = Path(os.path.expanduser(os.environ.get("KERAS_HOME", default)))
    try:
        return str(json.loads((folder / "keras.json").read_text())["backend"])
    except (OSError, ValueError, KeyError, TypeError):
        return "tensorflow"


def needs_plugin(tpu: Tpu) -> bool:
    """From v5e on, TensorFlow reaches the chip through libtpu as a pluggable device."""
    return tpu.generation not in (None, "v2", "v3", "v4")


def _prepare_tensorflow(tpu: Tpu) -> None:
    if "tensorflow" in sys.modules or not needs_plugin(tpu) or not installed.has_tpu_tensorflow():
        return
    if library := installed.libtpu_path():
        os.environ.setdefault("PJRT_DEVICE", "TPU")
        os.environ.setdefault("NEXT_PLUGGABLE_DEVICE_USE_C_API", "true")
        os.environ.setdefault("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", str(library))
