"""Batch normalization of a matrix's columns, and its gradient."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tilewright.compat._members import member
from tilewright.compat.mps.devices import MTLCommandBuffer
from tilewright.compat.mps.encoding import Encoder
from tilewright.compat.mps.enums import MPSCNNNeuronType
from tilewright.compat.mps.images import precision
from tilewright.compat.mps.matrix_kernels import (
    MatrixKernel,
    MPSMatrixBinaryKernel,
    MPSMatrixUnaryKernel,
)
from tilewright.compat.mps.neurons import Activated
from tilewright.compat.mps.regions import MTLOrigin, NSUIntegerMax, unsigned
from tilewright.compat.mps.settings import FLT_MIN, Setting, as_epsilon
from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.intake import Array
from tilewright.operations.normalization import BatchNorm, BatchNormBackward
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import flag
from tilewright.operations.specs import TensorSpec


class Gradients(NamedTuple):
    dx: Array
    dgamma: Array
    dbeta: Array


def _neuron_type(name: str, value: Any) -> MPSCNNNeuronType:
    if (kind := member(MPSCNNNeuronType, name, value)) is MPSCNNNeuronType.prelu:
        raise ArgumentError(f"{name} cannot be prelu, which needs a slope for each channel")
    return kind


class _Normalization(Activated, MatrixKernel):
    source_number_of_feature_vectors = Setting(unsigned, NSUIntegerMax)
    source_input_feature_channels = Setting(unsigned, NSUIntegerMax)
    epsilon = Setting(as_epsilon, FLT_MIN)
    neuron_type = Setting(_neuron_type, MPSCNNNeuronType.none, fixed=True)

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
        return {"epsilon": self.epsilon, "post_ops": self._post_ops()}

    def _input(self, matrix: Array, origin: MTLOrigin) -> Array:
        """The rows and the columns that are normalized."""
        limits = self.source_number_of_feature_vectors, self.source_input_feature_channels
        return self._clipped("input_matrix", self._only(matrix), origin, limits)

    def _vectors(self, x: Array, **vectors: Array | None) -> list[Array | None]:
        """The elements of each vector that go with the columns of x."""
        columns = x.shape[1]
        for name, vector in vectors.items():
            if vector is not None and len(vector) < columns:
                raise ShapeError(
                    f"{self._name}: {name} has {len(vector)} elements, "
                    f"but {columns} columns are used"
                )
        return [None if vector is None else vector[:columns] for vector in vectors.values()]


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
        statistics = {"mean_vector": mean_vector, "variance_vector": variance_vector}
        result = {"result_matrix": result_matrix}
        read = {"input_matrix": input_matrix, "gamma_vector": gamma_vector}
        read["beta_vector"] = beta_vector
        if self.compute_statistics:
            self._encode(command_buffer, result | statistics, read)
        elif mean_vector is None or variance_vector is None:
            raise ArgumentError(
                f"{self._name} needs a mean and a variance, unless compute_statistics is set"
            )
        else:
            self._encode(command_buffer, result, statistics | read)

    def _add(self, encoder: Encoder, *arrays: Any) -> None:
        result, mean, variance, source, gamma, beta = arrays
        x = self._input(source, self.source_matrix_origin)
        y = self._part("result_matrix", self._only(result), self.result_matrix_origin, x.shape)
        statistics = self._vectors(x, mean_vector=mean, variance_vector=variance)
        gamma, beta = self._vectors(x, gamma_vector=gamma, beta_vector=beta)
        mean, variance = (None, None) if self.compute_statistics else statistics
        wide = encoder.as_type(x, precision(x, y))
        operation = BatchNorm(
            wide, scale=gamma, shift=beta, mean=mean, variance=variance, **self._formula()
        )
        targets = [y, *statistics] if self.compute_statistics else [y]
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
        part = self._input(self._array("input_matrix", x), self.source_matrix_origin)
        result, command_buffer = self._result(out, part.shape, part), self._new_command_buffer()
        self.encode(command_buffer, x, mean, variance, gamma, beta, result)
        command_buffer.commit()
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
        written = {
            "result_gradient_for_data_matrix": result_gradient_for_data_matrix,
            "result_gradient_for_gamma_vector": result_gradient_for_gamma_vector,
            "result_gradient_for_beta_vector": result_gradient_for_beta_vector,
        }
        read = {
            "gradient_matrix": gradient_matrix,
            "input_matrix": input_matrix,
            "mean_vector": mean_vector,
            "variance_vector": variance_vector,
            "gamma_vector": gamma_vector,
            "beta_vector": beta_vector,
        }
        self._encode(command_buffer, written, read)

    def _add(self, encoder: Encoder, *arrays: Any) -> None:
        result, dgamma, dbeta, gradient, source, mean, variance, gamma, beta = arrays
        x = self._input(source, self.secondary_source_matrix_origin)
        origin = self.primary_source_matrix_origin
        dy = self._part("gradient_matrix", self._only(gradient), origin, x.shape)
        dx = self._part("the result", self._only(result), self.result_matrix_origin, x.shape)
        sums = self._vectors(x, gradient_for_gamma=dgamma, gradient_for_beta=dbeta)
        given = self._vectors(
            x, mean_vector=mean, variance_vector=variance, gamma_vector=gamma, beta_vector=beta
        )
        vectors: dict[str, Any] = dict(
            zip(("mean", "variance", "scale", "shift"), given, strict=True)
        )
        wide = encoder.as_type(dy, precision(dy, x, dx))
        operation = BatchNormBackward(wide, x, training=True, **vectors, **self._formula())
        encoder.add(operation, wide, x, *given, into=[dx, *sums])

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
        part = self._input(self._array("input_matrix", x), self.secondary_source_matrix_origin)
        sums = np.zeros((2, part.shape[1]), np.promote_types(precision(part), np.float32))
        dx, command_buffer = self._result(out, part.shape, part), self._new_command_buffer()
        self.encode(command_buffer, dy, x, mean, variance, gamma, beta, dx, *sums)
        command_buffer.commit()
        return Gradients(dx.array, *sums)

    def _sample(self) -> Operation:
        matrix, vector = TensorSpec((2, 4)), TensorSpec((4,))
        return BatchNormBackward(matrix, matrix, mean=vector, variance=vector, training=True)
