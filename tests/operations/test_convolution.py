import numpy as np
import pytest

import tilewright as tw
from tilewright import TensorSpec
from tilewright.language import compiler

X, W, DY = np.ones((1, 4, 6, 6)), np.ones((2, 4, 3, 3)), np.ones((1, 2, 4, 4))


@pytest.fixture(autouse=True)
def no_machine_code(monkeypatch):
    monkeypatch.setattr(compiler, "load_all", lambda *arguments: pytest.fail("a kernel was loaded"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stride": 0}, "stride must be at least 1, got 0"),
        ({"stride": 1.5}, "stride must be an integer, got 1.5"),
        ({"stride": (1, 1, 1)}, "stride needs one entry for each of the 2 spatial axes"),
        ({"dilation": -1}, "dilation must be at least 1, got -1"),
        ({"dilation": 10**5000}, r"dilation must be at most 2\*\*48"),
        ({"groups": 0}, "groups must be at least 1, got 0"),
        ({"padding": "full"}, "padding.*'same', 'valid'; got 'full'"),
        ({"padding": None}, "padding must be an integer, got None"),
        ({"padding": (1, 1, 1, 1)}, "padding needs one entry for each of the 2"),
        ({"padding": ((1, 2, 3), 0)}, r"padding of an axis must be one amount or two"),
        ({"padding_mode": "circular"}, "padding_mode must be one of.*'wrap'; got 'circular'"),
        ({"layout": "chw"}, "layout must be.*got 'chw'"),
        ({"weights_layout": "iohw"}, "weights_layout must be.*got 'iohw'"),
        ({"algorithm": "fast"}, "algorithm must be one of.*got 'fast'"),
        ({"post_ops": "rely"}, "a post-op.*got 'rely'"),
        ({"post_ops": "clip"}, r"post-op 'clip' needs arguments: use tw.post.clip"),
        ({"post_ops": ["relu"] * 17}, "at most 16 post-ops fit, got 17"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_parameter_is_named_with_its_value(changes, message):
    for make in (tw.conv, tw.Conv):
        with pytest.raises(tw.ArgumentError, match=f"conv: {message}"):
            make(X, W, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[0, 0]}, r"x has shape \(6, 6\).*needs 3 to 5 axes.*layout='spatial'"),
        ({"x": X[0], "layout": "NCHW"}, "layout 'NCHW' needs 4 axes"),
        ({"w": W[0]}, r"weights have shape \(4, 3, 3\), but need 4 axes"),
        ({"x": X[:, :3]}, "x has 3 channels.*expect 4.*layout='channels_last'"),
        ({"groups": 2}, "x has 4 channels.*expect 8 in 2 groups"),
        ({"groups": 4}, "2 output channels, which do not divide into 4 groups"),
        ({"w": W[..., :0]}, "empty window"),
        ({"x": X[..., :2]}, "axis 1, the window of 3 is larger than the input, which has size 2"),
        ({"dilation": 2**32}, r"window of 8589934593 \(3 taps, dilation 4294967296\)"),
        ({"padding": -2}, r"size 6 and padding \(-2, -2\)"),
        ({"padding": 2**40}, "over the 16 TiB limit"),
        ({"bias": [1, 2, 3]}, r"bias has shape \(3,\), but needs \(2,\)"),
        ({"post_ops": tw.post.add([1, 2])}, r"shape \(2,\), which does not broadcast"),
    ],
)
def test_shapes_that_do_not_fit_are_explained(changes, message):
    for make in (tw.conv, tw.Conv):
        with pytest.raises(tw.ShapeError, match=message):
            make(**{"x": X, "w": W} | changes)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tw.conv_backward_data(DY, W, 6), tw.ShapeError, "x_shape must be a sequence"),
        (lambda: tw.conv_backward_data(DY, W, (1, 4, -1, 6)), tw.ShapeError, "at least 0, got -1"),
        (lambda: tw.conv_backward_data(DY, W, (2, 4, 6, 6)), tw.ShapeError, r"gives \(2, 2, 4, 4"),
        (lambda: tw.conv_backward_weights(DY, X, (2, 4, 2, 2)), tw.ShapeError, "dy has shape"),
        (lambda: tw.conv_backward_weights(DY, X, W.shape, with_bias=2), tw.ArgumentError, "True"),
        (lambda: tw.conv_transpose(X, W), tw.ShapeError, "x has 4 channels.*expect 2"),
        (lambda: tw.conv_transpose(DY, W, padding=3), tw.ShapeError, "leave no output"),
        (lambda: tw.conv_transpose(DY, W, output_padding=1), tw.ArgumentError, "below the stride"),
        (lambda: tw.conv(X, W, engine="abacus"), tw.ArgumentError, "engine must be.*'abacus'"),
    ],
)
def test_the_other_arguments_are_checked(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (tw.Conv, (X, W)),
        (tw.ConvBackwardData, (DY, W, X.shape)),
        (tw.ConvBackwardWeights, (DY, X, W.shape)),
        (tw.ConvTranspose, (DY, W)),
    ],
)
def test_an_unknown_keyword_is_refused_in_the_operations_name(kind, arguments):
    with pytest.raises(TypeError, match=f"^{kind.name} got an unexpected keyword argument 'pad'"):
        kind(*arguments, pad=1)


