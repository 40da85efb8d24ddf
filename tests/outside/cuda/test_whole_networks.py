"""Well-known networks run whole on the GPU, between one copy in and one out."""

import numpy as np
import pytest

import tilewright as tw
from tests.cuda.conftest import bindings, gpu  # noqa: F401
from tests.support.checks import relative_error
from tests.support.gpu.machines import counting_copies
from tests.support.networks import onnxruntime_outputs
from tests.support.outside import require_module

torch = require_module("torch")
architectures = require_module("benchmarks.models.architectures")
models = require_module("tests.outside.networks.torch_models")

pytestmark = pytest.mark.filterwarnings(
    "ignore:::torch", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


class VisionTransformer(torch.nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.patches, self.head = torch.nn.Conv2d(3, width, 8, 8), torch.nn.Linear(width, 10)
        block = torch.nn.TransformerEncoderLayer(width, 4, 64, activation="gelu", batch_first=True)
        self.blocks = torch.nn.TransformerEncoder(block, 2, enable_nested_tensor=False)

    def forward(self, image):
        tokens = self.blocks(self.patches(image).flatten(2).transpose(1, 2))
        return self.head(tokens.mean(1)).softmax(1)


def resnet18(path):
    path.write_bytes(architectures.build("resnet18", any_size=True).SerializeToString())


def transformer(path):
    models.export(models.as_if_trained(VisionTransformer), path, dynamo=False, opset=17)


@pytest.mark.parametrize("write", [resnet18, transformer])
def test_a_network_makes_one_copy_each_way(gpu, write, rng, tmp_path):  # noqa: F811
    write(path := tmp_path / "model.onnx")
    model = tw.load_model(path, engine="cuda")
    for _ in range(2):  # the first run takes the weights there, and the second makes a graph
        inputs = {"image": rng.standard_normal((2, 3, 32, 48), np.float32)}
        with counting_copies(gpu.engine) as copies:
            (actual,) = model.run(inputs).values()
        assert relative_error(actual, *onnxruntime_outputs(path, inputs).values()) < 1e-5
    assert copies == [1, 1]
    assert "NumPy" not in str(model) and "on the CPU" not in str(model)
