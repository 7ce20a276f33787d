"""Which files each evaluation has used, and whether another's use of one could matter to it."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import Any

import jax
import keras

from tpu_magic.evaluation.runner import Evaluation
from tpu_magic.evaluation.together.effects import Access


@dataclass
class Files:
    """Those of one evaluation, by their real paths."""

    own: list[str]  # With all that is inside them, and the directories above.
    found: set[Path]  # Those of its own folders that were there when it started.
    read: set[str] = field(default_factory=set)
    listed: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    created: set[str] = field(default_factory=set)  # By its callbacks, where there was none.
    claimed: list[str] = field(default_factory=list)  # Patterns that its callbacks will write to.

    @classmethod
    def of(cls, evaluation: Evaluation) -> "Files":
        folders = evaluation.folder, evaluation.progress_folder
        return cls(list(map(os.path.realpath, folders)), set(filter(Path.exists, folders)))

    def is_own(self, path: str, access: Access) -> bool:
        if any(is_within(path, folder) for folder in self.own):
            return True
        return access in ("make", "read") and any(is_within(own, path) for own in self.own)

    def has_claimed(self, path: str) -> bool:
        return any(fnmatchcase(path, pattern) for pattern in self.claimed)

    def needs_directory(self, path: str) -> bool:
        return any(is_within(pattern, escape(path)) for pattern in self.claimed)

    def changes(self, path: str, access: Access) -> bool:
        """Whether its writing decides what that access finds."""
        if access == "list":
            return path in map(os.path.dirname, (*self.written, *self.claimed))
        return path in self.written or self.has_claimed(path)

    def depends_on(self, path: str) -> bool:
        """Whether a change of that file or directory would have mattered to it."""
        used = (*self.read, *self.listed, *self.written)
        return (
            any(is_within(other, path) for other in used)
            or os.path.dirname(path) in self.listed
            or self.has_claimed(path)
            or self.needs_directory(path)
        )

    def overlaps(self, pattern: str) -> bool:
        """Whether it has used or claimed a file that `pattern` could name."""
        used = (*self.read, *self.written, *self.claimed)
        return (
            any(pattern == path or fnmatchcase(path, pattern) for path in used)
            or self.has_claimed(pattern)
            or os.path.dirname(pattern) in self.listed
        )


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def library_folders() -> tuple[str, ...]:
    """Where libraries read and write for their own ends."""
    tempfile.gettempdir()  # Its first call writes a file.
    installed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    folders = ["/proc", "/sys", "/dev", os.path.dirname(os.__file__), *installed]
    folders += [os.path.expanduser("~/.cache/matplotlib"), jax.config.jax_compilation_cache_dir]
    return tuple(os.path.realpath(folder) + os.sep for folder in folders if folder)


def patterns_of(callbacks: Iterable[Any]) -> list[tuple[str, str]]:
    """The files that Keras's callbacks will write anew: each as given, and as a pattern."""
    given = []
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.ModelCheckpoint):
            given.append(os.fspath(callback.filepath))
        elif isinstance(callback, keras.callbacks.CSVLogger) and not callback.append:
            given.append(os.fspath(callback.filename))
    return [(path, re.sub(r"\{.*?\}", "*", escape(os.path.realpath(path)))) for path in given]