def test_every_spelling_of_one_problem_is_one_operation():
    spellings = {
        tw.Conv(X, W, padding="same"),
        tw.Conv(X, W, padding=1, stride=[1, 1], layout="NCHW", weights_layout="oihw"),
        tw.Conv(TensorSpec(X.shape, "float64"), TensorSpec(W.shape), padding=((1, 1), np.int8(1))),
    }
    assert len(spellings) == 1
    assert tw.Conv(X, W) not in spellings


def test_same_padding_puts_the_odd_cell_at_the_end():
    [slide] = tw.Conv(X[0], np.ones((1, 6, 3)), stride=2, padding="same").geometry.slides
    assert (slide.before, slide.after, slide.outputs) == (0, 1, 3)


def test_an_operation_cannot_change():
    with pytest.raises(AttributeError, match="frozen"):
        tw.Conv(X, W).algorithm = "fft"


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (((2, -1),), tw.ShapeError),
        (((1,) * 33,), tw.ShapeError),
        (((1 << 30, 1 << 30),), tw.ShapeError),
        (((2, 3), "complex64"), tw.DTypeError),
        (((2, 3), "floaty"), tw.DTypeError),
        (((2, 3), "float32", "Z"), tw.ArgumentError),
        (((2, 3), "float32", (0, 0)), tw.ArgumentError),
    ],
)
def test_a_spec_checks_itself(arguments, error):
    with pytest.raises(error):
        TensorSpec(*arguments)


def test_spatial_data_has_any_number_of_axes():
    shape, taps = (2, 1, 2, 1, 1, 2, 1, 1, 1, 2, 1, 5), (*[1] * 11, 3)
    x = np.arange(80, dtype=np.float32).reshape(shape)
    options = {"layout": "spatial", "algorithm": "reference"}
    y = tw.conv(x, np.ones(taps), **options)
    np.testing.assert_array_equal(y, x[..., :3] + x[..., 1:4] + x[..., 2:])
    dw = tw.conv_backward_weights(np.ones_like(y), x, taps, **options)
    assert dw.ravel().tolist() == [x[..., tap : tap + 3].sum() for tap in range(3)]


@pytest.mark.parametrize(
    "changes",
    [{"w": np.ones((2, 1, 2, 2, 2))}, {"stride": (2, 1, 1, 1, 1)}, {"padding": (1, 0, 0, 0, 0)}],
    ids=lambda changes: next(iter(changes)),
)
@pytest.mark.parametrize("function", [tw.conv, tw.conv_transpose])
def test_a_fourth_axis_with_a_window_is_refused(function, changes):
    arguments = {"x": np.ones((4, 4, 4, 4, 4)), "w": np.ones((1, 1, 2, 2, 2))} | changes
    with pytest.raises(tw.ShapeError, match=r"window along axes \(0, 2, 3, 4\), but at most 3"):
        function(**arguments, layout="spatial")
