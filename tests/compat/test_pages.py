"""Each interface's page lists all that it offers."""

import importlib
import re
from enum import Enum

import pytest

from tests.support.outside import CHECKOUT

PAGES = {"ndimage": "imaging"}


@pytest.mark.parametrize("name", ["armnn", "mkldnn", "mps", "ndimage"])
def test_every_public_name_is_in_the_table_of_members(name):
    interface = importlib.import_module(f"tilewright.compat.{name}")
    page = (CHECKOUT / "docs" / f"{PAGES.get(name, name)}.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"\w+", page.partition("## Members")[2]))

    offered = {n for n in interface.__all__ if not isinstance(getattr(interface, n), Enum)}

    assert offered - listed == set()
