"""A progress bar on standard error, if that is a terminal and the work is not over at once."""

from __future__ import annotations

import shutil
import sys
import threading
import time
from typing import Self

from tilewright.graph.report import printable

_PATIENCE_SECONDS, _REDRAW_SECONDS = 0.3, 0.2
_CELLS = 24


class Progress:
    """A progress bar that erases itself. A thread draws it, so its clock runs in a long step."""

    def __init__(self) -> None:
        self._label, self._share = "", 0.0
        self._finished, self._painter = threading.Event(), threading.Thread(target=self._paint)

    def show(self, label: str, share: float) -> None:
        """Say what is being done, and the share of the work that is complete, from 0 to 1."""
        self._label, self._share = label, min(share, 1)

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._painter.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        if self._painter.is_alive():
            self._painter.join()

    def _paint(self) -> None:
        start, width = time.monotonic(), shutil.get_terminal_size().columns - 1
        if self._finished.wait(_PATIENCE_SECONDS):
            return
        while not self._finished.is_set():
            bar, elapsed = "#" * round(self._share * _CELLS), time.monotonic() - start
            line = (
                f"[{bar:<{_CELLS}}] {self._share:4.0%} {elapsed:3.0f} s  {printable(self._label)}"
            )
            print(f"\r{line:<{width}.{width}}", end="", file=sys.stderr, flush=True)
            self._finished.wait(_REDRAW_SECONDS)
        print(f"\r{'':{width}}\r", end="", file=sys.stderr, flush=True)
