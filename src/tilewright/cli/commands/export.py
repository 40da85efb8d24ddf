"""Write a model as TOSA, as a Graphviz drawing, or in Tilewright's own format.

The ending of OUTPUT chooses the format: .mlir for TOSA, .dot or .gv for the
drawing, and .twm for a file that loads without onnx or tflite.

examples:
  tilewright export resnet18.onnx resnet18.mlir --shape 8x3x224x224
  tilewright export resnet18.onnx resnet18.twm
  tilewright export resnet18.onnx - --format dot | dot -Tsvg -o resnet18.svg
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

import tilewright as tw
from tilewright.cli.answers import Answer, size_text
from tilewright.cli.destinations import require_destination
from tilewright.cli.options import add_shapes, path
from tilewright.cli.progress import Progress
from tilewright.cli.sizes import blaming_sizes
from tilewright.cli.subjects import input_shapes, shapes_text
from tilewright.errors import ArgumentError
from tilewright.graph.report import printable
from tilewright.graph.saving import replacing

_FORMATS = {".mlir": "tosa", ".dot": "dot", ".gv": "dot", ".twm": "twm"}


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=path, metavar="MODEL", help="an ONNX, TFLite or saved model")
    parser.add_argument("output", metavar="OUTPUT", help="a file, or - for standard output")
    parser.add_argument(
        "--format", choices=("tosa", "dot", "twm"), help="needed if OUTPUT's ending does not tell"
    )
    add_shapes(parser, otherwise="for TOSA, a batch of 1 and 224 elsewhere")


def execute(options: Namespace) -> Answer:
    target, is_printed = path(options.output), options.output == "-"
    kind = options.format or _FORMATS.get(target.suffix.lower())
    if kind is None:
        endings = ", ".join(_FORMATS)
        raise ArgumentError(f"{options.output!r} ends in none of {endings}: give --format")
    if kind == "twm" and (is_printed or options.shape):
        raise ArgumentError("a saved model goes to a file, and takes no --shape: it keeps them all")

    with Progress() as progress:
        progress.show("loading", 0)
        model = tw.load_model(options.model)
        if not is_printed:
            require_destination(target, options.model)
        progress.show("exporting", 0.5)
        shapes = input_shapes(model, options.shape) if kind == "tosa" or options.shape else None
        facts = {"format": kind, "inputs": shapes}
        if kind == "twm":
            model.save(target)
        else:
            with blaming_sizes(model, shapes or {}):
                text = model.to_tosa(shapes) if kind == "tosa" else model.to_dot(shapes)
            if is_printed:
                return Answer(text.rstrip(), {**facts, "text": text})
            with replacing(target) as file:
                file.write(text.encode())
    size, fixed = target.stat().st_size, f", for {shapes_text(shapes)}" if shapes else ""
    message = f"wrote {printable(str(target))}: {size_text(size)}{fixed}"
    return Answer(message, {**facts, "file": str(target), "bytes": size})
