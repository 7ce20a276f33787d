"""The result of a scan: its tables, its models, and what Talos's commands read."""

from tpu_magic.scanning.result.scan_result import ScanResult

__all__ = ["ScanResult"]
