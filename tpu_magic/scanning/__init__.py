"""Scans: Talos's vocabulary, in a trial loop that resumes, searches and survives failures."""

from tpu_magic.scanning.entry import scan
from tpu_magic.scanning.result import ScanResult
from tpu_magic.scanning.run_list import load

__all__ = ["ScanResult", "load", "scan"]
