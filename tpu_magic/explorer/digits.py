from tpu_magic.explorer.labels import digits_to_tell_apart

__all__ = ["digits_to_tell_apart"]
