"""The browser's code, read from `static/` and joined into the one module that a host needs."""

import re
from functools import cache
from importlib.resources import files

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+\.js)";\n', re.MULTILINE)
_STYLE_SHEETS = ["explorer.css", "controls.css", "plots.css", "tables.css", "findings.css"]
_EXPORT = re.compile(r"^export (?!default)", re.MULTILINE)


@cache
def read(name: str) -> str:
    return files(__package__).joinpath("static", name).read_text(encoding="utf-8")


def style_sheet() -> str:
    return "\n".join(map(read, _STYLE_SHEETS))


@cache
def script(entry: str) -> str:
    """`entry` after all that it imports.

    The files are ordinary modules. They end up in one scope, so top-level names must be unique.
    """
    modules: dict[str, str] = {}

    def include(name: str) -> None:
        if name not in modules:
            text = read(name)
            for dependency in _IMPORT.findall(text):
                include(dependency)
            modules[name] = _EXPORT.sub("", _IMPORT.sub("", text))

    include(entry)
    return "\n".join(modules.values())
