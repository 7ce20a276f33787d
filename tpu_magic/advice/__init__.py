"""What to change in the next scan, worked out from a scan's stored trials."""

from tpu_magic.advice.advising import advise, condensed

__all__ = ["advise", "condensed"]
