"""The flags on a magic's line, as keyword arguments."""

import argparse
import difflib
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from tpu_magic.common.errors import TpuMagicError


@dataclass  # Not frozen, because `%autoreload` sets the class of live instances.
class FlagValue:
    """What follows a flag. `convert` raises ValueError for a text that is not what is `wanted`."""

    convert: Callable[[str], Any]
    wanted: str
    is_optional: bool = False  # Then the flag alone means True.


def _names(text: str) -> list[str] | bool:
    if text == "True":
        return True
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise ValueError(text)
    return names


SWITCH = None  # `--fresh` sets it, and `--no-fresh` clears it.
_TEXT = FlagValue(str, "a text")
_WHOLE = FlagValue(int, "a whole number")
_NUMBER = FlagValue(float, "a number, such as 0.2")

Flags = Mapping[str, FlagValue | None]
TPU: Flags = {"emulate": _WHOLE}
TPU_SCAN: Flags = {
    "metric": _TEXT,
    "direction": _TEXT,
    "directory": _TEXT,
    "keep": _TEXT,
    "keep_models": _WHOLE,
    "retry": SWITCH,
    "fresh": SWITCH,
    "ignore_changes": FlagValue(_names, "names with commas between them", is_optional=True),
    "search": _TEXT,
    "prune": _TEXT,
    "cv": _WHOLE,
    "repeats": _WHOLE,
    "confirm": _WHOLE,
    "refit": SWITCH,
    "constraints": FlagValue(lambda text: text.split(","), "conditions with commas between them"),
    "together": FlagValue(
        lambda text: text if text == "auto" else int(text), "a whole number or auto"
    ),
    "fast": SWITCH,
    "workers": _WHOLE,
    "cluster": _TEXT,
    # Talos's own options.
    "time_limit": _TEXT,
    "round_limit": _WHOLE,
    "fraction_limit": _NUMBER,
    "val_split": _NUMBER,
    "seed": _WHOLE,
    "random_method": _TEXT,
    "multi_input": SWITCH,
    "reduction_method": _TEXT,
    "reduction_interval": _WHOLE,
    "reduction_window": _WHOLE,
    "reduction_threshold": _NUMBER,
    "reduction_metric": _TEXT,
    "minimize_loss": SWITCH,
    "disable_progress_bar": SWITCH,
    "print_params": SWITCH,
    "clear_session": SWITCH,
    "save_weights": SWITCH,
    "save_models": SWITCH,
}


def parse(line: str, flags: Flags, magic: str) -> dict[str, Any]:
    """The options that `line` sets, under their names in Python."""
    values = {f"--{name.replace('_', '-')}": value for name, value in flags.items()}
    try:
        given, unknown = _parser(values).parse_known_args(_words(line, magic))
    except argparse.ArgumentError as error:
        raise _misused(str(error.argument_name).partition("/")[0], values) from None
    if unknown:
        raise _unknown(unknown[0].partition("=")[0], values, magic)

    options = {}
    for name, (text, *again) in vars(given).items():
        flag = f"--{name.replace('_', '-')}"
        if again:
            raise TpuMagicError(f"`{magic}` got `{flag}` twice. Keep one.")
        options[name] = _converted(flag, text, values)
    return options


def _parser(values: Flags) -> argparse.ArgumentParser:
    """A parser that collects each use of each flag. An abbreviation would be public for ever."""
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=argparse.SUPPRESS
    )
    for flag, value in values.items():
        if value is SWITCH:
            switch = parser.add_argument(flag, action="append_const", const=True)
            parser.add_argument(
                _negated(flag), action="append_const", const=False, dest=switch.dest
            )
        elif value.is_optional:
            parser.add_argument(flag, action="append", nargs="?", const=True)
        else:
            parser.add_argument(flag, action="append")
    return parser


def _words(line: str, magic: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""  # shlex would also end the line at the `#` of "run#2".
    try:
        return list(takewhile(lambda word: not word.startswith("#"), lexer))
    except ValueError as error:
        raise TpuMagicError(f"Cannot read the flags of `{magic}`: {error}.") from None


def _converted(flag: str, text: str | bool, values: Flags) -> Any:
    value = values[flag]
    if value is SWITCH or isinstance(text, bool):
        return text
    if not text:
        raise _misused(flag, values)
    try:
        return value.convert(text)
    except ValueError:
        raise TpuMagicError(f"`{flag}` is {text!r}. Pass {value.wanted}.") from None


def _negated(flag: str) -> str:
    return flag.replace("--", "--no-", 1)


def _misused(flag: str, values: Flags) -> TpuMagicError:
    plain = flag.replace("--no-", "--", 1)
    if values[plain] is SWITCH:
        return TpuMagicError(f"`{flag}` takes no value. Write `{plain}` or `{_negated(plain)}`.")
    return TpuMagicError(f"`{flag}` needs a value. Write it after the flag, or as `{flag}=VALUE`.")


def _unknown(flag: str, values: Flags, magic: str) -> TpuMagicError:
    known = [*values, *(_negated(name) for name, value in values.items() if value is SWITCH)]
    if flag == "--emulate":
        cure = "Run `%tpu --emulate N` in an earlier cell."
    elif not known:
        cure = "It takes none, and its code starts on the next line."
    elif flag.startswith("-") and (nearest := difflib.get_close_matches(flag, known, n=1)):
        cure = f"Did you mean `{nearest[0]}`?"
    else:
        cure = f"Its flags are {', '.join(values)}."
    return TpuMagicError(f"`{magic}` has no flag `{flag}`. {cure}")
