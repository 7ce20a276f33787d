"""The flags on a magic's line, as keyword arguments."""

import difflib
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from tpu_magic.common.errors import TpuMagicError

# A `bool` is a switch: `--fresh` sets it, and `--no-fresh` clears it.
TPU: dict[str, type] = {"emulate": int}
TPU_SCAN: dict[str, type] = {
    "metric": str,
    "direction": str,
    "directory": str,
    "keep": str,
    "retry": bool,
    "fresh": bool,
    "search": str,
    "prune": str,
    "fast": bool,
    "workers": int,
    "cluster": str,
}


def parse(line: str, types: Mapping[str, type], magic: str) -> dict[str, Any]:
    """Not argparse, which accepts abbreviations: each would be public for ever."""
    spellings = {f"--{name}": name for name in types}
    spellings |= {f"--no-{name}": name for name, kind in types.items() if kind is bool}
    options: dict[str, Any] = {}
    words = _words(line, magic)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag not in spellings:
            raise _unknown(flag, list(spellings), magic)
        name = spellings[flag]
        if name in options:
            raise TpuMagicError(f"`{magic}` got `--{name}` twice. Keep one.")
        if types[name] is not bool:
            options[name] = _value(flag, value if equals else next(words, ""), types[name])
        elif equals:
            raise TpuMagicError(f"`{flag}` takes no value. Write `--{name}` or `--no-{name}`.")
        else:
            options[name] = flag == f"--{name}"
    return options


def _words(line: str, magic: str) -> Iterator[str]:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""  # shlex would also end the line at the `#` of "run#2".
    try:
        for word in lexer:
            if word.startswith("#"):
                return
            yield word
    except ValueError as error:
        raise TpuMagicError(f"Cannot read the flags of `{magic}`: {error}.") from None


def _value(flag: str, text: str, kind: type) -> Any:
    if not text or text.startswith("--"):
        raise TpuMagicError(f"`{flag}` needs a value. Write it after the flag.")
    try:
        return kind(text)
    except ValueError:
        raise TpuMagicError(f"`{flag}` is {text!r}. Pass a whole number.") from None


def _unknown(flag: str, known: list[str], magic: str) -> TpuMagicError:
    if flag == "--emulate":
        cure = "Run `%tpu --emulate N` in an earlier cell."
    elif not known:
        cure = "It takes none, and its code starts on the next line."
    elif nearest := difflib.get_close_matches(flag, known, n=1):
        cure = f"Did you mean `{nearest[0]}`?"
    else:
        cure = f"Its flags are {', '.join(name for name in known if '--no-' not in name)}."
    return TpuMagicError(f"`{magic}` has no flag `{flag}`. {cure}")
