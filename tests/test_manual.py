import re

import pytest

from tests.support.manual import PAGES, each_page_with_code, run_page
from tests.support.outside import CHECKOUT


@each_page_with_code
def test_the_code_of_a_page_runs(page, tmp_path):
    process = run_page(page, tmp_path)

    absent = re.search(r"No module named '(?!tilewright)(\w+)", process.stderr)
    if process.returncode and absent:
        pytest.skip(f"needs {absent[1]}; tests/outside runs the whole page")
    assert process.returncode == 0, process.stderr


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [*PAGES, CHECKOUT / "CHANGELOG.md", CHECKOUT / "benchmarks/README.md"],
    ids=lambda page: page.relative_to(CHECKOUT).as_posix(),
)
def test_links_lead_to_files_and_headings_that_exist(page):
    prose = re.sub(r"`[^`]*`", "", prose_of(page))
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"
