"""The `tilewright` command. Its options and its JSON are public; this package is not."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import tilewright as tw
from tilewright.cli.commands import bench, cache, explain, export, info, run
from tilewright.graph.report import printable

__all__: list[str] = []

_COMMANDS = {
    "info": info,
    "explain": explain,
    "bench": bench,
    "run": run,
    "export": export,
    "cache": cache,
}
_FAILED, _MISUSED, _INTERRUPTED, _UNREAD = 1, 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _complain(f"{message} (see '{self.prog} --help')")
        self.exit(_MISUSED)


def main(words: Sequence[str] | None = None) -> int:
    """Run one command, and give the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label may not fit the terminal
    try:
        options = _parse(sys.argv[1:] if words is None else words)
        if getattr(options, "threads", None):
            tw.set_threads(options.threads)
        answer = _COMMANDS[options.command].execute(options)
        print(answer.json() if options.json else answer.text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        return _UNREAD
    except KeyboardInterrupt:
        _complain("interrupted")
        return _INTERRUPTED
    except (tw.Error, OSError, ImportError, MemoryError) as error:
        _complain(_reason(error))
        return _FAILED
    return 0


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="tilewright",
        description="Inspect, time, run and export neural-network primitives and models.",
        epilog="'tilewright COMMAND --help' has the options of a command, and examples.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"tilewright {tw.__version__}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        summary, _, details = (command.__doc__ or "").partition("\n\n")
        own = choices.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=details,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.add_options(own)
        own.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
        own.set_defaults(command=name)
    if words and words[0] in _COMMANDS:  # only a command's own parser takes options among files
        return choices.choices[words[0]].parse_intermixed_args(words[1:])
    return parser.parse_args(words or ["--help"])


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{os.fspath(error.filename)!r}: {error.strerror}"
    return f"out of memory. {error}" if isinstance(error, MemoryError) else str(error)


def _complain(message: str) -> None:
    print(f"tilewright: error: {printable(' '.join(message.split()))}", file=sys.stderr)
