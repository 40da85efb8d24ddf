"""Runs Python in a process of its own, for what would change this one for good."""

import os
import subprocess
import sys
import textwrap

from tests.support.outside import CHECKOUT


def run_python(*arguments, cwd=None, timeout=300, **environment):
    """The finished process. A variable that is given as None is unset."""
    search_path = os.pathsep.join([str(CHECKOUT / "src"), str(CHECKOUT)])
    variables = {**os.environ, "PYTHONPATH": search_path, **environment}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def run_script(source, **options):
    """Like `run_python`, for source text that must succeed."""
    process = run_python("-c", textwrap.dedent(source), **options)
    assert process.returncode == 0, f"exit status {process.returncode}\n{process.stderr}"
    return process
