"""A small Llama-style decoder with its KV cache in buffers.

    python examples/decoder.py decoder.pte

writes prefill and decode as two methods of one file. With fix=True each is one delegate, and they share weights. The
cache stays in the program, so decode sees what prefill wrote only in Python's Runtime, or in a C++ Module with
share_memory_arenas. For Swift or the LLM runner, export one method, as `engine export` does.
"""

import sys
from pathlib import Path

import torch
from executorch.exir import to_edge_transform_and_lower
from torch import Tensor, nn
from torch.nn import functional

from engine import RulesPartitioner, to_executorch


class Block(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, width: int, heads: int, context: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(2 * width, width, bias=False)
        self.register_buffer("keys", torch.zeros(1, heads, context, width // heads))
        self.register_buffer("values", torch.zeros(1, heads, context, width // heads))

    def forward(self, x: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        self.keys[:, :, positions] = k
        self.values[:, :, positions] = v
        attended = functional.scaled_dot_product_attention(q, self.keys, self.values, attn_mask=visible)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(gate * torch.sigmoid(gate) * up)


class Decoder(nn.Module):
    def __init__(self, layers: int = 2, width: int = 64, heads: int = 4, context: int = 32, words: int = 128) -> None:
        super().__init__()
        self.context = context
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.layers = nn.ModuleList(Block(width, heads, context) for _ in range(layers))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x, visible = self.embed(tokens), torch.arange(self.context) <= positions[:, None]
        for layer in self.layers:
            x = layer(x, positions, visible)
        return self.head(x)


def export(length: int, **sizes: int) -> torch.export.ExportedProgram:
    torch.manual_seed(0)
    model = Decoder(**sizes).eval().requires_grad_(False)
    return torch.export.export(model, (torch.arange(length)[None] + 1, torch.arange(length)))


def prefill() -> torch.export.ExportedProgram:
    return export(8)


def decode() -> torch.export.ExportedProgram:
    return export(1)


def methods() -> dict[str, torch.export.ExportedProgram]:
    return {"prefill": prefill(), "decode": decode()}


if __name__ == "__main__":
    partitioner = RulesPartitioner(rules="ios18", fix=True)
    edge = to_edge_transform_and_lower(methods(), partitioner=[partitioner])
    Path(sys.argv[1]).write_bytes(to_executorch(edge).buffer)
    print(*partitioner.plans, sep="\n\n")
