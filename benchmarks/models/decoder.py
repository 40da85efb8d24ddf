"""One step of a GPT-2-like decoder with a key-value cache, as PyTorch exports it to ONNX."""

from __future__ import annotations

import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.models.streams import HEAD_SIZE, HEADS, LAYERS, VOCABULARY, cache_names

_WIDTH, _POSITIONS = HEADS * HEAD_SIZE, 1024


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.merge = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.project = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.GELU("tanh"),
            nn.Linear(4 * _WIDTH, _WIDTH),
        )

    def forward(self, x: Tensor, bias: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
        batch, length, _ = x.shape
        query, key, value = (
            part.view(batch, length, HEADS, HEAD_SIZE).transpose(1, 2)
            for part in self.project(self.norm(x)).split(_WIDTH, dim=2)
        )
        keys, values = torch.cat([keys, key], dim=2), torch.cat([values, value], dim=2)
        weights = (query @ keys.transpose(2, 3) / HEAD_SIZE**0.5 + bias).softmax(-1)
        x = x + self.merge((weights @ values).transpose(1, 2).reshape(batch, length, _WIDTH))
        return [x + self.feed_forward(x), keys, values]


class _Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, _WIDTH), nn.Embedding(_POSITIONS, _WIDTH)
        self.blocks = nn.ModuleList(_Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, VOCABULARY, bias=False))

    def forward(self, tokens: Tensor, mask: Tensor, *past: Tensor) -> list[Tensor]:
        seen, present = past[0].shape[2], []
        places = torch.arange(seen, seen + tokens.shape[1])
        is_ahead = torch.arange(mask.shape[1]) > places[:, None]
        is_hidden = is_ahead | (mask[:, None, None] == 0)
        bias = torch.zeros(is_hidden.shape).masked_fill(is_hidden, torch.finfo().min)
        x = self.words(tokens) + self.places(places)
        for i, block in enumerate(self.blocks):
            x, *cache = block(x, bias, *past[2 * i : 2 * i + 2])
            present += cache
        return [self.head(x), *present]


def export(path: Path) -> None:
    """Write it with random weights. Its inputs and outputs have the names that Optimum gives."""
    torch.manual_seed(0)
    past, present = cache_names("past_key_values"), cache_names("present")
    example = (
        torch.zeros(2, 3, dtype=torch.int64),
        torch.ones(2, 8, dtype=torch.int64),
        *(torch.zeros(2, HEADS, 5, HEAD_SIZE) for _ in past),
    )
    axes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "logits")}
    axes |= {name: {0: "batch", 2: "past"} for name in past}
    axes |= {name: {0: "batch", 2: "total"} for name in present}
    with warnings.catch_warnings(action="ignore"):  # the tracing exporter is deprecated
        torch.onnx.export(
            _Decoder().eval(),
            example,
            path,
            input_names=["input_ids", "attention_mask", *past],
            output_names=["logits", *present],
            dynamic_axes={**axes, "attention_mask": {0: "batch", 1: "total"}},
            opset_version=17,
            dynamo=False,
        )
