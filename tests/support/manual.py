"""The Python blocks of the manual. Those of one page run in order, as one script."""

import re
import textwrap

import pytest

from tests.support.outside import CHECKOUT
from tests.support.processes import run_python

_BLOCK = re.compile(r"^ *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def script_of(page):
    """The page's code, each line at its own line number, so that a traceback leads to it."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in _BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n"))
        script += textwrap.dedent(block[1])
    return script


def table_in(page, corner):
    """The table whose first heading is `corner`, as {first cell: {heading: cell}}."""
    text = (CHECKOUT / page).read_text(encoding="utf-8")
    lines = text[text.index(f"| {corner} |") :].split("\n\n")[0].splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(headings[1:], row[1:], strict=True)) for row in rows}


def run_page(page, folder):
    script = folder / f"{page.stem}_md.py"
    script.write_text(script_of(page), encoding="utf-8")
    return run_python(script, cwd=folder)


PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
each_page_with_code = pytest.mark.parametrize(
    "page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name
)
