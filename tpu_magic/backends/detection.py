"""The passive look for a TPU: it reads files and variables, and never takes the chip."""

import os
import re
from dataclasses import dataclass
from glob import glob
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
PROCESSES = Path("/proc")

# Google's network cards and disks have this vendor too, so the device must be known as well.
_GOOGLE = "0x1ae0"
# By the device. v2 and v3 are one device, and differ in their subsystem.
_GENERATIONS = {"0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e", "0x0076": "7x"}
_GENERATIONS |= {"0x0027 0x004e": "v2", "0x0027 0x004f": "v3"}
_ACCELERATOR_TYPE = re.compile(r"(v[2-6](?:e|p|litepod)?|tpu7x)-\d+")
_TYPE_ALIASES = {"v5litepod": "v5e", "tpu7x": "7x"}
_CHIP_FILE = re.compile(r"/dev/(accel\d+|vfio/\d+)")


@dataclass(frozen=True)
class Tpu:
    """What was seen of a TPU."""

    platform: str
    generation: str | None = None
    address: str | None = None  # Only a remote TPU node has one.
    hosts: int = 1

    def __str__(self) -> str:
        if self.address:
            return f"TPU node at {self.address}"
        return f"TPU {self.generation} ({self.platform})"


def find_tpu() -> Tpu | None:
    """The TPU that is attached to this machine, if any."""
    generation = _generation_on_bus() or _generation_announced()
    if generation:
        hosts = [name for name in os.environ.get("TPU_WORKER_HOSTNAMES", "").split(",") if name]
        return Tpu(_platform(), generation, hosts=max(len(hosts), 1))
    address = os.environ.get("COLAB_TPU_ADDR", "").strip().removeprefix("grpc://")
    return Tpu("TPU node", address=address) if address else None


def chip_holder() -> int | None:
    """The id of another process that has a chip open which this one would use.

    Only links are read. Opening libtpu's lock file, and closing it, would drop our own lock.
    """
    links = filter(_leads_to_chip, glob(f"{PROCESSES}/[0-9]*/fd/*"))
    holders = [int(Path(link).parents[1].name) for link in links]
    # A forked child of ours inherits the open chip.
    return min(holders) if holders and os.getpid() not in holders else None


def _generation_on_bus() -> str | None:
    for slot in sorted(PCI_DEVICES.glob("*")):
        if _read(slot / "vendor") == _GOOGLE:
            device, subsystem = _read(slot / "device"), _read(slot / "subsystem_device")
            if generation := _GENERATIONS.get(device) or _GENERATIONS.get(f"{device} {subsystem}"):
                return generation
    return None


def _generation_announced() -> str | None:
    """What a hosted notebook says of itself, for a sandbox that hides the PCI bus."""
    if _platform() == "Cloud TPU VM":
        return None
    match = _ACCELERATOR_TYPE.fullmatch(os.environ.get("TPU_ACCELERATOR_TYPE", ""))
    return _TYPE_ALIASES.get(match[1], match[1]) if match else None


def _platform() -> str:
    # Kaggle comes first, as its images are built on Colab's and inherit their variables.
    if os.environ.get("KAGGLE_KERNEL_RUN_TYPE") or os.environ.get("ISTPUVM"):
        return "Kaggle"
    if os.environ.get("COLAB_TPU_1VM"):  # Present but empty on GPU runtimes.
        return "Colab"
    return "Cloud TPU VM"


def _leads_to_chip(link: str) -> bool:
    try:
        file = os.readlink(link)
    except OSError:
        return False
    if visible := os.environ.get("TPU_VISIBLE_CHIPS"):
        # The host is shared out, as Ray does. A vfio file's number does not tell which chip it
        # is, so there a clash is left for libtpu to report.
        return file in [f"/dev/accel{chip.strip()}" for chip in visible.split(",")]
    return _CHIP_FILE.fullmatch(file) is not None


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
