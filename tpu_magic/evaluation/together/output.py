"""Showing what evaluations print, log and display in their own order.

The oldest one's output shows as it comes. Every other one's is kept until its turn.
"""

import functools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO, cast

from tpu_magic.common.patching import patched


class Output:
    """What one evaluation shows. It is kept until `release`."""

    def __init__(self) -> None:
        self._kept: list[Callable[[], object]] | None = []

    def streams(self) -> tuple[TextIO, TextIO]:
        """To stand in for the present `sys.stdout` and `sys.stderr`."""
        if self._kept is None:
            return sys.stdout, sys.stderr
        return cast(TextIO, _KeptStream(sys.stdout, self)), cast(
            TextIO, _KeptStream(sys.stderr, self)
        )

    def emit(self, show: Callable[[], object]) -> None:
        if self._kept is None:
            show()
        else:
            self._kept.append(show)

    def forget(self) -> None:
        if self._kept:
            self._kept.clear()

    def release(self) -> None:
        """Show what was kept, and from now on show at once."""
        kept, self._kept = self._kept, None
        for show in kept or ():
            show()


class _KeptStream:
    def __init__(self, real: TextIO, output: Output) -> None:
        self._real, self._output = real, output

    def write(self, text: str) -> int:
        self._output.emit(functools.partial(self._real.write, text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        self._output.emit(self._real.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


@contextmanager
def routing(current: Callable[[], Output | None]) -> Iterator[None]:
    """For a block, log records and a notebook's displays go through the `current()` output."""

    def routed(function: Callable[..., Any]) -> Callable[..., None]:
        def call(*args: Any, **kwargs: Any) -> None:
            show = functools.partial(function, *args, **kwargs)
            if output := current():
                output.emit(show)
            else:
                show()

        return call

    ways: list[tuple[Any, str]] = [(logging.Logger, "callHandlers")]
    ipython = sys.modules.get("IPython")
    if ipython and (shell := ipython.get_ipython()):
        ways += [(shell.display_pub, "publish"), (shell.display_pub, "clear_output")]
    with ExitStack() as stack:
        for owner, name in ways:
            stack.enter_context(patched(owner, name, routed(getattr(owner, name))))
        yield
