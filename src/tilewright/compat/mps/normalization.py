"""Batch normalization of a matrix's columns, and its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilewright import post
from tilewright.compat._members import member
from tilewright.compat.mps.devices import MTLCommandBuffer
from tilewright.compat.mps.enums import MPSCNNNeuronType
from tilewright.compat.mps.images import precision
from tilewright.compat.mps.kernel import MPSKernel, Setting
from tilewright.compat.mps.matrices import MPSMatrix, MPSVector
from tilewright.compat.mps.regions import MTLOrigin, NSUIntegerMax, as_origin, unsigned
from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.intake import Array
from tilewright.operations.normalization import BatchNorm, BatchNormBackward
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import flag, real
from tilewright.operations.post_ops import PostOp
from tilewright.operations.specs import Shape, TensorSpec

FLT_MIN = 2.0**-126

_NEURONS: Mapping[str, Callable[[float, float, float], PostOp]] = {
    "relu": lambda a, b, c: post.relu(a),
    "linear": lambda a, b, c: post.linear(a, b),
    "sigmoid": lambda a, b, c: post.sigmoid(),
    "hard_sigmoid": lambda a, b, c: post.hard_sigmoid(a, b),
    "tanh": lambda a, b, c: post.tanh(a, b),
    "absolute": lambda a, b, c: post.abs(),
    "soft_plus": lambda a, b, c: post.softplus(a, b),
    "soft_sign": lambda a, b, c: post.softsign(),
    "elu": lambda a, b, c: post.elu(a),
    "relun": lambda a, b, c: post.bounded_relu(b, a),
    "power": lambda a, b, c: post.power(c, a, b),
    "exponential": lambda a, b, c: post.exp(_base(c), a, b),
    "logarithm": lambda a, b, c: post.log(_base(c), a, b),
    "gelu": lambda a, b, c: post.gelu(),
}


class Gradients(NamedTuple):
    dx: Array
    dgamma: Array
    dbeta: Array


def _base(c: float) -> float:
    """The base of an exponential or a logarithm. MPS writes e as -1."""
    return math.e if c == -1 else c


def _neuron_type(name: str, value: Any) -> MPSCNNNeuronType:
    if (kind := member(MPSCNNNeuronType, name, value)) is MPSCNNNeuronType.prelu:
        raise ArgumentError(f"{name} cannot be prelu, which needs a slope for each channel")
    return kind


def _epsilon(name: str, value: Any) -> float:
    if not 0 <= (epsilon := real(name, value)) < math.inf:
        raise ArgumentError(f"{name} must be finite and not negative, got {epsilon}")
    return epsilon


def _matrix_origin(name: str, value: Any) -> MTLOrigin:
    if (origin := as_origin(name, value)).z:
        raise ArgumentError(f"{name} must have z = 0, got {origin}")
    return origin


class MPSMatrixUnaryKernel(MPSKernel):
    """The base of the kernels with one source matrix. An origin's x is a row, its y a column."""

    source_matrix_origin = Setting(_matrix_origin, MTLOrigin())
    result_matrix_origin = Setting(_matrix_origin, MTLOrigin())


class MPSMatrixBinaryKernel(MPSKernel):
    """The base of the kernels with two source matrices. An origin's x is a row, its y a column."""

    primary_source_matrix_origin = Setting(_matrix_origin, MTLOrigin())
    secondary_source_matrix_origin = Setting(_matrix_origin, MTLOrigin())
    result_matrix_origin = Setting(_matrix_origin, MTLOrigin())


