"""What the user's code prints, warns of and logs on a worker, captured for the caller to replay."""

import io
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from typing import Any

from tpu_magic.cluster import unpickling
from tpu_magic.common.errors import TpuMagicWarning
from tpu_magic.common.patching import patched


@dataclass(frozen=True)
class _Printed:
    stream: str  # Its name in `sys`.
    text: str


@dataclass(frozen=True)
class _Warned:
    text: str
    category: bytes | None
    filename: str
    line: int
    module: str


@dataclass(frozen=True)
class _Logged:
    logger: str  # The logger whose handlers it reached.
    record: dict[str, Any]


OutputItem = _Printed | _Warned | _Logged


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
        return cls(loggers, [unpickling.pack(f) for f in warnings.filters if is_strict])


@dataclass
class CapturedOutput:
    items: list[OutputItem] = field(default_factory=list)

    def take(self) -> list[OutputItem]:
        """The output since the last call."""
        items, self.items = self.items, []
        return items


@contextmanager
def capturing_output(output_settings: OutputSettings) -> Iterator[CapturedOutput]:
    """Capture all of a worker's jobs at once, since a handler keeps the stream that it found."""
    captured = CapturedOutput()

    def note_warning(message: Any, category: type, filename: str, line: int, *_: Any) -> None:
        category_there = unpickling.pack(category)
        warned = _Warned(str(message), category_there, filename, line, _module_in(filename))
        captured.items.append(warned)

    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(_CapturingStream("stdout", captured)))
        stack.enter_context(redirect_stderr(_CapturingStream("stderr", captured)))
        stack.enter_context(warnings.catch_warnings(action="default"))
        warnings.showwarning = note_warning  # type: ignore[assignment]
        warnings.filters[:0] = filter(None, map(unpickling.unpack, output_settings.filters))  # type: ignore[index]
        # Our own notices are recorded, and the caller says each once, for all workers.
        warnings.simplefilter("ignore", TpuMagicWarning)
        for name, (level, propagates, has_handlers) in output_settings.loggers.items():
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
            stack.enter_context(patched(logger, "propagate", propagates))
            if has_handlers:
                stack.enter_context(
                    patched(logger, "handlers", [_CapturingHandler(name, captured)])
                )
        yield captured


class OutputReplayer:
    """Shows workers' output in the caller. A warning shows as often as it would in one process."""

    def __init__(self) -> None:
        self._shown: dict[str, dict[Any, Any]] = {}

    def replay(self, items: list[OutputItem]) -> None:
        for item in items:
            match item:
                case _Printed(stream, text):
                    getattr(sys, stream).write(text)
                case _Warned():
                    self._warn(item)
                case _Logged(logger, fields):
                    record = logging.makeLogRecord(fields)
                    for handler in logging.getLogger(logger).handlers:
                        if record.levelno >= handler.level:
                            handler.handle(record)

    def _warn(self, warned: _Warned) -> None:
        category = unpickling.unpack(warned.category) or UserWarning
        warning = warned.text, category, warned.filename, warned.line
        try:
            shown = self._shown.setdefault(warned.filename, {})
            warnings.warn_explicit(*warning, warned.module, shown)
        except Exception:  # It is too late to fail the code, whose result must not be lost.
            warnings.showwarning(*warning)


class _CapturingStream(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, name: str, captured: CapturedOutput) -> None:
        self._name, self._captured = name, captured

    def write(self, text: str) -> int:
        self._captured.items.append(_Printed(self._name, text))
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
        self._captured.items.append(_Logged(self._logger, fields))


def _module_in(filename: str) -> str:
    """Filters go by module, which Python does not tell whoever shows a warning."""
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__file__") == filename:
            return name
    return "__main__"
