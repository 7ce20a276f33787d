"""The parts of an identity, and which of them differ from those that a run has stored."""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from tpu_magic.common.notices import listed

VAL_SPLIT = "the option val_split"
FOLDS = "the folds"
ABSENT = "absent"  # The digest of a part that a scan does not have.
_MOST_LISTED = 5


class Kind(StrEnum):
    CODE = "code"
    VARIABLE = "variable"
    WEIGHTS = "weights"  # Of the Keras objects in a variable.
    ENVIRONMENT = "environment"
    PACKAGE = "package"  # One that was installed from a folder or a repository.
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
    Kind.PACKAGE: "the package {}",
    Kind.DATA: "the data {}",
    Kind.INDEX: "the index or type of the data {}",
    Kind.FILE: "the file {}",
    Kind.FOLDER: "the list of files in {}",
    Kind.VERSION: "the version of {}",
}
VARIABLES = (Kind.VARIABLE, Kind.WEIGHTS, Kind.ENVIRONMENT, Kind.PACKAGE)
NAMEABLE = (*VARIABLES, Kind.FILE, Kind.FOLDER)  # In `ignore_changes`.
CODE = (*VARIABLES, Kind.CODE, Kind.VERSION)  # What `ignore_changes=True` covers.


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
    compared = (part for part in {**now, **history[0]} if part != FRESH)
    return [part for part in compared if now.get(part, ABSENT) not in accepted(part, history)]


def is_upgrade(changed: Iterable[Part]) -> bool:
    return any(part.kind is Kind.VERSION for part in changed)


def essential(changed: list[Part]) -> list[Part]:
    """Without what follows from the rest: code from a version, and `config.rate` from `config`."""
    if is_upgrade(changed):
        comparable = (Kind.VERSION, Kind.DATA, Kind.FILE, Kind.FOLDER, Kind.OPTION)
        return [part for kind in comparable for part in changed if part.kind is kind]
    wholes = [part for part in changed if part.kind is Kind.VARIABLE]
    return [part for part in changed if not part.is_within(w.name for w in wholes if w != part)]


def in_words(parts: Iterable[Part]) -> str:
    words = list(dict.fromkeys(map(str, parts)))
    if len(words) > _MOST_LISTED:
        words[_MOST_LISTED:] = [f"{len(words) - _MOST_LISTED:,} more"]
    return listed(words)
