"""Show or clear the disk cache of compiled kernels.

Clearing is always safe: it removes only kernels, and they are compiled again
when they are needed. TILEWRIGHT_CACHE names another folder, or is 'off'.

examples:
  tilewright cache
  tilewright cache clear
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from tilewright.cli.answers import Answer, size_text
from tilewright.language import disk_cache


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "action", nargs="?", choices=("show", "clear"), default="show", help="default: show"
    )


def execute(options: Namespace) -> Answer:
    before = contents()
    if options.action == "show":
        return before
    doomed = disk_cache.entries()
    for entry in doomed:
        entry.remove()
    after = contents()
    text = f"removed {len(doomed)} kernels\n{after.text}"
    return Answer(text, {**after.facts, "removed": len(doomed)})


def contents() -> Answer:
    folder, sizes = disk_cache.folder(), [entry.size for entry in disk_cache.entries()]
    facts = {
        "folder": folder and str(folder),
        "kernels": len(sizes),
        "bytes": sum(sizes),
        "capacity_bytes": disk_cache.CAPACITY_BYTES,
    }
    used = f"{size_text(sum(sizes))} of {size_text(disk_cache.CAPACITY_BYTES)}"
    return Answer(f"{folder}: {len(sizes)} kernels, {used}" if folder else "off", facts)
