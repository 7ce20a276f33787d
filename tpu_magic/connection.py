"""Connecting, once per process, and the scope in which models are distributed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tpu_magic.backends import Hardware, choose_backend, load_backend, obstacles
from tpu_magic.backends.detection import Tpu, find_tpu
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.hints import hinting
from tpu_magic.common.notices import inform, notify, saying_once
from tpu_magic.common.process import process_state
from tpu_magic.common.words import counted

# Each device takes threads and a copy of the model. The largest single TPU host has 8.
MAX_EMULATED_DEVICES = 256


@dataclass(eq=False)  # Not frozen, because `%autoreload` sets the class of live instances.
class Runtime:
    """The devices of this process. `connect()` returns it.

    `kind` is "tpu", "gpu" or "cpu", and `backend` is "jax" or "tensorflow". `strategy` has
    `.scope()` and `.num_replicas_in_sync`, which equals `replicas`.
    """

    kind: str
    backend: str
    replicas: int
    strategy: Any = field(repr=False)
    _remote: bool = field(default=False, repr=False)
    _emulated: bool = field(default=False, repr=False)
    _problems: tuple[str, ...] = field(default=(), repr=False)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Run a block on every device, with safe `fit`, `evaluate` and `predict`, like `%%tpu`."""
        from tpu_magic.fitting import safe_fitting

        with (
            hinting(),
            saying_once(),
            load_backend(self.backend).scope(self.strategy),
            safe_fitting(self.strategy, remote=self._remote),
        ):
            yield


def connect(*, emulate: int | None = None) -> Runtime:
    """Connect to the TPU, else to the GPUs, else to the CPU, and return the runtime.

    A process connects once, and later calls return the same runtime. `emulate=N` rehearses on
    N virtual CPU devices; it must come before the first model or tensor is made.
    """
    if emulate is not None:
        from tpu_magic.common.arguments import positive_integer

        emulate = positive_integer("emulate", emulate)
        if emulate > MAX_EMULATED_DEVICES:
            raise TpuMagicError(
                f"`emulate` is {emulate}, and the limit is {MAX_EMULATED_DEVICES} devices. Pass "
                "the number that your TPU has: 1 on Colab, and 8 on Kaggle."
            )
    runtime = current_runtime() or _open(emulate)
    if emulate is not None and (runtime.kind, runtime.replicas) != ("cpu", emulate):
        raise TpuMagicError(
            f"This kernel already runs on {describe_devices(runtime)}, so it cannot emulate "
            f"{emulate}. Restart the kernel, and run `%tpu --emulate {emulate}` first."
        )
    process_state()["runtime"] = runtime
    return runtime


def current_runtime() -> Runtime | None:
    state = process_state()
    runtime = state.get("runtime")
    if runtime is not None and type(runtime) is not Runtime:  # This module was loaded anew.
        runtime = state["runtime"] = Runtime(**vars(runtime))
    return runtime


def describe_devices(runtime: Runtime) -> str:
    kind = "emulated CPU" if runtime._emulated else runtime.kind.upper()
    return counted(runtime.replicas, f"{kind} device")


def _open(emulate: int | None) -> Runtime:
    name = choose_backend()
    if emulate is None:
        return _open_real(name, find_tpu())
    backend = load_backend(name)
    if adopted := backend.adopt():
        return _runtime(name, adopted)
    return _runtime(name, backend.emulate(emulate), emulated=True)


def _open_real(name: str, tpu: Tpu | None) -> Runtime:
    obstacle = obstacles.software_obstacle(tpu, name) if tpu else None
    usable = None if obstacle else tpu
    mismatch = None
    if usable:
        obstacles.refuse_unavailable(usable)
        if (
            name == "tensorflow"
            and not usable.address
            and (mismatch := obstacles.libtpu_mismatch())
        ):
            notify(mismatch)  # Before the import, which a wrong libtpu can crash.

    backend = load_backend(name)
    adopted = backend.adopt()
    try:
        devices = adopted or backend.attach(usable)
    except Exception as error:
        if tpu is None:
            raise
        cure = obstacle or mismatch or "Run the cell again, or restart the runtime if that fails."
        raise TpuMagicError(f"Could not connect to the {tpu}: {error}\n{cure}") from error

    unused = None
    if tpu and devices.kind != "tpu":
        unused = obstacle or obstacles.passed_over(tpu, name, by_user=adopted is not None)
        notify(unused)
    runtime = _runtime(name, devices, problems=tuple(filter(None, [mismatch, unused])))
    if tpu is None and devices.kind != "tpu":
        inform(f"No TPU was found, so Keras runs on {describe_devices(runtime)}.")
    return runtime


def _runtime(
    backend: str, devices: Hardware, *, emulated: bool = False, problems: tuple[str, ...] = ()
) -> Runtime:
    kind, strategy, remote = devices
    return Runtime(
        kind, backend, strategy.num_replicas_in_sync, strategy, remote, emulated, problems
    )
