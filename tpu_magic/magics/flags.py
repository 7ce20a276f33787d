"""The flags on a magic's line, as keyword arguments."""

import argparse
import difflib
import inspect
import shlex
from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any, get_args

import tpu_magic
from tpu_magic.common.errors import TpuMagicError

# For each option, what converts its text. `bool` makes a switch: `--fresh` and `--no-fresh`.
Flags = Mapping[str, Callable[[str], Any]]
TPU: Flags = {"emulate": int}


def _text(text: str) -> str:
    if not text:
        raise ValueError(text)
    return text


def _texts(text: str) -> list[str]:
    return [_text(part.strip()) for part in text.split(",")]


def _names(text: str) -> list[str] | bool:
    return text == "True" or _texts(text)


def _width(text: str) -> int | str:
    return text if text == "auto" else int(text)


_WANTED: Mapping[object, str] = {
    bool: "no value. Write `--{0}` or `--no-{0}`",
    int: "a whole number",
    float: "a number, such as 0.2",
    _text: "a text. Write it after the flag, or as `--{0}=TEXT`",
    _texts: "conditions with commas between them",
    _names: "names with commas between them, and no spaces",
    _width: "a whole number or auto",
}


def of_scan() -> Flags:
    """A flag for each option of `scan` that may be a number, a text or a switch."""
    by_type: Mapping[object, Any] = {bool: bool, int: int, float: float, str: _text}
    flags = {}
    for name, option in inspect.signature(tpu_magic.scan).parameters.items():
        kind = next(iter(get_args(option.annotation)), option.annotation)
        if option.kind is option.KEYWORD_ONLY and isinstance(kind, type) and kind in by_type:
            flags[name] = by_type[kind]
    # The types of these options do not tell.
    flags |= {"search": _text, "prune": _text, "cv": int, "together": _width}
    return flags | {"constraints": _texts, "ignore_changes": _names}


def parse(line: str, flags: Flags, magic: str) -> dict[str, Any]:
    """The options that `line` sets, under their names in Python."""
    # An abbreviation would be public for ever.
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=argparse.SUPPRESS
    )
    kinds = {f"--{name.replace('_', '-')}": kind for name, kind in flags.items()}
    for flag, kind in kinds.items():
        if kind is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction)
        elif kind is _names:  # Alone, the flag means True.
            parser.add_argument(flag, type=kind, nargs="?", const=True)
        else:
            parser.add_argument(flag, type=kind)
    words = _words(line, magic)
    try:
        options, unknown = parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        flag = str(error.argument_name).partition("/")[0]
        raise TpuMagicError(f"`{flag}` takes {_WANTED[kinds[flag]].format(flag[2:])}.") from None
    if unknown:
        flag = unknown[0].partition("=")[0]
        raise TpuMagicError(f"`{magic}` has no flag `{flag}`. {_cure(flag, list(kinds))}")
    given = [word.partition("=")[0].replace("--no-", "--") for word in words]
    if repeated := [flag for flag in kinds if given.count(flag) > 1]:
        raise TpuMagicError(f"`{magic}` got `{repeated[0]}` twice. Keep one.")
    return vars(options)


def _words(line: str, magic: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""  # shlex would also end the line at the `#` of "run#2".
    try:
        return list(takewhile(lambda word: not word.startswith("#"), lexer))
    except ValueError as error:
        raise TpuMagicError(f"Cannot read the flags of `{magic}`: {error}.") from None


def _cure(unknown: str, known: list[str]) -> str:
    if unknown == "--emulate":
        return "Run `%tpu --emulate N` in an earlier cell."
    if not known:
        return "It takes none, and its code starts on the next line."
    if unknown.startswith("-") and (nearest := difflib.get_close_matches(unknown, known, n=1)):
        return f"Did you mean `{nearest[0]}`?"
    return f"Its flags are {', '.join(known)}."
