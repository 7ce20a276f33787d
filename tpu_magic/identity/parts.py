"""The named parts of an identity, and which of them differ from those that a run has stored.

A part's name is how the user reads of it: "the model function", "the data x", "`RATE`".
"""

import re
from collections.abc import Iterable, Mapping, Sequence

from tpu_magic.common.words import listed

MODEL = "the model function"
DATA = "the data "
VAL_SPLIT = "the option val_split"
FOLDS = "the folds"
ABSENT = "absent"
FRESH = "fresh"  # Marks a run that `fresh=True` started. It is never compared.
# Parts that count only where both scans have them. A layer has no shapes until it is built, a
# parameter may gain values, and an older run learns later what its release did not look into.
SHAPES = "the shapes of "
COMPILE_SETTINGS = "the compile settings of "
VALUE = "a value of the parameter "
INSIDE = "the inside of "
GRAIN = "the grain steps of "
# These start no new run, because an untrained base has other weights in every kernel.
WEIGHTS = "the weights of "
OPTIONAL = (SHAPES, COMPILE_SETTINGS, VALUE, INSIDE, GRAIN, WEIGHTS)
_MOST_LISTED = 5


def differing(
    parts: Mapping[str, str], stored: Mapping[str, str], later: Sequence[Mapping[str, str]] = ()
) -> list[str]:
    """`later` holds further digests that the run accepts, from its journal."""
    found = []
    for name in {**parts, **stored}:
        accepted = {stored.get(name, ABSENT), *(state[name] for state in later if name in state)}
        is_open = name.startswith(OPTIONAL) and (name not in parts or accepted == {ABSENT})
        if name != FRESH and not is_open and parts.get(name, ABSENT) not in accepted:
            found.append(name)
    return found


def variable_in(part: str) -> str | None:
    """The variable or parameter that a part belongs to, as `ignore_changes` would name it."""
    found = re.search(r"`(.+?)`|parameter '(.+?)'", part)
    return found and (found[1] or found[2])


def is_within(name: str | None, variables: Iterable[str | None]) -> bool:
    """`config.rate` is within `config`."""
    return name is not None and any(f"{name}.".startswith(f"{each}.") for each in variables)


def essential(changed: list[str], one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    """Without what follows from the rest: a variable that edited code has begun to read, say."""
    in_both = [name for name in changed if name in one and name in other]
    one_sided = [name for name in changed if name.startswith("`") and name not in in_both]
    if any(name.startswith(("`", MODEL)) for name in in_both):
        changed = [name for name in changed if name not in one_sided]
    # It is None wherever folds, `x_val` or a stream take its place, whatever the user passed.
    is_replaced = "None" in (one.get(VAL_SPLIT), other.get(VAL_SPLIT))
    if is_replaced and any(name.startswith((FOLDS, DATA)) for name in changed):
        changed = [name for name in changed if name != VAL_SPLIT]
    whole = {name: variable_in(name) for name in changed if name.startswith("`")}
    return [
        name
        for name in changed
        if not is_within(variable_in(name), set(whole.values()) - {whole.get(name)})
    ]


def in_words(parts: Iterable[str]) -> str:
    shown = (re.sub(rf"^({INSIDE}|{GRAIN})| #\d+| \([0-9a-f+]+\)", "", part) for part in parts)
    words = list(dict.fromkeys(shown))
    if len(words) > _MOST_LISTED:
        words[_MOST_LISTED:] = [f"{len(words) - _MOST_LISTED} more"]
    return listed(words)
