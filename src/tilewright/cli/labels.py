"""The names of a classifier's classes, from a text or a JSON file."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from tilewright.errors import FormatError

_LARGEST_BYTES = 16 << 20
_FORMS = 'it must be a list of names, or names by number as in {"0": "cat"}'


def read_labels(path: Path) -> list[str]:
    """A file's labels, in the order of the classes. Blank lines are still among them."""
    with path.open("rb") as file:
        data = file.read(_LARGEST_BYTES + 1)
    try:
        if len(data) > _LARGEST_BYTES:
            raise ValueError(f"it is over {_LARGEST_BYTES >> 20} MiB")
        text = data.decode(json.detect_encoding(data))  # UTF-8, 16 or 32, less any byte-order mark
        is_json = path.suffix.lower() == ".json"
        labels = _from_json(json.loads(text)) if is_json else re.split("\r\n?|\n", text)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FormatError(f"{str(path)!r}, line {line}: save the labels as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise FormatError(f"cannot read the labels in {str(path)!r}: {error}") from None
    return [" ".join(label.rstrip("\0").split()) for label in labels]


def labels_for(classes: int, labels: list[str]) -> list[str] | None:
    """A label for each class, or None. Blank lines are dropped, unless they stand for classes."""
    filled = [label for label in labels if label]
    if len(filled) == classes:
        return filled
    is_complete = len(labels) >= classes and labels[classes - 1] and not any(labels[classes:])
    return labels[:classes] if is_complete else None


def _from_json(data: Any) -> list[str]:
    """The labels in JSON: a list, or names by number, perhaps under "id2label".

    A name may follow an identifier.
    """
    if isinstance(data, dict):
        data = data.get("id2label", data)
    if isinstance(data, dict):
        data = [data.get(str(number)) for number in range(len(data))]
    if not isinstance(data, list):
        raise ValueError(_FORMS)
    names = [entry[-1] if isinstance(entry, list) and entry else entry for entry in data]
    for number, name in enumerate(names):
        if not isinstance(name, str):
            raise ValueError(f"class {number} has no name: {_FORMS}")
    return names
