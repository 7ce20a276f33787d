"""Picking the Keras backend, and saying why it cannot use the TPU. Nothing here imports one.

Keras reads its backend once, when it is imported.
"""

import json
import os
import sys
from importlib import metadata
from pathlib import Path

from tpu_magic.backends import installed
from tpu_magic.backends.detection import Tpu, find_tpu
from tpu_magic.common.notices import inform, notify_once_per_process


def choose_backend() -> str:
    """The backend that Keras has, or will have. Where that is still open, settle it."""
    tpu = find_tpu()
    if problem := backend_set_too_late():
        notify_once_per_process(problem)
    backend = _imported_backend() or os.environ.get("KERAS_BACKEND") or _pick(tpu)
    if backend == "tensorflow" and tpu and _needs_plugin(tpu) and "tensorflow" not in sys.modules:
        _prepare_plugin()
    return backend


def _imported_backend() -> str | None:
    keras = sys.modules.get("keras")
    return keras.backend.backend() if hasattr(keras, "backend") and keras else None


def backend_set_too_late() -> str | None:
    backend, asked = _imported_backend(), os.environ.get("KERAS_BACKEND")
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
    return backend == "jax" or (
        backend == "tensorflow" and bool(installed.version("tensorflow-tpu"))
    )


def _keras_own_choice() -> str:
    home = os.path.expanduser("~")
    default = Path(home if os.access(home, os.W_OK) else "/tmp", ".keras")
    folder = Path(os.path.expanduser(os.environ.get("KERAS_HOME", default)))
    try:
        return str(json.loads((folder / "keras.json").read_text())["backend"])
    except (OSError, ValueError, KeyError, TypeError):
        return "tensorflow"


def _needs_plugin(tpu: Tpu) -> bool:
    """From v5e on, TensorFlow reaches the chip through libtpu as a pluggable device."""
    return tpu.generation not in (None, "v2", "v3", "v4")


def _prepare_plugin() -> None:
    if installed.version("tensorflow-tpu") and (library := installed.libtpu_path()):
        os.environ.setdefault("PJRT_DEVICE", "TPU")
        os.environ.setdefault("NEXT_PLUGGABLE_DEVICE_USE_C_API", "true")
        os.environ.setdefault("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", str(library))


def software_obstacle(tpu: Tpu, backend: str) -> str | None:
    """The cause and the cure, if this kernel is set up in a way that leaves the TPU unused."""
    if _can_drive(backend, tpu):
        return _jax_obstacle() if backend == "jax" else _plugin_obstacle(tpu)
    if tpu.address:
        cure = _switch_to("tensorflow")
        if not installed.importable("tensorflow"):
            cure = "Run `%pip install tensorflow` and restart the kernel."
        return f"only TensorFlow can drive a TPU node, and Keras runs on {backend}. {cure}"
    if backend == "tensorflow":
        return (
            f"this is a CPU build of TensorFlow. {_switch_to('jax')} To stay on TensorFlow, "
            "install tensorflow-tpu in its place."
        )
    return None  # Another backend is refused when it is loaded.


def _jax_obstacle() -> str | None:
    jax = sys.modules.get("jax")
    platforms = jax.config.jax_platforms if jax else os.environ.get("JAX_PLATFORMS")
    if platforms and platforms.split(",")[0] != "tpu":
        return f"JAX_PLATFORMS={platforms} hides it. Unset that variable and restart the kernel."
    if not installed.importable("libtpu") and not os.environ.get("TPU_LIBRARY_PATH"):
        return "libtpu is not installed. Run `%pip install 'jax[tpu]'` and restart the kernel."
    return None


def _plugin_obstacle(tpu: Tpu) -> str | None:
    if not _needs_plugin(tpu) or "TF_PLUGGABLE_DEVICE_LIBRARY_PATH" in os.environ:
        return None
    if not installed.libtpu_path():
        return "libtpu is not installed. Run `%pip install libtpu` and restart the kernel."
    return (
        "TensorFlow was already imported, without the plug-in that this chip needs. Restart the "
        "kernel, and run `%load_ext tpu_magic` before importing TensorFlow or Keras."
    )


def _switch_to(backend: str) -> str:
    if os.environ.get("KERAS_BACKEND") not in (None, "", backend):
        return (
            f"KERAS_BACKEND asks for {os.environ['KERAS_BACKEND']}: unset it, or set it to "
            f"{backend!r}, and restart the kernel."
        )
    return (
        f"Keras was already imported with {_imported_backend()}: restart the kernel, and run "
        f"`%load_ext tpu_magic` before importing Keras, so that it can pick {backend}."
    )


def libtpu_mismatch() -> str | None:
    """A warning, if the installed libtpu is not the one that tensorflow-tpu was built for."""
    from packaging.requirements import Requirement

    tensorflow, libtpu = installed.version("tensorflow-tpu"), installed.version("libtpu")
    if not tensorflow or not libtpu:
        return None
    for needed in map(Requirement, metadata.requires("tensorflow-tpu") or ()):
        if needed.name == "libtpu" and not needed.specifier.contains(libtpu, prereleases=True):
            return (
                f"TensorFlow and libtpu do not match: tensorflow-tpu {tensorflow} needs "
                f"libtpu{needed.specifier}, and {libtpu} is installed. Run `%pip install "
                f"'libtpu{needed.specifier}'` and restart the kernel, or use the JAX backend."
            )
    return None
