"""Writes api.md from the docstrings: `make api`.

It reads the source and imports none of it, so the page is the same whichever optional packages
are installed. A new module in `interop` or `compat` is found by itself, if it exports anything.
"""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TypeAlias

PAGE = Path(__file__).with_name("api.md")
SOURCE = Path(__file__).resolve().parents[1] / "src"

Definition: TypeAlias = ast.FunctionDef | ast.ClassDef

_WIDTH = 100
# Classes that only the package itself constructs.
_NOT_CONSTRUCTED = ("Plan", "PreparedModel", "Primitive", "Profile")
# Modules of many small things, which get a row each.
_TABULATED = ("tilewright.post", "tilewright.graph.layers")
# The modules whose pages have other names.
_TOPICS = {"ndimage": "imaging", "onnx_backend": "onnx", "onnxruntime": "onnx"}
_HOMES: dict[ast.AST, str] = {}  # the module of each definition that has been read
_INTRODUCTION = """\
# API reference

`make api` writes this page from the docstrings. [Using Tilewright](usage.md) has the rules that
all functions share: arrays, types, layouts, `out=` and errors.

The public modules are those on this page, and their public names are those in `__all__`. A member
of a class is public if the manual describes it. All else is private, even without an underscore,
and may change in any release: every other module, such as `tilewright.cpu` or
`tilewright.graph.structure`, and the methods of layers, which are not for subclassing."""
_COMPAT = """\
## `tilewright.compat`

These packages keep the names of the interfaces that they stand in for."""


def page() -> str:
    modules = [*sorted(["tilewright", "tilewright.graph", *_TABULATED]), *_children("interop")]
    parts = [_INTRODUCTION, _contents({name: name for name in [*modules, "tilewright.compat"]})]
    for module in modules:
        parts += _module(module)
    parts.append(_COMPAT)
    for module in _children("compat"):
        parts += f"### `{module}`", *_overview(module)
    return "\n\n".join(parts) + "\n"


def _children(package: str) -> list[str]:
    paths = (SOURCE / "tilewright" / package).glob("[!_]*")
    found = (path for path in paths if path.suffix == ".py" or (path / "__init__.py").exists())
    return sorted(filter(_exports, (f"tilewright.{package}.{path.stem}" for path in found)))


@cache
def _tree(module: str) -> ast.Module:
    path = SOURCE.joinpath(*module.split("."))
    file = path / "__init__.py" if (path / "__init__.py").exists() else path.with_suffix(".py")
    tree = ast.parse(file.read_text(encoding="utf-8"))
    _HOMES.update(dict.fromkeys(tree.body, module))
    return tree


def _exports(module: str) -> list[str]:
    for node in _tree(module).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return list(ast.literal_eval(node.value))
    return []


def _definition(module: str, name: str) -> Definition | None:
    """The function or class behind a name, through any imports. None for anything else."""
    for node in reversed(_tree(module).body):  # an overloaded function's last form has the words
        if isinstance(node, Definition) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and node.module != module:
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    is_ours = node.module and node.module.startswith("tilewright")
                    return _definition(str(node.module), alias.name) if is_ours else None
    return None


def _module(module: str) -> Iterator[str]:
    """Its functions come first, then its classes."""
    found = filter(None, (_definition(module, name) for name in _exports(module)))
    definitions = sorted(found, key=lambda node: isinstance(node, ast.ClassDef))
    yield f"## `{module}`"
    yield from _overview(module)
    if module in _TABULATED:
        yield _table(("Name", "Meaning"), list(map(_row, definitions)))
        return
    if definitions:
        yield _contents({node.name: _heading(module, node) for node in definitions})
    for node in definitions:
        yield f"### {_heading(module, node)}"
        if form := _signature(node):
            yield _code(textwrap.fill(form, _WIDTH, subsequent_indent=" " * (len(node.name) + 1)))
        yield from _prose(node)
        if isinstance(node, ast.ClassDef):
            yield from _members(node)


def _overview(module: str) -> Iterator[str]:
    """Its docstring, and a link to its page of the manual."""
    yield from _prose(_tree(module))
    name = module.rpartition(".")[2]
    if (topic := PAGE.with_stem(_TOPICS.get(name, name))).exists():
        yield f"See [{topic.name}]({topic.name})."


