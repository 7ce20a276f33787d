"""What to change in the next scan, worked out from a scan's stored trials."""

from tpu_magic.advice.advising import Advice, advise
from tpu_magic.advice.findings import Finding

__all__ = ["Advice", "Finding", "advise"]
