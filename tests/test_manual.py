import re

import pytest

from tests.support.manual import PAGES, each_page_with_code, run_page


@each_page_with_code
def test_the_code_of_a_page_runs(page, tmp_path):
    process = run_page(page, tmp_path)

    absent = re.search(r"No module named '(?!tilewright)(\w+)", process.stderr)
    if process.returncode and absent:
        pytest.skip(f"needs {absent[1]}; tests/outside runs the whole page")
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_that_exist(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)

    assert [target for target in targets if not (page.parent / target).exists()] == []
