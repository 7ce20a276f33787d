from tpu_magic.explorer.summary import activity

__all__ = ["activity"]
