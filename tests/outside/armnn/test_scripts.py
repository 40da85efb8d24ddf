"""Whole PyArmNN scripts, which must print the same with only their import changed."""

from pathlib import Path

import pytest

from tests.outside.armnn.files import classifier
from tests.support.armnn import run_with_real_armnn
from tests.support.processes import run_script

SCRIPTS = sorted(Path(__file__).with_name("scripts").glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_script_prints_the_same(script, rng, tmp_path, monkeypatch):
    (path := tmp_path / "model.tflite").write_bytes(classifier(rng, "uint8"))
    monkeypatch.setenv("MODEL", str(path))
    source = script.read_text(encoding="utf-8")
    changed = source.replace("import pyarmnn as ann", "import tilewright.compat.armnn as ann")
    assert changed != source
    expected = run_with_real_armnn(source)
    assert len(expected.splitlines()) > 5
    assert run_script(changed).stdout.splitlines() == expected.splitlines()
