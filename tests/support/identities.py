"""Cells that are run as after a restart, and what a scan would make of the difference."""

import importlib
import sys
from pathlib import Path

from support.scans import X, Y

from tpu_magic.common.notices import recording
from tpu_magic.data.splits import ScanData
from tpu_magic.identity.identity import Identity, versions


def cell(source):
    """Its variables. It may call `module(name, text)` to write a module of the user's."""
    namespace = {"__name__": "__main__", "module": _write_module}
    exec(source, namespace)
    return namespace


def _write_module(name, text):
    path = Path(name.replace(".", "/") + ".py")
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    for loaded in [each for each in sys.modules if each.split(".")[0] == name.split(".")[0]]:
        del sys.modules[loaded]
    importlib.invalidate_caches()


def identity_of(names):
    """The cell defines `model`, and may define `params` and a `stream`."""
    x, y = (names["stream"], None) if "stream" in names else (X, Y)
    with recording():
        data = ScanData.given(x, y, x, y, 0.3, False)
    return Identity(names["model"], data, {}, params=names.get("params"))


def history_from(identity):
    """That of a run which this identity has started."""
    return [identity.digests | versions()]


def compared(before, after):
    """How the second cell differs from a run that the first one started."""
    history = history_from(identity_of(cell(before)))
    return identity_of(cell(after)).compare(history)
