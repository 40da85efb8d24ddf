"""Empty virtual environments, and programs run in them away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

MAIN_JOB = Path(__file__).with_name("main_job.py")


def run(*command, cwd, **variables):
    """Its output. Nothing leads it to the checkout, or to another environment's kernels."""
    unset = ("PYTHON", "TILEWRIGHT_", "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(unset)}
    process = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=kept | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, f"{command} failed\n{process.stdout}\n{process.stderr}"
    return process.stdout


class Environment:
    """It has not even pip, which works on it from outside."""

    def __init__(self, folder):
        self.folder, home = folder, folder / "venv"
        venv.create(home, symlinks=os.name != "nt")
        self._scripts = Path(sysconfig.get_path("scripts", "venv", {"base": home}))

    def install(self, *requirements):
        self._pip("install", "--quiet", "--no-compile", *requirements)

    def versions(self):
        lines = self._pip("list", "--format=freeze").lower().split()
        return dict(line.split("==") for line in lines)

    def run(self, program, *arguments, cwd=None):
        cache = str(self.folder / "kernels")
        command = shutil.which(program, path=self._scripts)
        return run(command, *arguments, cwd=cwd or self.folder, TILEWRIGHT_CACHE=cache)

    def run_main_job(self):
        return self.run("python", shutil.copy(MAIN_JOB, self.folder))

    def _pip(self, *arguments):
        python = shutil.which("python", path=self._scripts)
        return run(sys.executable, "-m", "pip", "--python", python, *arguments, cwd=self.folder)
