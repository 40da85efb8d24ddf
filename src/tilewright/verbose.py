"""Notes on standard error, when TILEWRIGHT_VERBOSE is set."""

import os
import sys

__all__: list[str] = []


def report(message: object) -> None:
    if os.environ.get("TILEWRIGHT_VERBOSE", "0").lower() not in ("", "0", "off", "false"):
        print(f"tilewright: {message}", file=sys.stderr)
