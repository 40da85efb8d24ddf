"""What matrix products and convolutions share: the types of their factors, bias and result."""

from __future__ import annotations

from typing import Any

from tilewright.operations.elements import INT32, DType, is_float
from tilewright.operations.operation import Operation, each_out, result_spec
from tilewright.operations.promotion import chosen_result, parameter, usual_result
from tilewright.operations.quantization import Quantize
from tilewright.operations.specs import Shape, TensorSpec
from tilewright.operations.sums import IntegerSums, bias_in_steps, step_sizes


class SumOfProducts(Operation):
    """An operation whose first input is data, and whose second is the weights that multiply it."""

    sums: IntegerSums | None = None  # for quantised bytes; other types are summed as floats

    def _result(
        self, shape: Shape, data: TensorSpec, like: TensorSpec | None, quantize: Quantize, out: Any
    ) -> TensorSpec:
        (out,) = each_out(self.name, out, 1)
        element = chosen_result(self.name, usual_result(data, self.compute_type), quantize, out)
        return result_spec(self.name, shape, element, like, out)

    def _typed_bias(
        self, bias: TensorSpec, data: TensorSpec, w: TensorSpec, w_axis: int | None, channels: int
    ) -> TensorSpec:
        """The bias as kernels read it. The result's channels run along `w_axis` of the weights."""
        name = f"{self.name}: bias"
        if self.sums is not None:
            bias = self.sums.as_bias(name, bias)
        elif (data.quantization or w.quantization) and not is_float(bias.dtype):
            bias = bias_in_steps(name, bias, step_sizes(self.name, data, w, w_axis, channels))
        return parameter(name, bias, self.compute_type)

    def _may_convert(self, name: str, dtype: DType) -> bool:
        """Refuse an int32 bias for a float one beside quantised inputs: it would imply a scale."""
        if name == "bias" and dtype == INT32:
            return not any(self.inputs[factor].quantization for factor in self._arrays[:2])
        return True
