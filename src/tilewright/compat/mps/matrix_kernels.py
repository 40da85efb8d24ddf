"""The bases of the kernels on matrices, their products, and softmax along their rows."""

from __future__ import annotations

from collections.abc import Sequence
from operator import methodcaller
from typing import Any

from tilewright import post
from tilewright.compat.mps.devices import MTLCommandBuffer, MTLDevice
from tilewright.compat.mps.encoding import Encoder, view_of
from tilewright.compat.mps.images import new_pixels, precision
from tilewright.compat.mps.kernel import MPSKernel
from tilewright.compat.mps.matrices import MPSMatrix, MPSVector
from tilewright.compat.mps.regions import MTLOrigin, NSUIntegerMax, as_origin, positive, unsigned
from tilewright.compat.mps.settings import Setting
from tilewright.compat.mps.softmax import SAMPLE
from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.intake import Array
from tilewright.operations.matmul import Matmul
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import flag, real
from tilewright.operations.post_ops import operands
from tilewright.operations.softmax import Softmax, SoftmaxBackward
from tilewright.operations.specs import Shape, TensorSpec
from tilewright.runtime.primitive import writable


def _matrix_origin(name: str, value: Any) -> MTLOrigin:
    if (origin := as_origin(name, value)).z:
        raise ArgumentError(f"{name} must have z = 0, got {origin}")
    return origin


class MatrixKernel(MPSKernel):
    """The base of the kernels on matrices. An origin's x is a row, and its y a column."""

    result_matrix_origin = Setting(_matrix_origin, MTLOrigin())

    def _encode(
        self, command_buffer: MTLCommandBuffer, written: dict[str, Any], read: dict[str, Any]
    ) -> None:
        """Add the work of `_add(encoder, *written, *read)`. Each name says what kind it is."""
        with self._encoding(command_buffer):
            results = [self._array(name, value, True) for name, value in written.items()]
            sources = [self._array(name, value) for name, value in read.items()]
            self._record(command_buffer, self._add, results, sources)
            command_buffer._written += written.values()

    def _add(self, encoder: Encoder, *arrays: Any) -> None:
        raise NotImplementedError

    def _array(self, name: str, value: Any, is_result: bool = False) -> Any:
        """The array of a matrix, or of a vector, which may be None."""
        is_vector = name.endswith("vector")
        if is_vector and value is None:
            return None
        label = f"{type(self).__name__}: {name}"
        array = (MPSVector if is_vector else MPSMatrix)._of(label, value, is_result).array
        return writable(label, array) if is_result else array

    def _only(self, matrix: Array) -> Array:
        if matrix.ndim != 2:
            raise ShapeError(f"{self._name} takes one matrix, not a batch of shape {matrix.shape}")
        return matrix

    def _clipped(self, name: str, matrix: Array, origin: MTLOrigin, limits: Shape) -> Array:
        """What a matrix has of so many rows and columns from an origin."""
        if not (part := _block(matrix, origin, limits)).size:
            raise ShapeError(
                f"{self._name}: no element of a {matrix.shape} {name} lies within "
                f"{limits} rows and columns from {origin}"
            )
        return part

    def _part(self, name: str, matrix: Array, origin: MTLOrigin, shape: Shape) -> Array:
        """So many rows and columns from an origin, which a matrix must have."""
        if (part := _block(matrix, origin, shape)).shape[-2:] != shape:
            raise ShapeError(
                f"{self._name}: {name} has shape {matrix.shape}, "
                f"but must hold {shape} from {origin}"
            )
        return part

    def _result(self, given: Any, shape: Shape, *sources: Array) -> MPSMatrix:
        """The given matrix, or zeros that hold a result of this shape from the origin."""
        if given is not None:
            return MPSMatrix._of(f"{self._name}: out", given, is_result=True)
        (*batch, rows, columns), origin = shape, self.result_matrix_origin
        whole = *batch, origin.x + rows, origin.y + columns
        return MPSMatrix(new_pixels(whole, precision(*sources)))


def _block(matrix: Array, origin: MTLOrigin, shape: Shape) -> Array:
    return matrix[..., origin.x : origin.x + shape[0], origin.y : origin.y + shape[1]]


class MPSMatrixUnaryKernel(MatrixKernel):
    """The base of the kernels with one source matrix."""

    source_matrix_origin = Setting(_matrix_origin, MTLOrigin())


class MPSMatrixBinaryKernel(MatrixKernel):
    """The base of the kernels with two source matrices."""

    primary_source_matrix_origin = Setting(_matrix_origin, MTLOrigin())
    secondary_source_matrix_origin = Setting(_matrix_origin, MTLOrigin())


