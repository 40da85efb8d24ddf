"""Runs TOSA text in Arm's reference model.

`tosa-tools` pins an old NumPy, so it lives in an environment of its own: $TOSA_TOOLS.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.support.outside import require_program


def run_tosa(text, inputs, outputs=1):
    """The list of results for a list of arrays, once the text has passed as valid TOSA 1.0."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.mlir").write_text(text, encoding="ascii")
        for number, array in enumerate(inputs):
            np.save(folder / f"input{number}.npy", np.asarray(array, order="C"))
        target = "specification_version=1.0 profiles=pro_int,pro_fp extensions=int16 level=8k"
        checks = [f"--tosa-attach-target={target}", "--tosa-validate"]
        _run(folder, "tosa-opt", *checks, "model.mlir", "-o", "checked.mlir")
        _run(folder, "tosa-translate", "--serialize", "model.mlir", "-o", "model.tosa")
        _run(
            folder,
            "tosa_reference_model",
            *("--tosa_file", "model.tosa", "--flatbuffer_dir", ".", "--output_dir", "."),
            *("--ifm_name", _list("TosaInput_{}", len(inputs))),
            *("--ifm_file", _list("input{}.npy", len(inputs))),
            *("--ofm_name", _list("TosaOutput_{}", outputs)),
            *("--ofm_file", _list("output{}.npy", outputs)),
        )
        return [np.load(folder / f"output{number}.npy") for number in range(outputs)]


def _list(pattern, count):
    return ",".join(map(pattern.format, range(count)))


def _run(folder, name, *arguments):
    root = os.environ.get("TOSA_TOOLS")
    program = require_program(str(Path(root, "bin", name)) if root else name)
    process = subprocess.run([program, *arguments], cwd=folder, capture_output=True, text=True)
    assert process.returncode == 0, f"{name}: {process.stdout[-3000:]}{process.stderr[-3000:]}"
