"""Made-up machines: a PCI bus, processes, variables and installed packages."""

import os
import socket
import sys
from importlib import metadata
from types import SimpleNamespace

from tpu_magic.backends import detection, installed
from tpu_magic.common import process

_VARIABLES = ("COLAB_", "TPU_", "KAGGLE_", "ISTPUVM", "JAX_PLATFORMS", "KERAS_", "PJRT_")
_PLUGIN_VARIABLES = ("NEXT_PLUGGABLE_", "TF_PLUGGABLE_")
V5E = "0x0063"


class Machine:
    """Starts with no chip, no package, no connection and no way to open a socket."""

    def __init__(self, folder, monkeypatch):
        self._folder = folder
        self._monkeypatch = monkeypatch
        self._versions = {}
        self._modules = set()
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_VARIABLES + _PLUGIN_VARIABLES)
        }
        self.env["KERAS_HOME"] = str(folder)
        monkeypatch.setattr(os, "environ", self.env)
        monkeypatch.setattr(detection, "PCI_DEVICES", folder / "pci")
        monkeypatch.setattr(detection, "PROCESSES", folder / "proc")
        monkeypatch.setattr(process, "_NAME", f"_state_of_{folder.name}")
        monkeypatch.setattr(installed, "importable", self._modules.__contains__)
        monkeypatch.setattr(installed, "version", self._version)
        monkeypatch.setattr(installed, "libtpu_path", self._libtpu_path)
        for name in ("socket", "getaddrinfo"):
            monkeypatch.setattr(socket, name, _refuse_network)

    def plug(self, device, subsystem="0x0000", vendor="0x1ae0", count=1):
        bus = self._folder / "pci"
        bus.mkdir(exist_ok=True)
        for _ in range(count):
            slot = bus / f"0000:00:{len(list(bus.iterdir())):02x}.0"
            slot.mkdir()
            files = {"vendor": vendor, "device": device, "subsystem_device": subsystem}
            for name, text in files.items():
                (slot / name).write_text(text + "\n")

    def open_in_process(self, pid, target):
        descriptors = self._folder / "proc" / str(pid) / "fd"
        descriptors.mkdir(parents=True, exist_ok=True)
        link = descriptors / str(len(list(descriptors.iterdir())))
        link.symlink_to(target)
        return link

    def install(self, *distributions, version="1.0"):
        for name in distributions:
            self._versions[name] = version
            self._modules.add(name.partition("-")[0])

    def install_tpu_tensorflow(self, libtpu):
        self.install("tensorflow-tpu", version="2.19.1")
        self.install("libtpu", version=libtpu)
        requires = ["numpy>=1.26", "libtpu~=0.0.14"]
        self._monkeypatch.setattr(metadata, "requires", {"tensorflow-tpu": requires}.get)

    def set_keras_default(self, backend):
        (self._folder / "keras.json").write_text(f'{{"backend": "{backend}"}}')

    def forget_imports(self):
        for name in ("keras", "jax", "tensorflow"):
            self._monkeypatch.delitem(sys.modules, name, raising=False)

    def import_keras(self, backend):
        keras = SimpleNamespace(backend=SimpleNamespace(backend=lambda: backend))
        self._monkeypatch.setitem(sys.modules, "keras", keras)

    def import_tensorflow(self):
        self._monkeypatch.setitem(sys.modules, "tensorflow", SimpleNamespace())

    def _version(self, *distributions):
        return next(filter(None, map(self._versions.get, distributions)), None)

    def _libtpu_path(self):
        return self._folder / "libtpu.so" if "libtpu" in self._modules else None


def _refuse_network(*args, **kwargs):
    raise AssertionError("Something reached for the network.")