class _Batched(MatrixKernel):
    batch_start = Setting(unsigned, 0)
    batch_size = Setting(unsigned, NSUIntegerMax)

    def _batch(self, *arrays: Array) -> list[Array]:
        """The matrices that are worked on. By default, they are all that the first array has."""
        batches = [array if array.ndim == 3 else array[None] for array in arrays]
        start, is_all = self.batch_start, self.batch_size == NSUIntegerMax
        stop = max(len(batches[0]), start + 1) if is_all else start + self.batch_size
        if stop > min(counts := [len(batch) for batch in batches]):
            raise ShapeError(
                f"{self._name} works on the matrices from {start} to {stop - 1}, "
                f"but the result and the sources have {counts}"
            )
        return [batch[start:stop] for batch in batches]

    def _run(self, out: Any, shape: Sequence[int], *sources: Any) -> Array:
        """Encode and commit, for a result with so many rows and columns."""
        arrays = [self._array("a source matrix", source) for source in sources]
        result = self._result(out, (*arrays[0].shape[:-2], *shape), *arrays)
        command_buffer = self._new_command_buffer()
        self.encode(command_buffer, *arrays, result)  # type: ignore[attr-defined]
        command_buffer.commit()
        return result.array


class _Product(MatrixKernel):
    alpha = Setting(real, 1.0, fixed=True)
    beta = Setting(real, 0.0, fixed=True)

    def _sample(self) -> Operation:
        return Matmul(SAMPLE, TensorSpec((4, 4)))

    def _multiply(self, encoder: Encoder, c: Array, a: Array, b: Array) -> None:
        """c = alpha * a @ b + beta * c. As in BLAS, c is not read if beta is 0."""
        post_ops = [post.linear(self.alpha)] * (self.alpha != 1)
        post_ops += [post.add(c, self.beta)] * (self.beta != 0)
        wide = encoder.as_type(a, precision(a, b, c))
        operation = Matmul(wide, b, post_ops=post_ops)
        encoder.add(operation, wide, b, *operands(post_ops).values(), into=[c])

    def _factor(
        self, name: str, matrix: Array, origin: MTLOrigin, shape: Shape, is_transposed: bool
    ) -> Array:
        part = self._part(name, matrix, origin, shape[::-1] if is_transposed else shape)
        return view_of(part, methodcaller("swapaxes", -1, -2)) if is_transposed else part


class MPSMatrixMultiplication(_Product, _Batched):
    """result = alpha * left @ right + beta * result, where either factor may be transposed.

    The three sizes may follow the device at once, as in Apple's shorter initialiser.
    """

    _kind = "matmul"
    left_matrix_origin = Setting(_matrix_origin, MTLOrigin())
    right_matrix_origin = Setting(_matrix_origin, MTLOrigin())
    transpose_left = Setting(flag, False, fixed=True)
    transpose_right = Setting(flag, False, fixed=True)
    result_rows = Setting(positive, 1, fixed=True)
    result_columns = Setting(positive, 1, fixed=True)
    interior_columns = Setting(positive, 1, fixed=True)

    def __init__(self, device: MTLDevice, *arguments: Any, **keywords: Any) -> None:
        super().__init__(device)
        flags = "transpose_left", "transpose_right"
        sizes = "result_rows", "result_columns", "interior_columns"
        self._assign(**_bound(self._name, flags, sizes, arguments, keywords))

    def encode(
        self,
        command_buffer: MTLCommandBuffer,
        left_matrix: Any,
        right_matrix: Any,
        result_matrix: Any,
    ) -> None:
        read = {"left_matrix": left_matrix, "right_matrix": right_matrix}
        self._encode(command_buffer, {"result_matrix": result_matrix}, read)

    def __call__(self, left: Any, right: Any, *, out: Any = None) -> Array:
        """Run at once, and return the result matrix's array."""
        return self._run(out, (self.result_rows, self.result_columns), left, right)

    def _add(self, encoder: Encoder, *arrays: Any) -> None:
        result, left, right = self._batch(*arrays)
        m, n, k = self.result_rows, self.result_columns, self.interior_columns
        a = self._factor("left_matrix", left, self.left_matrix_origin, (m, k), self.transpose_left)
        b = self._factor(
            "right_matrix", right, self.right_matrix_origin, (k, n), self.transpose_right
        )
        c = self._part("result_matrix", result, self.result_matrix_origin, (m, n))
        self._multiply(encoder, c, a, b)


class MPSMatrixVectorMultiplication(_Product, MPSMatrixBinaryKernel):
    """result = alpha * matrix @ vector + beta * result, where the matrix may be transposed.

    The two sizes may follow the device at once. A vector starts at the x of its origin.
    """

    _kind = "matmul"
    transpose = Setting(flag, False, fixed=True)
    rows = Setting(positive, 1, fixed=True)
    columns = Setting(positive, 1, fixed=True)

    def __init__(self, device: MTLDevice, *arguments: Any, **keywords: Any) -> None:
        super().__init__(device)
        self._assign(**_bound(self._name, ["transpose"], ["rows", "columns"], arguments, keywords))

    def encode(
        self,
        command_buffer: MTLCommandBuffer,
        input_matrix: Any,
        input_vector: Any,
        result_vector: Any,
    ) -> None:
        if input_vector is None or result_vector is None:
            raise ArgumentError(f"{self._name} needs an input_vector and a result_vector")
        read = {"input_matrix": input_matrix, "input_vector": input_vector}
        self._encode(command_buffer, {"result_vector": result_vector}, read)

    def _add(self, encoder: Encoder, *arrays: Any) -> None:
        result, matrix, vector = arrays
        origin, shape = self.primary_source_matrix_origin, (self.rows, self.columns)
        a = self._factor("input_matrix", self._only(matrix), origin, shape, self.transpose)
        origin = self.secondary_source_matrix_origin
        x = self._part("input_vector", vector[:, None], origin, (self.columns, 1))
        y = self._part("result_vector", result[:, None], self.result_matrix_origin, (self.rows, 1))
        self._multiply(encoder, y[:, 0], a, x[:, 0])


