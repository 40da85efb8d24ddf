"""A progress bar on standard error, if that is a terminal and the work is not over at once."""

from __future__ import annotations

import shutil
import sys
import threading
import time
from typing import Self

from tilewright.graph.report import printable
from tilewright.language import compiler

_PATIENCE_SECONDS, _REDRAW_SECONDS = 0.3, 0.2
_CELLS = 24


class Progress:
    """A progress bar that erases itself. A thread draws it, so its clock runs in a long step."""

    def __init__(self) -> None:
        self._label, self._share = "", 0.0
        self._kernels = 0, 0  # of the compiler's latest batch: how many are done, and its size
        self._finished, self._painter = threading.Event(), threading.Thread(target=self._paint)

    def show(self, label: str, share: float) -> None:
        """Say what is being done, and the share of the work that is complete, from 0 to 1."""
        self._label, self._share = label, min(share, 1)

    def __enter__(self) -> Self:
        self._watching = compiler.watcher.set(self._count_kernels)
        if sys.stderr.isatty():
            self._painter.start()
        return self

    def __exit__(self, *_: object) -> None:
        compiler.watcher.reset(self._watching)
        self._finished.set()
        if self._painter.is_alive():
            self._painter.join()

    def _count_kernels(self, done: int, total: int) -> None:
        self._kernels = done, total

    def _status(self) -> tuple[str, float]:
        """The label and the share. A batch of kernels takes the bar over while it compiles."""
        done, total = self._kernels
        if done < total > 1:
            return f"compiling: {done} of {total} kernels", done / total
        return printable(self._label), self._share

    def _paint(self) -> None:
        start, width = time.monotonic(), shutil.get_terminal_size().columns - 1
        if self._finished.wait(_PATIENCE_SECONDS):
            return
        while not self._finished.is_set():
            (label, share), elapsed = self._status(), time.monotonic() - start
            bar = "#" * round(share * _CELLS)
            line = f"[{bar:<{_CELLS}}] {share:4.0%} {elapsed:3.0f} s  {label}"
            print(f"\r{line:<{width}.{width}}", end="", file=sys.stderr, flush=True)
            self._finished.wait(_REDRAW_SECONDS)
        print(f"\r{'':{width}}\r", end="", file=sys.stderr, flush=True)
