"""What the user's code prints, warns of and logs on a worker, captured for the caller to show."""

import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from typing import Any

from tpu_magic.cluster.pickling import pack, unpack
from tpu_magic.common.errors import TpuMagicWarning
from tpu_magic.common.patching import patched

OutputItem = Callable[[], None]  # Shows a piece of output in the process that calls it.
# Python's memory of the warnings shown, by file, so that all workers count as one process.
_shown: dict[str, dict[Any, Any]] = {}


@dataclass(frozen=True)
class OutputSettings:
    """The caller's loggers and warning filters, for a worker to set up in the same way."""

    # By name: the logger's level, whether it propagates, and whether it has handlers.
    loggers: dict[str, tuple[int, bool, bool]]
    # Each packed by itself, as a worker may lack its category.
    filters: list[bytes | None]

    @classmethod
    def current(cls) -> "OutputSettings":
        loggers = {}
        for name, logger in [("", logging.root), *logging.root.manager.loggerDict.items()]:
            if isinstance(logger, logging.Logger) and name.partition(".")[0] != "ray":
                has_handlers = any(not isinstance(h, logging.NullHandler) for h in logger.handlers)
                if has_handlers or logger.level or not logger.propagate:
                    loggers[name] = logger.level, logger.propagate, has_handlers
        # Filters that only choose what to show do that here. They travel if a warning must fail
        # the code that raises it, since a worker has to import the library of each category.
        is_strict = any(f[0] == "error" and f[2].__module__ == "builtins" for f in warnings.filters)
        return cls(loggers, [pack(f) for f in warnings.filters if is_strict])


class CapturedOutput(list[OutputItem]):
    def take(self) -> list[OutputItem]:
        """The output since the last call."""
        items = self[:]
        del self[: len(items)]
        return items


@contextmanager
def capturing_output(settings: OutputSettings) -> Iterator[CapturedOutput]:
    """Capture all of a worker's jobs at once, since a handler keeps the stream that it found."""
    captured = CapturedOutput()

    def note_warning(message: Any, category: type, filename: str, line: int, *_: Any) -> None:
        place = filename, line, _module_in(filename)
        captured.append(partial(_warn, str(message), pack(category), *place))

    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(_CapturingStream("stdout", captured)))
        stack.enter_context(redirect_stderr(_CapturingStream("stderr", captured)))
        stack.enter_context(warnings.catch_warnings(action="default"))
        warnings.showwarning = note_warning  # type: ignore[assignment]
        warnings.filters[:0] = filter(None, map(unpack, settings.filters))  # type: ignore[index]
        # Our own notices are recorded, and the caller says each once, for all workers.
        warnings.simplefilter("ignore", TpuMagicWarning)
        for name, (level, propagates, has_handlers) in settings.loggers.items():
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
            stack.enter_context(patched(logger, "propagate", propagates))
            if has_handlers:
                handlers = [_CapturingHandler(name, captured)]
                stack.enter_context(patched(logger, "handlers", handlers))
        yield captured


class _CapturingStream(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, name: str, captured: CapturedOutput) -> None:
        self._name, self._captured = name, captured

    def write(self, text: str) -> int:
        self._captured.append(partial(_write, self._name, text))
        return len(text)


class _CapturingHandler(logging.Handler):
    def __init__(self, logger: str, captured: CapturedOutput) -> None:
        super().__init__()
        self._logger, self._captured = logger, captured

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # Makes text of its arguments and its exception.
        except Exception:  # Logging never fails the code that logs.
            self.handleError(record)
            return
        fields = {
            name: value if type(value) in (type(None), bool, int, float) else str(value)
            for name, value in vars(record).items()
        }
        fields |= {"msg": record.message, "args": None, "exc_info": None}
        self._captured.append(partial(_log, self._logger, logging.makeLogRecord(fields)))


def _write(stream: str, text: str) -> None:
    getattr(sys, stream).write(text)


def _log(logger: str, record: logging.LogRecord) -> None:
    for handler in logging.getLogger(logger).handlers:
        if record.levelno >= handler.level:
            handler.handle(record)


def _warn(text: str, category: bytes | None, filename: str, line: int, module: str) -> None:
    warning = text, unpack(category) or UserWarning, filename, line
    try:
        warnings.warn_explicit(*warning, module, _shown.setdefault(filename, {}))
    except Exception:  # It is too late to fail the code, whose result must not be lost.
        warnings.showwarning(*warning)


def _module_in(filename: str) -> str:
    """Filters go by module, which Python does not tell whoever shows a warning."""
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__file__") == filename:
            return name
    return "__main__"
