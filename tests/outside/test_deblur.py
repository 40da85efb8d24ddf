import re

import pytest

from tests.support.outside import CHECKOUT, require_module
from tests.support.processes import run_python

Image = require_module("PIL.Image")
DEBLUR = CHECKOUT / "examples/deblur.py"


def test_the_demo_restores_its_photograph_on_generated_kernels(tmp_path):
    require_module("skimage")
    process = run_python(DEBLUR, cwd=tmp_path)

    assert process.returncode == 0, process.stderr
    before, after = map(float, re.findall(r"([\d.]+) dB", process.stdout))
    assert after > before + 10
    assert "reference" not in process.stdout
    with Image.open(tmp_path / "build/deblur.png") as picture:
        assert picture.size == (2 * 496, 496)


@pytest.mark.parametrize("mode", ["L", "RGBA", "I;16"])
def test_the_demo_takes_the_users_own_file(mode, tmp_path):
    Image.new(mode, (50, 40)).save(tmp_path / "black.png")
    process = run_python(DEBLUR, "black.png", "--output", "out.jpg", cwd=tmp_path)

    assert (process.returncode, process.stderr) == (0, "")
    assert (tmp_path / "out.jpg").exists()


def test_the_demo_names_a_file_that_it_cannot_read(tmp_path):
    (tmp_path / "notes.txt").write_text("no picture")
    process = run_python(DEBLUR, "notes.txt", cwd=tmp_path)

    assert process.returncode == 2
    assert "cannot use notes.txt" in process.stderr
