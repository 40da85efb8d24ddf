"""Small networks of the kinds that people export from PyTorch, written as they usually are."""

import torch
from torch import nn
from torch.nn import functional


def unit(inputs, outputs, size=3, stride=1, groups=1, activation=nn.ReLU):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class Classifier(nn.Module):
    """Blocks of MobileNet-v3, ShuffleNet and ConvNeXt."""

    def __init__(self, width=16):
        super().__init__()
        self.stem = unit(3, width, stride=2, activation=nn.Hardswish)
        self.depthwise = unit(width, width, groups=width, activation=nn.ReLU6)
        squeeze = [nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, 8, 1), nn.ReLU()]
        self.gate = nn.Sequential(*squeeze, nn.Conv2d(8, width, 1), nn.Hardsigmoid())
        self.branch = unit(width // 2, width // 2, 1)
        widen = [nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU()]
        self.mixer = nn.Sequential(*widen, nn.Linear(2 * width, width))
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(width, 10))

    def forward(self, image):
        x = self.depthwise(self.stem(image))
        kept, changed = (x * self.gate(x)).chunk(2, 1)
        x = torch.cat([kept, self.branch(changed)], 1)
        batch, channels, height, width = x.shape
        x = x.view(batch, 2, channels // 2, height, width).transpose(1, 2)
        x = x.reshape(batch, channels, height, width)
        x = x + self.mixer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.head(x.mean((2, 3))).softmax(1)


class Detector(nn.Module):
    """A neck and a head in YOLO's manner, which decode their boxes on a grid."""

    def __init__(self, width=16, classes=3):
        super().__init__()
        self.fine = unit(3, width, stride=2, activation=nn.SiLU)
        self.coarse = unit(width, width, stride=2, activation=nn.SiLU)
        self.pyramid = unit(3 * width, width, 1, activation=nn.SiLU)
        self.merge = unit(2 * width, width, activation=nn.SiLU)
        self.head = nn.Conv2d(width, 4 + classes, 1)

    def forward(self, image):
        fine = self.fine(image)
        levels = [self.coarse(fine)]
        for _ in range(2):
            levels.append(functional.max_pool2d(levels[-1], 5, 1, 2))
        coarse = self.pyramid(torch.cat(levels, 1))
        fine = self.merge(torch.cat([functional.interpolate(coarse, scale_factor=2), fine], 1))
        found = torch.cat([self.decode(fine, 2), self.decode(coarse, 4)], 1)
        return found[..., :4], found[..., 4:].amax(-1).topk(5).values

    def decode(self, features, stride):
        batch, _, height, width = features.shape
        y = self.head(features).sigmoid().permute(0, 2, 3, 1)
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        centres = (y[..., :2] * 2 - 0.5 + torch.stack([columns, rows], -1).float()) * stride
        y = torch.cat([centres, (y[..., 2:4] * 2) ** 2, y[..., 4:]], -1)
        return y.view(batch, height * width, -1)


class UNet(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.top, self.middle = unit(3, width), unit(width, width)
        reflecting = nn.Conv2d(width, width, 3, padding=1, padding_mode="reflect")
        self.bottom = nn.Sequential(reflecting, nn.GroupNorm(4, width), nn.LeakyReLU(0.2))
        self.up = nn.ConvTranspose2d(width, width, 2, 2)
        self.middle_out, self.top_out = unit(2 * width, width), unit(2 * width, width)
        self.head = nn.Conv2d(width, 4, 1)

    def forward(self, image):
        top = self.top(image)
        middle = self.middle(functional.max_pool2d(top, 2))
        x = self.up(self.bottom(functional.avg_pool2d(middle, 2)))
        missing = [0, middle.shape[3] - x.shape[3], 0, middle.shape[2] - x.shape[2]]
        x = self.middle_out(torch.cat([middle, functional.pad(x, missing)], 1))
        x = functional.interpolate(x, top.shape[2:], mode="bilinear", align_corners=False)
        return self.head(self.top_out(torch.cat([top, x], 1))).softmax(1)


class TextRecogniser(nn.Module):
    """Convolutions, a recurrent layer and attention, over a line 32 pixels high."""

    def __init__(self, width=16, letters=11):
        super().__init__()
        pool = nn.MaxPool2d((16, 2), (16, 1), (0, 1))
        self.features = nn.Sequential(unit(3, width), nn.MaxPool2d(2), unit(width, width), pool)
        self.recurrent = nn.LSTM(width, width, bidirectional=True, batch_first=True)
        self.project, self.head = nn.Linear(2 * width, 6 * width), nn.Linear(2 * width, letters)

    def forward(self, image):
        line = self.features(image).squeeze(2)
        x = self.recurrent(line.transpose(1, 2))[0]
        batch, steps, _ = x.shape
        query, key, value = self.project(x).view(batch, steps, 3, 2, -1).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value)
        return self.head(x + attended.transpose(1, 2).reshape(batch, steps, -1)).log_softmax(-1)


class Transformer(nn.Module):
    """Attention in each usual spelling, over an image's patches. The dark ones are masked."""

    def __init__(self, width=16, heads=2):
        super().__init__()
        self.heads, self.patches = heads, nn.Conv2d(3, width, 4, 4)
        self.group_norm, self.norm = nn.GroupNorm(4, width), nn.LayerNorm(width)
        self.projections = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(5))
        self.outputs = nn.ModuleList(nn.Linear(width, width) for _ in range(5))
        self.blocks = nn.ModuleList(nn.MultiheadAttention(width, heads) for _ in range(2))
        for vector in (*self.group_norm.parameters(), *self.norm.parameters()):
            nn.init.uniform_(vector, 0.5, 1.5)

    def forward(self, image):
        x = functional.silu(self.group_norm(self.patches(image))).flatten(2).transpose(1, 2)
        hidden = functional.max_pool2d(image[:, :1], 4).flatten(1) < 1.5
        fused = functional.scaled_dot_product_attention

        def by_hand(q, k, v):
            scores = q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5
            return scores.masked_fill(hidden[:, None, None], -torch.inf).softmax(-1) @ v

        spellings = [
            fused,
            lambda q, k, v: fused(q, k, v, is_causal=True),
            lambda q, k, v: fused(q, k, v, ~hidden[:, None, None], scale=0.2),
            lambda q, k, v: ((q * 0.3) @ k.transpose(-2, -1)).softmax(-1) @ v,  # as in timm
            by_hand,
        ]
        for attend, project, output in zip(spellings, self.projections, self.outputs, strict=True):
            packed = project(self.norm(x)).unflatten(-1, (3, self.heads, -1))
            y = attend(*packed.permute(2, 0, 3, 1, 4).unbind(0))
            x = x + output(y.transpose(1, 2).flatten(2))
        x = x.transpose(0, 1)
        for block, need_weights in zip(self.blocks, (False, True), strict=True):
            x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
            x = x + block(x, x, x, hidden, need_weights)[0]
        return x


def as_if_trained(kind, **sizes):
    """The network in inference mode, with batch statistics that are not the neutral ones."""
    torch.manual_seed(0)
    network = kind(**sizes)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for vector in (layer.weight, layer.running_var):
                nn.init.uniform_(vector, 0.5, 1.5)
            for vector in (layer.bias, layer.running_mean):
                nn.init.normal_(vector, 0, 0.3)
    return network.eval()


def export(network, path, *, dynamo, opset=None):
    """With a symbolic batch, height and width. The newer exporter writes external data."""
    options = {"dynamic_axes": {"image": {0: "batch", 2: "height", 3: "width"}}}
    if dynamo:
        options = {"dynamic_shapes": [dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)]}
    example = (torch.zeros(2, 3, 32, 48),)
    options |= {"input_names": ["image"], "opset_version": opset, "verbose": False}
    torch.onnx.export(network, example, path, dynamo=dynamo, **options)
