"""All the edits that a cell needs, once it has failed on one old spelling."""

import ast
import inspect
import linecache
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import find_spec
from traceback import walk_tb
from types import FrameType, FunctionType, ModuleType
from typing import Any

from tpu_magic.common.hints import causes, cure_for
from tpu_magic.common.spellings import NO_TENSORFLOW, SPELLINGS, Use
from tpu_magic.common.words import counted
from tpu_magic.identity.provenance import is_users, is_users_file
from tpu_magic.identity.reach import reach
from tpu_magic.magics.boilerplate import line_numbers
from tpu_magic.magics.uses import Reader, Site, public_name


@dataclass
class _Source:
    """A cell or a module, of which only some functions may matter."""

    tree: ast.Module
    sites: list[Site]
    module_file: str | None  # None for a cell.
    is_whole: bool = False
    functions: dict[range, str] = field(default_factory=dict)

    def covers(self, line: int) -> bool:
        return self.is_whole or any(line in lines for lines in self.functions)


class _Program:
    """The code that a failed cell ran, and would have run."""

    def __init__(self, notebook: Mapping[str, Any]) -> None:
        self._notebook = notebook
        self.sources: dict[str, _Source] = {}
        self._classes: set[Use] = set()  # Those among its values, as in an earlier cell's `params`.

    def add_frame(self, frame: FrameType, line: int) -> None:
        source = self._source(frame.f_code.co_filename, frame.f_globals)
        if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # It is no function.
            source.is_whole = True
        else:
            source.functions |= _function_at(source.tree, line)

    def follow(self) -> None:
        """Add the functions that the cell names, and the modules that it has not got to import."""
        whole = [source for source in self.sources.values() if source.is_whole]
        nodes = [node for source in whole for node in ast.walk(source.tree)]
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        # What the cell defines is in its text. The notebook may still hold an older version.
        names -= {name for source in whole for name in _defined(source.tree)}
        values = {name: self._notebook[name] for name in sorted(names & self._notebook.keys())}
        members = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        modules = [value for value in values.values() if type(value) is ModuleType]
        for source in whole:  # It grows.
            for module, member in _imports(source.tree):
                if module in sys.modules:
                    modules.append(sys.modules[module])
                    members.add(member)
                for name in {module, f"{module}.{member}"} - sys.modules.keys():
                    if (file := _file_of(name)) and not self._source(file, {}).is_whole:
                        self.sources[file].is_whole = True
                        whole.append(self.sources[file])
        values = {name: value for name, value in values.items() if type(value) is not ModuleType}
        for used in filter(is_users, modules):
            own = vars(used)
            values |= {f"{used.__name__}.{name}": own[name] for name in members & own.keys()}
        for _, value in reach(None, values).objects:
            self._add_value(value)

    def edits(self) -> Iterator[tuple[str, Site, str]]:
        """Each with its file and its cure."""
        sites = [
            (file, site)
            for file, source in self.sources.items()
            for site in source.sites
            if source.covers(site.line)
        ]
        program = {site.use for _, site in sites} | self._classes
        own = {name for source in self.sources.values() for name in _methods(source.tree)}
        has_tensorflow = "tensorflow" in sys.modules or find_spec("tensorflow") is not None
        keras = sys.modules.get("keras")
        backend = keras.config.backend() if keras else "tensorflow"
        for file, site in sites:
            name = site.use.name
            if site.spells_tensorflow and not has_tensorflow:
                yield file, site, NO_TENSORFLOW.cure
            if name.startswith("?") and name.rpartition(".")[2] in own:
                continue
            for spelling in SPELLINGS:
                if has_tensorflow and site.through_tensorflow and backend in spelling.in_tf_keras:
                    continue
                if cure := spelling.cure_for_use(site.use, program):
                    yield file, site, cure
                    break

    def _add_value(self, value: Any) -> None:
        if type(value) is FunctionType and is_users(value):
            source = self._source(value.__code__.co_filename, value.__globals__)
            source.functions |= _function_at(source.tree, value.__code__.co_firstlineno)
        elif issubclass(type(value), type):
            name = public_name(f"{value.__module__}.{value.__qualname__}")
            self._classes.add(Use(name, is_bare=True))

    def _source(self, file: str, namespace: Mapping[str, Any]) -> _Source:
        if file not in self.sources:
            tree = ast.Module([], [])
            with suppress(SyntaxError):  # The file may have been edited since.
                tree = ast.parse("".join(linecache.getlines(file)))
            module_file = None if namespace is self._notebook else file
            self.sources[file] = _Source(tree, list(Reader(tree, namespace).sites()), module_file)
        return self.sources[file]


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
    for frame, line in frames:
        program.add_frame(frame, line)
    last, line = frames[-1]
    if not any(map(cure_for, causes(error))) and not any(
        file == last.f_code.co_filename and line in site.expression
        for file, site, _ in program.edits()
    ):
        return None
    program.follow()

    places: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    order = list(program.sources)
    for file, site, cure in sorted(program.edits(), key=lambda e: (order.index(e[0]), e[1].line)):
        places[_place(program.sources[file], site.line)][cure].add(site.line)
    if not places:
        return None
    count = sum(len(lines) for cures in places.values() for lines in cures.values())
    text = [f"This code has {counted(count, 'old spelling')} to edit."]
    for place, cures in places.items():
        text.append(f"In {place}:")
        text += [f"  {line_numbers(lines)}: {cure}" for cure, lines in cures.items()]
    return "\n".join(text)


def _place(source: _Source, line: int) -> str:
    if source.module_file:
        return source.module_file
    if source.is_whole:
        return "this cell"
    name = next(name for lines, name in source.functions.items() if line in lines)
    return f"the cell that defines `{name}`"


def _function_at(tree: ast.Module, line: int) -> dict[range, str]:
    """The lines and the name of the outermost function that has `line`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            if line in (lines := range(first, (node.end_lineno or first) + 1)):
                return {lines: getattr(node, "name", "lambda")}
    return {}


def _defined(tree: ast.Module) -> set[str]:
    return {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def _methods(tree: ast.Module) -> set[str]:
    classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    return {
        node.name for each in classes for node in each.body if isinstance(node, ast.FunctionDef)
    }


def _imports(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """Each module, with the member that is taken from it, if any."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                yield from ((alias.name, "") for alias in aliases)
            case ast.ImportFrom(str(module), aliases, 0):
                yield from ((module, alias.name) for alias in aliases)


def _file_of(module: str) -> str | None:
    """The file of a module of the user's. Unlike `find_spec`, this runs none of its packages."""
    file, folders = None, sys.path
    for part in module.split("."):
        spec = PathFinder.find_spec(part, folders) if part else None
        if spec is None:
            return None
        file, folders = spec.origin, [os.path.join(folder, part) for folder in folders]
    return file if file and file.endswith(".py") and is_users_file(file) else None
