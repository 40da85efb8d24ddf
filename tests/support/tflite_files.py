"""Small TFLite files, and LiteRT's results for them. `Builder` writes files of several layers."""

from typing import NamedTuple

import numpy as np

import tilewright as tw
from tests.support.outside import require_module

require_module("tflite")
builder = require_module("benchmarks.tflite.builder")
Builder, Element = builder.Builder, builder.Element


class Steps(NamedTuple):
    """A quantised array. Several scales lie along `axis`."""

    q: np.ndarray
    scale: object
    zero_point: object = 0
    axis: int = 0


class Fed(NamedTuple):
    """An array, or `Steps`, that each run is given."""

    value: object


def one_operator(kind, *inputs, result=None, **options):
    """The bytes of a model of one operator, and the arrays to run it on.

    An input is `Fed`, a constant, or None if left out. `result` is an `Element` or a list of them,
    by default that of the first input that is fed.
    """
    model, tensors, arrays, elements = Builder(), [], {}, []
    for given in inputs:
        value = given.value if isinstance(given, Fed) else given
        array, *steps = value if isinstance(value, Steps) else (value,)
        if isinstance(given, Fed):
            elements.append(Element(array.dtype, *steps))
            arrays[name := f"x{len(arrays)}"] = array
            tensors.append(model.input(array.shape, elements[-1], name))
        else:
            tensors.append(-1 if given is None else model.constant(array, *steps))
    results = model.add(kind, tensors, result or elements[0], **options)
    return model.build(*np.ravel(results).tolist()), arrays


def run_litert(data, arrays, resolver="BUILTIN_REF"):
    """LiteRT's outputs by name, for arrays by name."""
    interpreter = builder.interpreter(data, resolver)
    indices = {each["name"]: each["index"] for each in interpreter.get_input_details()}
    for name, array in arrays.items():
        interpreter.resize_tensor_input(indices[name], array.shape)
    interpreter.allocate_tensors()
    for name, array in arrays.items():
        interpreter.set_tensor(indices[name], array)
    interpreter.invoke()
    return {y["name"]: interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details()}


def assert_agrees(data, arrays, engine=None, resolver="BUILTIN_REF", steps=0, error=1e-5):
    """Integers may differ by `steps`, and floats by `error` times the largest of their output."""
    found, expected = tw.load_model(data, engine).run(arrays), run_litert(data, arrays, resolver)
    assert list(found) == list(expected)
    for name, wanted in expected.items():
        assert (found[name].shape, found[name].dtype) == (wanted.shape, wanted.dtype), name
        is_real = wanted.dtype.kind == "f"
        bound = error * abs(wanted[np.isfinite(wanted)]).max(initial=0) if is_real else steps
        pair = (array.astype(np.float64) for array in (found[name], wanted))
        np.testing.assert_allclose(*pair, rtol=0, atol=bound, err_msg=name)
