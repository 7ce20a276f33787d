"""Running each `talos.Scan(...)` as `tpu_magic.scan(...)`."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.patching import patched

_KERAS_BACKENDS = ("keras", "tensorflow", "tf", "tf.keras")


@contextmanager
def redirecting_talos() -> Iterator[None]:
    """Patch the class, not its names: that reaches every alias, and leaves none behind.

    `__new__` would be the natural hook, but CPython cannot take it off a class again.
    """
    from talos import Scan

    positional = list(inspect.signature(Scan.__init__).parameters.values())[1:]
    names = [each.name for each in positional if each.kind is each.POSITIONAL_OR_KEYWORD]

    @wraps(Scan.__init__)
    def become_result(self: Any, *args: Any, **kwargs: Any) -> None:
        from tpu_magic.scanning import scan

        if type(self) is not Scan:
            raise TpuMagicError(
                f"`{type(self).__name__}` is a subclass of `talos.Scan`, and `%%tpu_scan` would "
                "lose what it adds. Run it under `%%tpu`, or call `talos.Scan` itself."
            )
        if len(args) > len(names):
            raise TpuMagicError(f"`talos.Scan` takes at most {len(names)} positional arguments.")
        if kwargs.get("backend") in _KERAS_BACKENDS:  # A hint, which `AutoScan` passes on.
            del kwargs["backend"]
        result = scan(**dict(zip(names, args, strict=False)), **kwargs)
        self.__class__ = type(result)
        # Copied, because Python 3.13's collector can empty a `__dict__` that two objects share.
        vars(self).update(vars(result))

    with patched(Scan, "__init__", become_result):
        yield
