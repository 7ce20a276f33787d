"""The parts of an identity, and which of them differ from those that a run has stored."""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from tpu_magic.common.words import listed

VAL_SPLIT = "the option val_split"
FOLDS = "the folds"
ABSENT = "absent"  # The digest of a part that a scan does not have.
_MOST_LISTED = 5


class Kind(StrEnum):
    CODE = "code"
    VARIABLE = "variable"
    WEIGHTS = "weights"  # Of the Keras objects in a variable.
    ENVIRONMENT = "environment"
    CHOICE = "choice"  # What the code looks up by the text of a parameter's value.
    DATA = "data"
    INDEX = "index"  # What the data has beside its values.
    FILE = "file"
    FOLDER = "folder"
    OPTION = "option"
    VERSION = "version"  # Of something without which digests of code cannot be compared.
    FRESH = "fresh"  # Marks a run that `fresh=True` started. It is never compared.


_WORDS = {
    Kind.VARIABLE: "`{}`",
    Kind.WEIGHTS: "the weights of `{}`",
    Kind.ENVIRONMENT: "the environment variable {}",
    Kind.CHOICE: "`{}`",
    Kind.DATA: "the data {}",
    Kind.INDEX: "the index or type of the data {}",
    Kind.FILE: "the file {}",
    Kind.FOLDER: "the list of files in {}",
    Kind.VERSION: "the version of {}",
}
VARIABLES = (Kind.VARIABLE, Kind.WEIGHTS, Kind.ENVIRONMENT, Kind.CHOICE)
NAMEABLE = (*VARIABLES, Kind.FILE, Kind.FOLDER)  # In `ignore_changes`.


class Part(NamedTuple):
    """One thing that results depend on. A run stores a digest for each.

    `Part(Kind.VARIABLE, "RATE")` is stored under "variable:RATE", and shown as "`RATE`".
    """

    kind: Kind
    name: str

    def __str__(self) -> str:
        return _WORDS.get(self.kind, "{}").format(self.name)

    def is_within(self, names: Iterable[str]) -> bool:
        """`config.rate` is within `config`, and the file images/1.png within `images`."""
        separator = "." if self.kind in VARIABLES else "/"
        inside = (name.rstrip("/") + separator for name in names)
        return self.kind in NAMEABLE and (self.name + separator).startswith(tuple(inside))


Digests = Mapping[Part, str]
MODEL = Part(Kind.CODE, "the model function")
SEED = Part(Kind.OPTION, "the seed")
FRESH = Part(Kind.FRESH, "")


def to_stored(digests: Digests) -> dict[str, str]:
    return {f"{part.kind}:{part.name}": digest for part, digest in digests.items()}


def from_stored(stored: Mapping[str, str]) -> dict[Part, str]:
    """A kind that this release does not know counts as code, which then differs."""
    kinds = {kind.value: kind for kind in Kind}
    split = ((key.partition(":"), digest) for key, digest in stored.items())
    return {Part(kinds.get(kind, Kind.CODE), name): digest for (kind, _, name), digest in split}


def accepted(part: Part, history: Sequence[Digests]) -> set[str]:
    """`history` is a run's header, and then the digests that its journal adds."""
    first, *later = history
    return {first.get(part, ABSENT), *(digests[part] for digests in later if part in digests)}


def differing(now: Digests, history: Sequence[Digests]) -> list[Part]:
    found = []
    for part in {**now, **history[0]}:
        known = accepted(part, history)
        # A parameter may gain and lose values.
        is_one_sided = part.kind is Kind.CHOICE and (part not in now or known == {ABSENT})
        if part != FRESH and not is_one_sided and now.get(part, ABSENT) not in known:
            found.append(part)
    return found


def essential(changed: list[Part], one: Digests, other: Digests) -> list[Part]:
    """Without what follows from the rest: a variable that edited code has begun to read, say."""
    kinds = {part.kind for part in changed}
    if Kind.VERSION in kinds:
        comparable = (Kind.VERSION, Kind.DATA, Kind.FILE, Kind.FOLDER, Kind.OPTION)
        return [part for kind in comparable for part in changed if part.kind is kind]
    edited = [part for part in changed if part in one and part in other]
    if any(part.kind in (Kind.CODE, Kind.VARIABLE) for part in edited):
        changed = [part for part in changed if part in edited or part.kind not in VARIABLES]
    # It is None wherever folds, `x_val` or a stream take its place, whatever the user passed.
    val_split = Part(Kind.OPTION, VAL_SPLIT)
    is_replaced = "None" in (one.get(val_split), other.get(val_split))
    if is_replaced and (Kind.DATA in kinds or Part(Kind.OPTION, FOLDS) in changed):
        changed = [part for part in changed if part != val_split]
    wholes = [part for part in changed if part.kind is Kind.VARIABLE]
    return [
        part
        for part in changed
        if not part.is_within(whole.name for whole in wholes if whole != part)
        and not (part.kind is Kind.INDEX and Part(Kind.DATA, part.name) in changed)
    ]


def in_words(parts: Iterable[Part]) -> str:
    words = list(dict.fromkeys(map(str, parts)))
    if len(words) > _MOST_LISTED:
        words[_MOST_LISTED:] = [f"{len(words) - _MOST_LISTED:,} more"]
    return listed(words)
