from tpu_magic.magics.commands import report

__all__ = ["report"]
