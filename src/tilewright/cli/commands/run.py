"""Run a model on images or arrays, and show the top classes or save the outputs.

An image is turned upright, scaled to the model's size and normalised. A model
with one input runs on each file in turn. For one with more, give NAME=FILE for
each input, or .npz files that hold them by name.

examples:
  tilewright run resnet18.onnx cat.jpg dog.png --labels imagenet.txt
  tilewright run mobilenet.tflite cat.jpg --normalize signed --top 3 --json
  tilewright run model.onnx tokens=tokens.npy mask=mask.npy --output results.npz
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

import tilewright as tw
from tilewright.cli import results
from tilewright.cli.answers import Answer
from tilewright.cli.destinations import require_destination
from tilewright.cli.images import add_image_options
from tilewright.cli.inputs import group_files, read_sample
from tilewright.cli.labels import read_labels
from tilewright.cli.options import add_engine, add_shapes, count, path
from tilewright.cli.progress import Progress
from tilewright.cli.sizes import blaming_sizes
from tilewright.cli.subjects import given_shapes
from tilewright.errors import ArgumentError, Error
from tilewright.graph.model import Model
from tilewright.graph.report import printable


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=path, metavar="MODEL", help="an ONNX, TFLite or saved model")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="an image, .npy or .npz file")
    parser.add_argument(
        "--labels", type=path, metavar="FILE", help="the classes' names: one a line, or JSON"
    )
    parser.add_argument(
        "--top", type=count, default=5, metavar="K", help="how many classes to show (default: 5)"
    )
    parser.add_argument(
        "-o", "--output", type=path, metavar="FILE", help="save the outputs: .npy for one, or .npz"
    )
    add_shapes(parser, otherwise="the image's own size")
    add_engine(parser)
    add_image_options(parser)


def execute(options: Namespace) -> Answer:
    labels = options.labels and read_labels(options.labels)
    lines, facts, kept = [], [], []
    with Progress() as progress:
        progress.show("loading", 0)
        model = tw.load_model(options.model, options.engine)
        runs, inputs = group_files(options.inputs, model.inputs), dict(model.inputs)
        for name, shape in given_shapes(model, options.shape).items():
            inputs[name] = inputs[name]._replace(shape=shape)
        if options.output:
            sources = [source for files in runs for source in files.values()]
            sources += [options.labels] if options.labels else []
            _check_output(options.output, model)
            require_destination(options.output, options.model, *sources)

        for number, files in enumerate(runs, start=1):
            paths = list(map(str, files.values()))
            title = printable(", ".join(paths))
            progress.show(title, number / (len(runs) + 1))
            arrays, notes = read_sample(files, inputs, options, model.quantization)
            shapes = {name: array.shape for name, array in arrays.items()}
            try:
                with blaming_sizes(model, shapes, stored=arrays.keys() - notes):
                    outputs = model.run(arrays)
            except Error as error:
                raise type(error)(f"{title}: {error}") from None
            answer = results.describe(outputs, options.top, labels, model.quantization)
            lines += [f"{title} ({'; '.join(notes.values())})" if notes else title, answer.text]
            facts.append({"files": paths, "images": [*notes.values()], "outputs": answer.facts})
            if options.output:
                kept.append(outputs)

    if options.output:
        results.save(kept, options.output)
        lines.append(f"wrote {printable(str(options.output))}")
    return Answer(
        "\n".join(lines), {"runs": facts, "saved": options.output and str(options.output)}
    )


def _check_output(target: Path, model: Model) -> None:
    allowed = [".npy", ".npz"] if len(model.outputs) == 1 else [".npz"]
    if target.suffix.lower() not in allowed:
        raise ArgumentError(
            f"the outputs {list(model.outputs)} need a {' or '.join(allowed)} file, "
            f"got {str(target)!r}"
        )
