import importlib
import inspect
import pkgutil
import re
import runpy

import tilewright as tw
from tests.support.outside import CHECKOUT
from tilewright.graph import Graph, Model, Profile

PAGE = runpy.run_path(str(CHECKOUT / "docs" / "generate_api.py"))["page"]()


def test_the_page_is_current():
    is_current = (CHECKOUT / "docs" / "api.md").read_text(encoding="utf-8") == PAGE

    assert is_current, "docs/api.md is out of date: run `make api`"


def test_it_has_every_public_name_with_its_real_parameters():
    for name in set(tw.__all__) - {"__version__", "post"}:
        value = getattr(tw, name)
        section = PAGE.split(f" `tilewright.{name}`\n")[1].split("\n#")[0]

        assert inspect.getdoc(value), name
        if inspect.isfunction(value):
            parameters = list(inspect.signature(value).parameters)
            assert re.findall(r"[(,]\s*(\w+)(?=[,=)])", section.split("```")[1]) == parameters
            assert set(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)) <= set(parameters)


def test_its_links_lead_to_its_headings():
    headings = re.findall(r"^#+ (.*)$", PAGE, re.MULTILINE)
    anchors = [re.sub(r"[^\w ]", "", heading).replace(" ", "-").lower() for heading in headings]
    targets = re.findall(r"\]\(#(.*?)\)", PAGE)

    assert [target for target in targets if anchors.count(target) != 1] == []


def test_only_the_modules_on_the_page_export_names():
    for module in pkgutil.iter_modules(tw.__path__, "tilewright."):
        if "._" not in module.name:
            is_public = f"## `{module.name}`" in PAGE and module.name != "tilewright.compat"
            assert bool(importlib.import_module(module.name).__all__) == is_public, module.name


def test_it_has_every_member_of_the_classes_that_users_hold():
    for kind in (tw.Plan, tw.Primitive, tw.Quantized, tw.TensorSpec, Graph, Model, Profile):
        section = PAGE.split(f".{kind.__name__}`\n\n")[1].split("\n#")[0]
        members = [name for name in vars(kind) if not name.startswith("_")]

        assert [name for name in members if not re.search(rf"\b{name}\b", section)] == []
