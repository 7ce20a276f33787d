"""All the edits that a cell needs, once it has failed on one old spelling."""

import ast
import inspect
import linecache
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from traceback import walk_tb
from types import CodeType, FunctionType
from typing import Any

from tpu_magic.common.notices import counted
from tpu_magic.common.spellings import NO_TENSORFLOW, SPELLINGS, causes, cure_for
from tpu_magic.identity.reach import is_users, is_users_file, reach
from tpu_magic.magics.reading import Reader, Use, line_numbers, origin_of, public_name


def edits_after(error: BaseException, notebook: Mapping[str, Any]) -> str | None:
    """The list to show. None unless `error` comes from an old spelling."""
    frames = [
        (frame, line)
        for cause in causes(error)
        for frame, line in walk_tb(cause.__traceback__)
        if is_users_file(frame.f_code.co_filename)
    ]
    if not frames or not isinstance(error, Exception):
        return None
    program = _Program(notebook)
    for frame, _ in frames:
        program.add(frame.f_code, frame.f_globals)
    file, line = frames[-1][0].f_code.co_filename, frames[-1][1]
    is_old = any(at == file and line in use.expression for at, use, _ in program.edits())
    if not is_old and not any(map(cure_for, causes(error))):
        return None
    program.follow()

    places: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for file, use, cure in program.edits():
        places[program.places[file]][cure].add(use.line)
    count = sum(len(lines) for cures in places.values() for lines in cures.values())
    text = [f"This code has {counted(count, 'old spelling')} to edit."]
    for place, cures in places.items():
        text.append(f"In {place}:")
        text += [f"  {line_numbers(lines)}: {cure}" for cure, lines in cures.items()]
    return "\n".join(text) if places else None


class _Program:
    """The cells and modules whose code a failed cell ran, and would have run."""

    def __init__(self, notebook: Mapping[str, Any]) -> None:
        self._notebook = notebook
        self.places: dict[str, str] = {}  # The words for each file.
        self._uses: list[tuple[str, Use]] = []  # With their files.
        self._nodes: list[ast.AST] = []
        self._classes: set[str] = set()  # Those among its values, as in an earlier cell's `params`.

    def add(self, code: CodeType, namespace: Mapping[str, Any]) -> None:
        if namespace is not self._notebook:
            place = code.co_filename
        elif code.co_flags & inspect.CO_OPTIMIZED:  # It is a function.
            place = f"the cell that defines `{code.co_qualname.partition('.')[0]}`"
        else:
            place = "this cell"
        self._read(code.co_filename, namespace, place)

    def follow(self) -> None:
        """Add the modules that the code imports, and the functions that it names."""
        variables = [node for node in self._nodes if isinstance(node, ast.Name)]
        # What the cell defines is in its text. The notebook may still hold an older version.
        names = {n.id for n in variables} - {n.id for n in variables if type(n.ctx) is ast.Store}
        names -= {n.name for n in self._nodes if isinstance(n, ast.FunctionDef | ast.ClassDef)}
        values = {name: self._notebook[name] for name in sorted(names & self._notebook.keys())}
        for _, value in reach(None, values):
            if type(value) is FunctionType and is_users(value):
                self.add(value.__code__, value.__globals__)
            elif issubclass(type(value), type):
                self._classes.add(public_name(origin_of(value)))
        for _, use in self._uses:  # It grows.
            for file in _files_of(use.code) if use.is_import else ():
                self._read(file, {}, file)

    def edits(self) -> Iterator[tuple[str, Use, str]]:
        """Each with its file and its cure."""
        codes = {use.code for _, use in self._uses} | self._classes
        defined = {node.name for node in self._nodes if isinstance(node, ast.FunctionDef)}
        spellings = [
            each
            for each in SPELLINGS
            if (each.beside is None or _has(codes, each.beside))
            and (each.unless is None or not _has(codes, each.unless))
        ]
        has_tensorflow = "tensorflow" in sys.modules or find_spec("tensorflow") is not None
        keras = sys.modules.get("keras")
        backend = keras.config.backend() if keras else "tensorflow"
        for file, use in self._uses:
            if use.spells_tensorflow and not has_tensorflow:
                yield file, use, NO_TENSORFLOW.cure
            if use.code.startswith("?") and use.code.rpartition(".")[2] in defined:
                continue
            for each in spellings:
                works = has_tensorflow and use.through_tensorflow and backend in each.in_tf_keras
                if works or (use.is_bare and each.only_moved):
                    continue
                if each.code and (match := re.fullmatch(each.code, use.code)):
                    yield file, use, each.cure_for(match)
                    break

    def _read(self, file: str, namespace: Mapping[str, Any], place: str) -> None:
        if file not in self.places:
            self.places[file] = place
            with suppress(SyntaxError):  # The file may have been edited since.
                tree = ast.parse("".join(linecache.getlines(file)))
                self._nodes += ast.walk(tree)
                uses = sorted(Reader(tree, namespace).uses(), key=lambda use: (use.line, use.code))
                self._uses += [(file, use) for use in uses]


def _has(codes: set[str], pattern: str) -> bool:
    return any(re.fullmatch(pattern, code) for code in codes)


def _files_of(dotted: str) -> Iterator[str]:
    """The user's files that importing this name runs. Unlike `find_spec`, this runs none."""
    folders = sys.path
    for part in dotted.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return
        if spec.origin and spec.origin.endswith(".py") and is_users_file(spec.origin):
            yield spec.origin
        folders = [os.path.join(folder, part) for folder in folders]