class _Normalization(MPSKernel):
    source_number_of_feature_vectors = Setting(unsigned, NSUIntegerMax)
    source_input_feature_channels = Setting(unsigned, NSUIntegerMax)
    epsilon = Setting(_epsilon, FLT_MIN)
    neuron_type = Setting(_neuron_type, MPSCNNNeuronType.none, fixed=True)
    neuron_parameter_a = Setting(real, 0.0, fixed=True)
    neuron_parameter_b = Setting(real, 0.0, fixed=True)
    neuron_parameter_c = Setting(real, 0.0, fixed=True)

    def set_neuron_type(
        self,
        neuron_type: MPSCNNNeuronType | str,
        parameter_a: float = 0.0,
        parameter_b: float = 0.0,
        parameter_c: float = 0.0,
    ) -> None:
        """The activation that follows the normalization."""
        self._assign(
            neuron_type=neuron_type,
            neuron_parameter_a=parameter_a,
            neuron_parameter_b=parameter_b,
            neuron_parameter_c=parameter_c,
        )

    def _formula(self) -> dict[str, Any]:
        numbers = self.neuron_parameter_a, self.neuron_parameter_b, self.neuron_parameter_c
        neuron = _NEURONS[self.neuron_type.name](*numbers) if self.neuron_type else None
        return {"epsilon": self.epsilon, "post_ops": neuron}

    def _input(self, matrix: Any, origin: MTLOrigin) -> Array:
        """The rows and the columns that are normalized."""
        whole = MPSMatrix._of(f"{self._name}: input_matrix", matrix).array
        limits = self.source_number_of_feature_vectors, self.source_input_feature_channels
        if not (part := _block(whole, origin, limits)).size:
            raise ShapeError(
                f"{self._name}: no element of a {whole.shape} input_matrix lies within "
                f"{limits} rows and columns from {origin}"
            )
        return part

    def _part(
        self, name: str, matrix: Any, origin: MTLOrigin, shape: Shape, is_result: bool = False
    ) -> Array:
        whole = MPSMatrix._of(f"{self._name}: {name}", matrix, is_result).array
        if (part := _block(whole, origin, shape)).shape != shape:
            raise ShapeError(
                f"{self._name}: {name} has shape {whole.shape}, but must hold {shape} from {origin}"
            )
        return part

    def _vector(self, name: str, vector: Any, x: Array, is_result: bool = False) -> Array | None:
        if vector is None:
            return None
        whole, columns = MPSVector._of(f"{self._name}: {name}", vector, is_result).array, x.shape[1]
        if len(whole) < columns:
            raise ShapeError(
                f"{self._name}: {name} has {len(whole)} elements, but {columns} columns are used"
            )
        return whole[:columns]


class MPSMatrixBatchNormalization(_Normalization, MPSMatrixUnaryKernel):
    """y = neuron(gamma * (x - mean) / sqrt(variance + epsilon) + beta), for each column."""

    _kind = "batch_norm"
    compute_statistics = Setting(flag, False)

    def encode(
        self,
        command_buffer: MTLCommandBuffer,
        input_matrix: Any,
        mean_vector: Any,
        variance_vector: Any,
        gamma_vector: Any,
        beta_vector: Any,
        result_matrix: Any,
    ) -> None:
        """Add the work. It writes the statistics with `compute_statistics`, and else reads them."""
        with self._encoding(command_buffer) as encoder:
            x = self._input(input_matrix, self.source_matrix_origin)
            computes = self.compute_statistics
            y = self._part("result_matrix", result_matrix, self.result_matrix_origin, x.shape, True)
            statistics = [
                self._vector("mean_vector", mean_vector, x, computes),
                self._vector("variance_vector", variance_vector, x, computes),
            ]
            if not computes and (mean_vector is None or variance_vector is None):
                raise ArgumentError(
                    f"{self._name} needs a mean and a variance, unless compute_statistics is set"
                )
            gamma = self._vector("gamma_vector", gamma_vector, x)
            beta = self._vector("beta_vector", beta_vector, x)
            mean, variance = (None, None) if computes else statistics
            wide = encoder.as_type(x, precision(x, y))
            operation = BatchNorm(
                wide, scale=gamma, shift=beta, mean=mean, variance=variance, **self._formula()
            )
            targets = [y, *statistics] if computes else [y]
            encoder.written += result_matrix, *([mean_vector, variance_vector] if computes else [])
            encoder.add(operation, wide, gamma, beta, mean, variance, into=targets)

    def __call__(
        self,
        x: Any,
        mean: Any = None,
        variance: Any = None,
        gamma: Any = None,
        beta: Any = None,
        *,
        out: Any = None,
    ) -> Array:
        """Run at once, and return the result matrix's array."""
        part = self._input(x, self.source_matrix_origin)
        result = _result(self._name, out, part, self.result_matrix_origin)
        with self._at_once() as command_buffer:
            self.encode(command_buffer, x, mean, variance, gamma, beta, result)
        return result.array

    def _sample(self) -> Operation:
        return BatchNorm(TensorSpec((2, 4)))


