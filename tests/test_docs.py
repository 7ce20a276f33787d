"""The docs against the package: links lead somewhere, and quoted messages are real."""

import ast
import re
from pathlib import Path

import pytest

import tpu_magic

pytestmark = pytest.mark.once

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))


def links(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    return {(page.parent / target).resolve() for target in targets}


def test_links_lead_to_files():
    assert [
        str(file) for page in [README, *PAGES] for file in links(page) if not file.exists()
    ] == []


def test_links_lead_to_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    assert [
        f"{page.name}: {file}#{anchor}"
        for page in [README, *PAGES]
        for file, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text())
        if anchor not in anchors(page.parent / file if file else page)
    ] == []


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES} <= links(README)


def test_troubleshooting_quotes_real_messages():
    texts = "\n".join(
        node.value
        for file in Path(tpu_magic.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    ours = (ROOT / "docs/troubleshooting.md").read_text().partition("## Messages of other")[0]
    first_cells = re.findall(r"^\| (`.*?`) \|", ours, re.MULTILINE)
    quotes = re.findall(r"`(.*?)`", " ".join(first_cells))
    pieces = [piece.strip() for quote in quotes for piece in quote.split("...")]
    assert pieces
    assert [piece for piece in pieces if piece not in texts] == []


def test_the_architecture_names_real_files():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    homes = ROOT, ROOT / "tpu_magic"
    assert named
    assert [name for name in named if not any((home / name).exists() for home in homes)] == []
