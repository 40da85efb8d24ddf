"""The real Arm NN: Debian's PyArmNN, which only the system's Python can import."""

import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from tests.support import courier
from tests.support.outside import CHECKOUT, missing, require_program

_SYSTEM_PYTHON = "/usr/bin/python3"
_PRINT_BACKENDS = """
import pyarmnn as ann
runtime = ann.IRuntime(ann.CreationOptions())
print(runtime.GetDeviceSpec())
"""


def call_with_real_armnn(function, calls):
    """`[function(pyarmnn, *arguments) for arguments in calls]`, all in one process.

    The function's module is imported there, so it may need only NumPy. Arguments and results are
    arrays and plain Python data.
    """
    _require_armnn()
    with tempfile.TemporaryDirectory() as folder:
        parcel = Path(folder, "parcel")
        courier.write(parcel, (function, list(calls)))
        process = _run("-m", courier.__name__, "pyarmnn", parcel)
        assert process.returncode == 0, f"exit status {process.returncode}\n{process.stderr}"
        return courier.read(parcel)


def run_with_real_armnn(source):
    """What a PyArmNN script prints. It must succeed."""
    _require_armnn()
    # On import, PyArmNN may print which parsers it lacks.
    greeting = _run("-c", "import pyarmnn").stdout
    process = _run("-c", source)
    assert process.returncode == 0, f"exit status {process.returncode}\n{process.stderr}"
    return process.stdout.removeprefix(greeting)


@cache
def _require_armnn():
    require_program(_SYSTEM_PYTHON)
    if "CpuRef" not in _run("-c", _PRINT_BACKENDS).stdout:
        missing("Debian's python3-pyarmnn with libarmnn-cpuref-backend22")


def _run(*arguments):
    return subprocess.run(
        [_SYSTEM_PYTHON, "-B", *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(CHECKOUT)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