class MPSMatrixBatchNormalizationGradient(_Normalization, MPSMatrixBinaryKernel):
    """The gradients for x, gamma and beta, where the statistics are those of the batch.

    The primary source is the gradient matrix, and the secondary the forward input.
    """

    _kind = "batch_norm_backward"

    def encode(
        self,
        command_buffer: MTLCommandBuffer,
        gradient_matrix: Any,
        input_matrix: Any,
        mean_vector: Any,
        variance_vector: Any,
        gamma_vector: Any,
        beta_vector: Any,
        result_gradient_for_data_matrix: Any,
        result_gradient_for_gamma_vector: Any = None,
        result_gradient_for_beta_vector: Any = None,
    ) -> None:
        with self._encoding(command_buffer) as encoder:
            x = self._input(input_matrix, self.secondary_source_matrix_origin)
            origin, result = self.primary_source_matrix_origin, result_gradient_for_data_matrix
            dy = self._part("gradient_matrix", gradient_matrix, origin, x.shape)
            dx = self._part("the result", result, self.result_matrix_origin, x.shape, True)
            dgamma = self._vector("gamma's gradient", result_gradient_for_gamma_vector, x, True)
            dbeta = self._vector("beta's gradient", result_gradient_for_beta_vector, x, True)
            vectors: dict[str, Any] = {
                "mean": self._vector("mean_vector", mean_vector, x),
                "variance": self._vector("variance_vector", variance_vector, x),
                "scale": self._vector("gamma_vector", gamma_vector, x),
                "shift": self._vector("beta_vector", beta_vector, x),
            }
            wide = encoder.as_type(dy, precision(dy, x, dx))
            operation = BatchNormBackward(wide, x, training=True, **vectors, **self._formula())
            encoder.written += (
                result,
                result_gradient_for_gamma_vector,
                result_gradient_for_beta_vector,
            )
            encoder.add(operation, wide, x, *vectors.values(), into=[dx, dgamma, dbeta])

    def __call__(
        self,
        dy: Any,
        x: Any,
        mean: Any,
        variance: Any,
        gamma: Any = None,
        beta: Any = None,
        *,
        out: Any = None,
    ) -> Gradients:
        """Run at once. `out` is the matrix for dx."""
        part = self._input(x, self.secondary_source_matrix_origin)
        sums = np.zeros((2, part.shape[1]), np.promote_types(precision(part), np.float32))
        dx = _result(self._name, out, part, self.result_matrix_origin)
        with self._at_once() as command_buffer:
            self.encode(command_buffer, dy, x, mean, variance, gamma, beta, dx, *sums)
        return Gradients(dx.array, *sums)

    def _sample(self) -> Operation:
        matrix, vector = TensorSpec((2, 4)), TensorSpec((4,))
        return BatchNormBackward(matrix, matrix, mean=vector, variance=vector, training=True)


def _block(matrix: Array, origin: MTLOrigin, shape: Shape) -> Array:
    return matrix[origin.x : origin.x + shape[0], origin.y : origin.y + shape[1]]


def _result(name: str, given: Any, part: Array, origin: MTLOrigin) -> MPSMatrix:
    """The given matrix, or zeros that hold a result like `part` from the origin."""
    if given is not None:
        return MPSMatrix._of(f"{name}: out", given, is_result=True)
    spec = TensorSpec((origin.x + part.shape[0], origin.y + part.shape[1]), part.dtype)
    return MPSMatrix(np.zeros(spec.shape, spec.dtype))
