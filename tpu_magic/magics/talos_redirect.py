from tpu_magic.magics.commands import redirecting_talos

__all__ = ["redirecting_talos"]
