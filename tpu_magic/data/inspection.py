"""The old home of `refuse_wrapping`."""

from tpu_magic.data.device_types import refuse_wrapping

__all__ = ["refuse_wrapping"]
