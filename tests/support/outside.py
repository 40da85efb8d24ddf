"""Systems and files that a machine may lack. Their tests then skip, but in CI they fail."""

import importlib
import importlib.metadata
import os
import shutil
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]


def missing(what):
    """End the test, or the whole module, for want of something."""
    if os.environ.get("TILEWRIGHT_TEST_STRICT"):
        pytest.fail(f"{what} is missing", pytrace=False)
    pytest.skip(f"{what} is missing", allow_module_level=True)


def require_module(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return missing(f"the package {name}")


def require_program(name):
    return shutil.which(name) or missing(f"the program {name}")


def require_data(name):
    """A file in the folder of outside data, which lies beside the checkout."""
    path = Path(os.environ.get("TILEWRIGHT_TEST_DATA") or CHECKOUT.parent / "shared") / name
    return path if path.exists() else missing(f"the file {path}")


def require_package_file(package, name):
    """A file that an installed package brings. The package is not imported."""
    try:
        return Path(importlib.metadata.distribution(package).locate_file(name))
    except importlib.metadata.PackageNotFoundError:
        return missing(f"the package {package}")


def require_model(repository, name):
    """A file of a pretrained model, which is downloaded once."""
    download = require_module("huggingface_hub").hf_hub_download
    try:
        return Path(download(repository, name))
    except OSError as error:
        return missing(f"the model {repository} ({error})")
