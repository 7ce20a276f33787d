"""The code that the notebooks and the manual give their readers."""

import re
from pathlib import Path

import nbformat

ROOT = Path(__file__).parents[2]


def cells_of(name):
    cells = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4).cells
    return [cell.source for cell in cells if cell.cell_type == "code"]


def cells_of_page(path):
    """Without the lines that install."""
    text = re.sub(r"%pip .*\n", "", (ROOT / path).read_text())
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)
