"""Why an attached TPU cannot be used, and the cure. Nothing here imports a framework."""

import os
import sys
from importlib import metadata

from tpu_magic.backends import installed
from tpu_magic.backends.choice import imported_backend, needs_plugin
from tpu_magic.backends.detection import Tpu, chip_holder
from tpu_magic.common.errors import TpuMagicError


def software_obstacle(tpu: Tpu, backend: str) -> str | None:
    """A warning, if this kernel is set up in a way that leaves the TPU unused."""
    cause = _cause(tpu, backend)
    return _unused(tpu, cause) if cause else None


def passed_over(tpu: Tpu, backend: str, *, by_user: bool) -> str:
    """A warning, for a TPU that had no known obstacle and is not among the devices."""
    if by_user:
        cause = "your own strategy, which was adopted, does not use it. Delete that code"
    else:
        cause = f"{backend} started without it. Check that libtpu is the version it needs"
    return _unused(tpu, f"{cause}, and restart the kernel.")


def refuse_unavailable(tpu: Tpu) -> None:
    """Raise where asking for the chip would hang or fail, and the CPU is not what was meant."""
    if tpu.hosts > 1:
        raise TpuMagicError(
            f"This machine is one of {tpu.hosts} hosts of a TPU pod, and multi-host pods are not "
            "supported. Use a single-host TPU, such as v5e-8."
        )
    if not tpu.address and (holder := chip_holder()):
        raise TpuMagicError(
            f"Another process (pid {holder}) holds the {tpu}, and only one can. Stop it, or shut "
            "down its notebook, and run this cell again."
        )


def libtpu_mismatch() -> str | None:
    """A warning, if the installed libtpu is not the one that tensorflow-tpu was built for."""
    from packaging.requirements import Requirement

    if not installed.has_tpu_tensorflow() or not (found := installed.version("libtpu")):
        return None
    for needed in map(Requirement, metadata.requires("tensorflow-tpu") or ()):
        if needed.name == "libtpu" and not needed.specifier.contains(found, prereleases=True):
            return (
                f"TensorFlow and libtpu do not match: tensorflow-tpu "
                f"{installed.version('tensorflow-tpu')} needs libtpu{needed.specifier}, and "
                f"{found} is installed. Run `%pip install 'libtpu{needed.specifier}'` and restart "
                "the kernel, or use the JAX backend."
            )
    return None


def _unused(tpu: Tpu, cause: str) -> str:
    return f"A {tpu} is attached but unused: {cause}"


def _cause(tpu: Tpu, backend: str) -> str | None:
    if tpu.address:
        if backend == "tensorflow":
            return None
        cure = _switch_to("tensorflow")
        if not installed.importable("tensorflow"):
            cure = "Run `%pip install tensorflow` and restart the kernel."
        return f"only TensorFlow can drive a TPU node, and Keras runs on {backend}. {cure}"
    if backend == "jax":
        return _jax_cause()
    if backend == "tensorflow":
        return _tensorflow_cause(tpu)
    return f"tpu_magic cannot drive it with {backend}. {_switch_to('jax')}"


def _jax_cause() -> str | None:
    jax = sys.modules.get("jax")
    platforms = jax.config.jax_platforms if jax else os.environ.get("JAX_PLATFORMS")
    if platforms and platforms.split(",")[0] != "tpu":
        return f"JAX_PLATFORMS={platforms} hides it. Unset that variable and restart the kernel."
    if not installed.importable("libtpu") and not os.environ.get("TPU_LIBRARY_PATH"):
        return "libtpu is not installed. Run `%pip install 'jax[tpu]'` and restart the kernel."
    return None


def _tensorflow_cause(tpu: Tpu) -> str | None:
    if not installed.has_tpu_tensorflow():
        return (
            f"this is a CPU build of TensorFlow. {_switch_to('jax')} To stay on TensorFlow, "
            "install tensorflow-tpu in its place."
        )
    if not needs_plugin(tpu) or "TF_PLUGGABLE_DEVICE_LIBRARY_PATH" in os.environ:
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
        f"Keras was already imported with {imported_backend()}: restart the kernel, and run "
        f"`%load_ext tpu_magic` before importing Keras, so that it can pick {backend}."
    )