def _bound(
    name: str,
    flags: Sequence[str],
    sizes: Sequence[str],
    arguments: Sequence[Any],
    keywords: dict[str, Any],
) -> dict[str, Any]:
    """The arguments of a product's initialiser by name: those of the long one or the short."""
    every = [*flags, *sizes, "alpha", "beta"]
    is_short = len(arguments) == len(sizes) and not keywords.keys() & {*sizes}
    given = dict(zip(sizes if is_short else every, arguments, strict=False))
    names = [*given, *keywords]
    is_right = {*sizes} <= {*names} <= {*every} and len({*names}) == len(arguments) + len(keywords)
    if not is_right:
        raise ArgumentError(
            f"{name} takes (device, {', '.join(every)}), or only the sizes after the device; "
            f"got {len(arguments)} more arguments and the keywords {list(keywords)}"
        )
    return given | keywords


class _Rows(_Batched):
    source_rows = Setting(unsigned, NSUIntegerMax)
    source_columns = Setting(unsigned, NSUIntegerMax)

    def _source(self, name: str, matrix: Array, origin: MTLOrigin) -> Array:
        return self._clipped(name, matrix, origin, (self.source_rows, self.source_columns))

    def _shape_of(self, source: Any, origin: MTLOrigin) -> Shape:
        name = "a source matrix"
        return self._source(name, self._array(name, source), origin).shape[-2:]


class MPSMatrixSoftMax(_Rows, MPSMatrixUnaryKernel):
    """Softmax along each row."""

    _kind = "softmax"

    def encode(
        self, command_buffer: MTLCommandBuffer, input_matrix: Any, result_matrix: Any
    ) -> None:
        self._encode(
            command_buffer, {"result_matrix": result_matrix}, {"input_matrix": input_matrix}
        )

    def __call__(self, x: Any, *, out: Any = None) -> Array:
        """Run at once, and return the result matrix's array."""
        return self._run(out, self._shape_of(x, self.source_matrix_origin), x)

    def _sample(self) -> Operation:
        return Softmax(SAMPLE)

    def _add(self, encoder: Encoder, *arrays: Any) -> None:
        result, source = self._batch(*arrays)
        x = self._source("input_matrix", source, self.source_matrix_origin)
        y = self._part("result_matrix", result, self.result_matrix_origin, x.shape[1:])
        wide = encoder.as_type(x, precision(x, y))
        encoder.add(Softmax(wide, log=self._kind == "log_softmax"), wide, into=[y])


class MPSMatrixLogSoftMax(MPSMatrixSoftMax):
    _kind = "log_softmax"


class MPSMatrixSoftMaxGradient(_Rows, MPSMatrixBinaryKernel):
    """The primary source is the gradient matrix, and the secondary the forward result."""

    _kind = "softmax"

    def encode(
        self,
        command_buffer: MTLCommandBuffer,
        gradient_matrix: Any,
        forward_output_matrix: Any,
        result_matrix: Any,
    ) -> None:
        read = {"gradient_matrix": gradient_matrix, "forward_output_matrix": forward_output_matrix}
        self._encode(command_buffer, {"result_matrix": result_matrix}, read)

    def __call__(self, dy: Any, y: Any, *, out: Any = None) -> Array:
        """Run at once, and return the result matrix's array."""
        return self._run(out, self._shape_of(y, self.secondary_source_matrix_origin), dy, y)

    def _sample(self) -> Operation:
        return SoftmaxBackward(SAMPLE, SAMPLE)

    def _add(self, encoder: Encoder, *arrays: Any) -> None:
        result, gradient, output = self._batch(*arrays)
        y = self._source("forward_output_matrix", output, self.secondary_source_matrix_origin)
        dy = self._part("gradient_matrix", gradient, self.primary_source_matrix_origin, y.shape[1:])
        dx = self._part("result_matrix", result, self.result_matrix_origin, y.shape[1:])
        wide = encoder.as_type(dy, precision(dy, y, dx))
        operation = SoftmaxBackward(wide, y, log=self._kind == "log_softmax")
        encoder.add(operation, wide, y, into=[dx])


class MPSMatrixLogSoftMaxGradient(MPSMatrixSoftMaxGradient):
    _kind = "log_softmax"
