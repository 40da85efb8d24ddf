"""NVIDIA's assembler, from its wheel or the PATH."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from tests.support.outside import missing

ARCHITECTURES = ("sm_80", "sm_90")


@cache
def find_ptxas():
    in_wheels = (path for home in sys.path for path in Path(home).glob("nvidia/*/bin/ptxas"))
    return next(in_wheels, None) or shutil.which("ptxas") or missing("the program ptxas")


def assert_assembles_without_spills(ptx, label):
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder) / "kernel.ptx").write_bytes(ptx)
        for architecture in ARCHITECTURES:
            options = ["-arch", architecture, "--verbose", "--warning-as-error", "-o", os.devnull]
            run = subprocess.run([find_ptxas(), *options, source], capture_output=True, text=True)
            context = f"{label} for {architecture}:\n{run.stderr}"
            assert run.returncode == 0, context
            sizes = re.findall(r"(\d+) bytes (?:stack frame|spill)", run.stderr)
            assert set(sizes) == {"0"}, context
