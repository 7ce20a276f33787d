"""What `%tpu` shows."""

import platform

from tpu_magic.backends import installed
from tpu_magic.backends.choice import backend_set_too_late
from tpu_magic.backends.detection import find_tpu
from tpu_magic.connection import Runtime, describe_devices

_TENSORFLOW = ("tensorflow-tpu", "tensorflow", "tensorflow-cpu", "tf-nightly")


def report(runtime: Runtime) -> str:
    """The devices, the versions and each problem again, because notebooks hide warnings."""
    tpu = find_tpu()
    if tpu is None:
        found = "none found"
    else:
        found = f"{tpu}, {'in use' if runtime.kind == 'tpu' else 'NOT in use'}"
    rows = [
        ("Devices", describe_devices(runtime)),
        ("TPU", found),
        ("Backend", runtime.backend),
        ("Versions", _versions()),
    ]
    problems = [*runtime._problems, backend_set_too_late()]
    rows += [("Problem", text) for text in problems if text]
    return "\n".join(f"{label + ':':<10}{text}" for label, text in rows)


def _versions() -> str:
    versions = {
        "tpu_magic": installed.version("tpu_magic"),
        "Python": platform.python_version(),
        "Keras": installed.version("keras"),
        "JAX": installed.version("jax"),
        **{name: installed.version(name) for name in _TENSORFLOW},
        "libtpu": installed.version("libtpu", "libtpu-nightly"),
        "Talos": installed.version("talos"),
        "IPython": installed.version("ipython"),
    }
    return ", ".join(f"{name} {version}" for name, version in versions.items() if version)
