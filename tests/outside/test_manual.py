from tests.support.manual import each_page_with_code, run_page
from tests.support.outside import missing


@each_page_with_code
def test_the_code_of_a_page_runs_with_every_optional_package(page, tmp_path):
    process = run_page(page, tmp_path)

    if process.returncode and "ModuleNotFoundError" in process.stderr:
        missing(f"a package ({process.stderr.splitlines()[-1]})")
    assert process.returncode == 0, process.stderr
