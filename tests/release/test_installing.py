"""Each way to get the package gives one that works. These need the package index."""

import shutil
import sys
import tomllib
import zipfile

import pytest

from tests.release.environments import Environment, run
from tests.support.outside import CHECKOUT, require_module, require_program
from tilewright import __version__

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
# The tests that lean hardest on NumPy and llvmlite: how arrays come in, and how code is made.
SENSITIVE_TO_VERSIONS = [
    "tests/functions/test_inputs.py",
    "tests/functions/test_mapped_files.py",
    "tests/functions/test_out.py",
    "tests/language/test_conversions.py",
    "tests/language/test_kernel.py",
    "tests/language/test_linker.py",
    "tests/types/test_interface.py",
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The folder of the sdist, and of the wheel that is made from it."""
    require_module("build")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, CHECKOUT, cwd=folder)
    return folder


@pytest.fixture
def wheel(built):
    return built / f"tilewright-{__version__}-py3-none-any.whl"


@pytest.fixture
def sdist(built):
    return built / f"tilewright-{__version__}.tar.gz"


@pytest.fixture
def git_url(tmp_path_factory):
    """A repository of the files as they are now, committed or not."""
    folder, git = tmp_path_factory.mktemp("repository"), require_program("git")
    run(git, "init", "--quiet", cwd=folder)
    run(git, "--work-tree", CHECKOUT, "add", "--all", cwd=folder)
    author = ("-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    run(git, *author, "commit", "--quiet", "--message", "All files", cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path)


def test_the_wheel_holds_the_whole_package_and_its_licence_and_no_more(wheel):
    source = CHECKOUT / "src"
    files = [*source.glob("tilewright/**/*.py"), source / "tilewright/py.typed"]

    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()

    packaged = {name for name in names if ".dist-info/" not in name}
    assert packaged == {file.relative_to(source).as_posix() for file in files}
    assert any(name.endswith("/LICENSE") for name in names)


@pytest.mark.parametrize("way", ["wheel", "sdist", "git_url"])
def test_it_installs_into_an_empty_environment_and_runs(way, environment, request):
    environment.install(request.getfixturevalue(way))

    assert set(environment.versions()) == {"llvmlite", "numpy", "tilewright"}
    assert __version__ in environment.run_main_job()
    assert __version__ in environment.run("tilewright", "info")


def test_it_works_with_the_oldest_versions_that_it_allows(wheel, environment):
    oldest = dict(requirement.split(">=") for requirement in PROJECT["dependencies"])
    environment.install(f"{wheel}[test]", *(f"{name}=={least}" for name, least in oldest.items()))

    installed = environment.versions()
    assert all(installed[name] in (least, f"{least}.0") for name, least in oldest.items())
    environment.run_main_job()
    environment.run("python", "-m", "pytest", "-q", *SENSITIVE_TO_VERSIONS, cwd=CHECKOUT)
    environment.run("python", "-m", "tests.soak", "--seed=0", "--cases=30", cwd=CHECKOUT)


def test_it_installs_and_runs_beside_the_current_numba(wheel, environment):
    """Numba allows one release of llvmlite, and shares its LLVM in the process."""
    environment.install("numba")
    before = environment.versions()
    environment.install(wheel)
    assert environment.versions() == before | {"tilewright": __version__}

    script = """
import numba, numpy as np, tilewright as tw
x = np.arange(100.0)
assert tw.reduce(x, "sum") == numba.njit(lambda x: x[0] + 4950)(x) == tw.moments(x).mean * 100
"""
    environment.run("python", "-W", "error", "-c", script)