def _heading(module: str, node: Definition) -> str:
    """Anchors ignore case, so without the word `Conv` and `conv` would share one."""
    return f"{'class ' if isinstance(node, ast.ClassDef) else ''}`{module}.{node.name}`"


def _contents(headings: dict[str, str]) -> str:
    anchors = {name: re.sub("[.`]", "", text).replace(" ", "-") for name, text in headings.items()}
    links = (f"[`{name}`](#{anchor.lower()})" for name, anchor in anchors.items())
    return textwrap.fill(", ".join(links), _WIDTH, break_long_words=False, break_on_hyphens=False)


def _members(node: ast.ClassDef) -> Iterator[str]:
    public = [method for name, method in _methods(node).items() if not name.startswith("_")]
    if rows := [_row(method) for method in public if ast.get_docstring(method)]:
        yield _table(("Member", "Meaning"), rows)
    if others := [_row(method)[0] for method in public if not ast.get_docstring(method)]:
        yield f"It also has {', '.join(others)}."


def _methods(node: ast.ClassDef) -> dict[str, ast.FunctionDef]:
    return {member.name: member for member in node.body if isinstance(member, ast.FunctionDef)}


def _row(node: Definition) -> tuple[str, str]:
    return f"`{_signature(node) or node.name}`", _escaped(ast.get_docstring(node) or "")


def _signature(node: Definition) -> str | None:
    """None for what is not called, such as a property."""
    marks = " ".join(map(ast.unparse, node.decorator_list))
    if isinstance(node, ast.FunctionDef):
        return None if re.search("property|lazy", marks) else f"{node.name}({_parameters(node)})"
    if node.name in _NOT_CONSTRUCTED:
        return None
    if constructor := _methods(node).get("__init__"):
        return f"{node.name}({_parameters(constructor)})"
    if "dataclass" not in marks:
        return None
    fields = list(_fields(node).values())
    star = "*, " if fields and "kw_only" in marks else ""
    return f"{node.name}({star}{', '.join(fields)})".replace("'", '"')


def _fields(node: Definition | None) -> dict[str, str]:
    """A dataclass's fields, with their defaults. Those that it inherits come first."""
    fields: dict[str, str] = {}
    if isinstance(node, ast.ClassDef):
        for base in reversed(node.bases):
            fields |= _fields(_definition(_HOMES[node], ast.unparse(base)))
        for field in node.body:
            if isinstance(field, ast.AnnAssign) and "ClassVar" not in ast.unparse(field.annotation):
                parts = [ast.unparse(part) for part in (field.target, field.value) if part]
                fields[parts[0]] = "=".join(parts)
    return {name: text for name, text in fields.items() if not name.startswith("_")}


def _parameters(function: ast.FunctionDef) -> str:
    """With their defaults, and without their annotations."""
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(function.args)).replace("'", '"')


def _prose(node: Definition | ast.Module) -> Iterator[str]:
    """A docstring's paragraphs. "Args:" becomes a table, and what is indented stays code."""
    for paragraph in filter(None, (ast.get_docstring(node) or "").split("\n\n")):
        heading, _, rest = paragraph.partition(":\n")
        if heading == "Args":
            entries = re.split(r"\n(?! )", textwrap.dedent(rest))
            pairs = (entry.split(": ", 1) for entry in entries)
            yield _table(("Parameter", "Meaning"), [(f"`{n}`", _escaped(t)) for n, t in pairs])
        elif heading in ("Returns", "Raises"):
            yield f"**{heading}:** {_escaped(textwrap.dedent(rest))}"
        elif paragraph.startswith("    "):
            yield _code(textwrap.dedent(paragraph))
        else:
            yield _escaped(paragraph)


def _code(text: str) -> str:
    return f"```py\n{text}\n```"  # the tests run only the blocks that say "python"


def _table(headings: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    return "\n".join(f"| {a} | {b} |" for a, b in [headings, ("---", "---"), *cells])


def _escaped(text: str) -> str:
    """Formulas must not turn into emphasis, tags or links. Code spans are left alone."""
    return re.sub(r"(`[^`]*`)|\*|<|\](?=\()", lambda found: found[1] or f"\\{found[0]}", text)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
