"""Connecting, once per process, and the scope in which models are distributed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tpu_magic.backends import choice, choose_backend, load_backend
from tpu_magic.backends.detection import Tpu, chip_holder, find_tpu
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import counted, inform, notify, saying_once
from tpu_magic.common.process import process_state
from tpu_magic.common.spellings import hinting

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
        from tpu_magic.fitting.hook import safe_fitting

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
    runtime = current_runtime() or (_open(find_tpu()) if emulate is None else _emulating(emulate))
    if emulate is not None and (runtime.kind, runtime.replicas) != ("cpu", emulate):
        raise TpuMagicError(
            f"This kernel has already started with {describe_devices(runtime)}, so it cannot "
            f"emulate {emulate}. Restart the kernel, and run `%tpu --emulate {emulate}` before "
            "anything builds a model or a tensor."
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


def _emulating(count: int) -> Runtime:
    name = choose_backend()
    backend = load_backend(name)
    adopted = backend.adopt()
    kind, strategy, remote = adopted or backend.emulate(count)
    return Runtime(kind, name, strategy.num_replicas_in_sync, strategy, remote, not adopted)


def _open(tpu: Tpu | None) -> Runtime:
    name = choose_backend()
    obstacle = choice.software_obstacle(tpu, name) if tpu else None
    problems = []
    if tpu and not obstacle:
        _refuse_unavailable(tpu)
        if name == "tensorflow" and not tpu.address and (mismatch := choice.libtpu_mismatch()):
            notify(mismatch)  # Before the import, which a wrong libtpu can crash.
            problems.append(mismatch)

    backend = load_backend(name)
    adopted = backend.adopt()
    try:
        kind, strategy, remote = adopted or backend.attach(None if obstacle else tpu)
    except Exception as error:
        if tpu is None:
            raise
        retry = "Run the cell again, or restart the runtime if that fails."
        cure = obstacle or "".join(problems) or retry
        raise TpuMagicError(f"Could not connect to the {tpu}: {error}\n{cure}") from error

    if tpu and kind != "tpu":
        cause = f"{name} started without it. Check that libtpu is the version it needs"
        if adopted:
            cause = "your own strategy, which was adopted, does not use it. Delete that code"
        cause = obstacle or f"{cause}, and restart the kernel."
        problems.append(f"A {tpu} is attached but unused: {cause}")
        notify(problems[-1])
    replicas = strategy.num_replicas_in_sync
    runtime = Runtime(kind, name, replicas, strategy, remote, _problems=tuple(problems))
    if tpu is None and kind != "tpu":
        inform(f"No TPU was found, so Keras runs on {describe_devices(runtime)}.")
    return runtime


def _refuse_unavailable(tpu: Tpu) -> None:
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
