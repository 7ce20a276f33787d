"""`%tpu`, `%%tpu` and `%%tpu_scan`. Their docstrings are what `%tpu?` shows."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

from tpu_magic.backends.choice import backend_set_too_late
from tpu_magic.common.notices import inform, notify
from tpu_magic.common.process import notify_once_per_process
from tpu_magic.common.scan_flags import ScanCell, scan_cell
from tpu_magic.connection import Runtime, connect
from tpu_magic.magics import flags
from tpu_magic.magics.cell import CompiledCell
from tpu_magic.magics.report import report
from tpu_magic.magics.talos_redirect import redirecting_talos

_NO_SCAN = """\
This `%%tpu_scan` cell started no scan. It needs a KerasTuner's `search`, or this form:

    %%tpu_scan
    scan = talos.Scan(x, y, params=p, model=model_function, experiment_name="name")

To run any other code on the devices, use `%%tpu`."""


def tpu_line(shell: Any, line: str) -> None:
    """Connect, once per kernel, and show the devices, the versions and anything that is wrong.

    Usage::

        %tpu [--emulate N]

    `--emulate N` rehearses on N virtual CPU devices. Run it before any model is built.
    """
    runtime = connect(**flags.parse(line, {"emulate": int}, "%tpu"))
    _bind_strategy(shell, runtime)
    print(report(runtime))


def tpu_cell(shell: Any, line: str, body: str) -> None:
    """Run the cell on every device, with safe `fit`, `evaluate` and `predict`.

    Usage::

        %%tpu
        model = keras.Sequential([...])
        model.compile("adam", "mse")
        model.fit(x, y, batch_size=20)
    """
    flags.parse(line, {}, "%%tpu")
    cell = CompiledCell(shell, "%%tpu", body)
    with _scope(shell):
        cell.run()


def tpu_scan_cell(shell: Any, line: str, body: str) -> None:
    """Like `%%tpu`, and each `talos.Scan(...)` or `tuner.search(...)` runs as a live scan.

    Usage::

        %%tpu_scan [--metric NAME] [--direction min|max] [--directory PATH] [--keep best]
                   [--cv N] [--repeats N] [--confirm N] [--search NAME] [--prune NAME]
                   [--time-limit 2h] [--round-limit N] [--seed N] [--keep-models N]
                   [--refit] [--constraints "COLUMN >= NUMBER, ..."]
                   [--retry] [--fresh] [--ignore-changes [NAME,NAME]]
                   [--together N] [--no-fast] [--workers N] [--cluster ADDRESS]
        scan = talos.Scan(x, y, params=p, model=model_function, experiment_name="name")

    Each option of `tpu_magic.scan` that is a number, a text or a switch has a flag, with hyphens.
    """
    options = flags.parse(line, flags.of_scan(), "%%tpu_scan")
    cell = CompiledCell(shell, f"%%tpu_scan {line}", body)
    with (
        _scope(shell),
        scan_cell(options) as scans,
        redirecting_talos(),
        _redirecting_tuners(body, scans),
    ):
        cell.run()
    if not scans.started_a_scan:
        notify(_NO_SCAN)


def _redirecting_tuners(body: str, scans: ScanCell) -> AbstractContextManager[None]:
    """KerasTuner is optional, and slow to import."""
    is_used = "keras_tuner" in sys.modules or "tuner" in body.lower()
    if not is_used or find_spec("keras_tuner") is None:
        return nullcontext()
    from tpu_magic.tuning import redirecting_tuners

    return redirecting_tuners(scans)


@contextmanager
def _scope(shell: Any) -> Iterator[None]:
    runtime = connect()
    _bind_strategy(shell, runtime)
    with runtime.scope():
        yield
    # Afterwards, because the cell itself may have set the variable.
    if problem := backend_set_too_late():
        notify_once_per_process(problem)


def _bind_strategy(shell: Any, runtime: Runtime) -> None:
    if shell.user_ns.setdefault("strategy", runtime.strategy) is not runtime.strategy:
        notify_once_per_process(
            "Your own variable `strategy` was left as it is. This kernel's strategy is "
            "`tpu_magic.connect().strategy`.",
            inform,
        )
