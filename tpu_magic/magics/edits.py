"""All the edits that a cell needs, once it has failed on one old spelling."""

import ast
import inspect
import linecache
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from importlib.util import find_spec
from traceback import walk_tb
from types import CodeType, FunctionType
from typing import Any

from tpu_magic.common.hints import causes, cure_for
from tpu_magic.common.spellings import NO_TENSORFLOW, SPELLINGS
from tpu_magic.common.words import counted
from tpu_magic.identity.reach import is_users, is_users_file, reach
from tpu_magic.magics.reading import Reader, Use, line_numbers, lines_of, origin_of, public_name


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
        place = program.add(frame.f_code, frame.f_globals)
    failed_at = frames[-1][1]
    is_old = any(at == place and failed_at in use.expression for at, use, _ in program.edits())
    if not is_old and not any(map(cure_for, causes(error))):
        return None
    program.follow()

    places: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for place, use, cure in program.edits():
        places[place][cure].add(use.line)
    count = sum(len(lines) for cures in places.values() for lines in cures.values())
    text = [f"This code has {counted(count, 'old spelling')} to edit."]
    for place, cures in places.items():
        text.append(f"In {place}:")
        text += [f"  {line_numbers(lines)}: {cure}" for cure, lines in cures.items()]
    return "\n".join(text) if places else None


class _Program:
    """The code that a failed cell ran, and would have run.

    It has all of that cell and of the user's modules, and of other cells only the functions in use.
    """

    def __init__(self, notebook: Mapping[str, Any]) -> None:
        self._notebook = notebook
        self._whole: dict[str, str] = {}  # For each file that is read whole, the words for it.
        self._uses: dict[str, set[Use]] = defaultdict(set)  # By the words for their place.
        self._nodes: list[ast.AST] = []  # Those of the whole files.
        self._defined: set[str] = set()  # The names of its own functions and methods.
        self._classes: set[str] = set()  # Those among its values, as in an earlier cell's `params`.

    def add(self, code: CodeType, namespace: Mapping[str, Any]) -> str:
        """Returns the words for its place."""
        file = code.co_filename
        if namespace is not self._notebook:
            return self._read(file, namespace, file)
        if not code.co_flags & inspect.CO_OPTIMIZED:  # It is no function.
            return self._read(file, namespace, "this cell")
        name = code.co_qualname.partition(".")[0]
        return self._read(file, namespace, f"the cell that defines `{name}`", code.co_firstlineno)

    def follow(self) -> None:
        """Add the modules that the cell imports, and the functions that it names."""
        names = {node.id for node in self._nodes if isinstance(node, ast.Name)}
        # What the cell defines is in its text. The notebook may still hold an older version.
        names -= {n.name for n in self._nodes if isinstance(n, ast.FunctionDef | ast.ClassDef)}
        for node in self._nodes:  # It grows.
            for file in filter(None, map(_file_of, _imports(node))):
                self._read(file, {}, file)
        values = {name: self._notebook[name] for name in sorted(names & self._notebook.keys())}
        for _, value in reach(None, values).objects:
            if type(value) is FunctionType and is_users(value):
                self.add(value.__code__, value.__globals__)
            elif issubclass(type(value), type):
                self._classes.add(public_name(origin_of(value)))

    def edits(self) -> Iterator[tuple[str, Use, str]]:
        """Each with its place and its cure."""
        codes = {use.code for uses in self._uses.values() for use in uses} | self._classes
        spellings = [
            each
            for each in SPELLINGS
            if (each.beside is None or _has(codes, each.beside))
            and (each.unless is None or not _has(codes, each.unless))
        ]
        has_tensorflow = "tensorflow" in sys.modules or find_spec("tensorflow") is not None
        keras = sys.modules.get("keras")
        backend = keras.config.backend() if keras else "tensorflow"
        for place, uses in self._uses.items():
            for use in sorted(uses, key=lambda use: (use.line, use.code)):
                if use.spells_tensorflow and not has_tensorflow:
                    yield place, use, NO_TENSORFLOW.cure
                if use.code.startswith("?") and use.code.rpartition(".")[2] in self._defined:
                    continue
                is_tf_keras = has_tensorflow and use.through_tensorflow
                for each in spellings:
                    works = is_tf_keras and backend in each.in_tf_keras
                    if works or (use.is_bare and each.only_moved):
                        continue
                    if each.code and (match := re.fullmatch(each.code, use.code)):
                        yield place, use, each.cure_for(match)
                        break

    def _read(self, file: str, namespace: Mapping[str, Any], place: str, line: int = 0) -> str:
        """Add the whole file, or only its outermost function that has `line`."""
        if file in self._whole:
            return self._whole[file]
        try:
            tree = ast.parse("".join(linecache.getlines(file)))
        except SyntaxError:  # The file may have been edited since.
            return place
        nodes, uses = list(ast.walk(tree)), list(Reader(tree, namespace).uses())
        self._defined |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        if line:
            spans = (lines_of(n) for n in nodes if isinstance(n, ast.FunctionDef | ast.Lambda))
            function = next((lines for lines in spans if line in lines), ())
            uses = [use for use in uses if use.line in function]
        else:
            self._whole[file] = place
            self._nodes += nodes
        self._uses[place].update(uses)
        return place


def _has(codes: set[str], pattern: str) -> bool:
    return any(re.fullmatch(pattern, code) for code in codes)


def _imports(node: ast.AST) -> list[str]:
    """The modules that it may import."""
    match node:
        case ast.Import(aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(str(module), aliases, 0):
            return [module, *(f"{module}.{alias.name}" for alias in aliases)]
    return []


def _file_of(module: str) -> str | None:
    """The file of a module of the user's. Unlike `find_spec`, this runs none of its packages."""
    file, folders = None, sys.path
    for part in module.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return None
        file, folders = spec.origin, [os.path.join(folder, part) for folder in folders]
    return file if file and file.endswith(".py") and is_users_file(file) else None
