"""The result of a scan: its tables, its models, and what Talos's commands read."""

from tpu_magic.scanning.result.live import LiveParts
from tpu_magic.scanning.result.loading import load
from tpu_magic.scanning.result.scan_result import ScanResult
from tpu_magic.scanning.result.talos_files import write_talos_files

__all__ = ["LiveParts", "ScanResult", "load", "write_talos_files"]
