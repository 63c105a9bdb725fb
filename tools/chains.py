"""Short chains of ops, each aimed at the patterns of one MIL pass, with seeded random shapes and operands."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

Step = Callable[[Any], Any]


class Chain(torch.nn.Module):
    def __init__(self, name: str, rng: random.Random) -> None:
        super().__init__()
        self.rng, self.description = rng, [name]
        self.steps: list[Step] = []
        self.example = self.value = torch.rand([rng.choice([1, 2, 4, 4]) for _ in range(rng.choice([3, 4, 4]))]) + 0.5
        self.description.append(str(list(self.value.shape)))
        for stage in PATTERNS[name]:
            getattr(self, rng.choice(stage.split("|")))()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for step in self.steps:
            x = step(x)
        return x

    def then(self, text: str, step: Step) -> None:
        self.value = step(self.value)
        self.steps.append(step)
        self.description.append(text)

    def constant(self, *shape: int) -> Callable[[], torch.Tensor]:
        name = f"c{len(list(self.buffers()))}"
        self.register_buffer(name, torch.rand(shape) + 0.5)
        return lambda: getattr(self, name)

    def nothing(self) -> None:
        pass

    def arithmetic(self, choices: str = "add sub mul div") -> None:
        shape, rng = list(self.value.shape), self.rng
        axis = rng.choice([1 % len(shape), len(shape) - 1, rng.randrange(len(shape))])
        sizes = [(n if n > 1 else rng.choice([1, 3])) if d == axis else 1 for d, n in enumerate(shape)]
        sizes = rng.choice([sizes, sizes, sizes[axis:], sizes[axis:], [], [1], [1, *sizes][-5:]])
        c, op, first = self.constant(*sizes), getattr(torch, rng.choice(choices.split())), rng.random() < 0.35
        self.then(
            f"{op.__name__}({f'c{sizes}, x' if first else f'x, c{sizes}'})",
            lambda x: op(c(), x) if first else op(x, c()),
        )

    def shift(self) -> None:
        self.arithmetic("add sub")

    def scale(self) -> None:
        self.arithmetic("mul div")

    def binary(self) -> None:
        self.arithmetic("maximum minimum add mul")

    def power(self) -> None:
        self.then("abs+1", lambda x: x.abs().clamp(max=2.0) + 1)
        self.arithmetic("pow")

    def unary(self) -> None:
        op = self.rng.choice([torch.relu, torch.tanh, torch.sigmoid, functional.gelu, functional.silu, torch.clone])
        self.then(op.__name__, op)

    def product(self) -> None:
        n, kind = self.rng.choice([3, 4]), self.rng.choice(["x@w", "w@x", "linear"])
        w = self.constant(
            *{"x@w": (self.value.shape[-1], n), "w@x": (n, self.value.shape[-2]), "linear": (n, self.value.shape[-1])}[
                kind
            ]
        )
        self.then(
            f"{kind}{n}",
            lambda x: x @ w() if kind == "x@w" else w() @ x if kind == "w@x" else functional.linear(x, w()),
        )

    def conv(self) -> None:
        channels, n, rng = self.value.shape[1], self.value.dim() - 2, self.rng
        groups, transposed, k = (
            rng.choice([1, 1, 2, channels]) if channels > 1 else 1,
            rng.random() < 0.4,
            rng.choice([1, 3]),
        )
        out = groups * rng.choice([1, 2, 3])
        w = self.constant(*((channels, out // groups) if transposed else (out, channels // groups)), *[k] * n)
        b = self.constant(out) if rng.random() < 0.5 else lambda: None
        op = getattr(functional, f"conv{'_transpose' * transposed}{n}d")
        self.then(
            f"{op.__name__}(out={out}, k={k}, groups={groups})",
            lambda x: op(x, w(), b(), padding=k // 2, groups=groups),
        )

    def batch_norm(self) -> None:
        stats = [self.constant(self.value.shape[1]) for _ in range(4)]
        self.then("batch_norm", lambda x: functional.batch_norm(x, *(c() for c in stats)))

    def permute(self) -> None:
        self.order = order = self.rng.sample(range(self.value.dim()), self.value.dim())
        self.then(f"permute{order}", lambda x: x.permute(order))

    def permute_back(self) -> None:
        order = [self.order.index(d) if d in self.order else d for d in range(self.value.dim())]
        self.then(f"permute{order}", lambda x: x.permute(order))

    def pad(self) -> None:
        mode = self.rng.choice(
            ["constant", "constant", "replicate", "reflect"] if min(self.value.shape[2:]) > 1 else ["constant"]
        )
        amounts = [self.rng.choice([0, 1]) for _ in range(2 * (self.value.dim() - 2))]
        value = self.rng.choice([0.0, 2.0]) if mode == "constant" else None
        self.then(f"pad({amounts}, {mode}, {value})", lambda x: functional.pad(x, amounts, mode, value))

    def reduce(self) -> None:
        op, dim = (
            self.rng.choice([torch.sum, torch.mean, torch.amax, torch.cumsum, torch.softmax]),
            self.rng.randrange(-3, 3),
        )
        options = {} if op in (torch.cumsum, torch.softmax) else {"keepdim": True}
        self.then(f"{op.__name__}({dim})", lambda x: op(x, dim, **options))

    def mean_by_hand(self) -> None:
        dim, keep = self.rng.randrange(self.value.dim()), self.rng.random() < 0.5
        c = self.constant(*[1] * self.rng.randrange(6))
        c().fill_(1 / self.value.shape[dim])
        self.then(f"sum({dim}, {keep}) * c{list(c().shape)}", lambda x: x.sum(dim, keep) * c())

    def norm_by_hand(self) -> None:
        dims, folded = self.rng.choice([[-1], [1], [-2, -1]]), self.rng.random() < 0.5
        sizes = self.rng.choice([[1], [self.value.shape[-1]], [self.value.shape[1]] + [1] * (self.value.dim() - 2)])
        gain, bias = self.constant(*sizes), self.constant(*sizes)

        def norm(x: Any) -> Any:
            mean = x.mean(dims, keepdim=True)
            spread = (x - mean).square().mean(dims, keepdim=True) + 1e-2
            factor = torch.rsqrt(spread) * gain()
            return x * factor + (bias() - mean * factor) if folded else (x - mean) / spread.sqrt() * gain() + bias()

        self.then(f"norm({dims}, c{sizes}, {folded})", norm)

    def leaky_by_hand(self) -> None:
        slope = self.rng.choice([0.1, 1.5, -0.5])
        self.then(f"max(x, {slope} * x)", lambda x: torch.maximum(x - 1, (x - 1) * slope))

    def join(self) -> None:
        dim, op = self.rng.randrange(self.value.dim()), self.rng.choice([torch.cat, torch.stack])
        self.then(f"{op.__name__}({dim})", lambda x: op([x, x.cos()], dim))

    def merge_dims(self) -> None:
        dim = self.rng.randrange(self.value.dim() - 1)
        self.then(f"flatten({dim})", lambda x: x.flatten(dim, dim + 1))

    def split(self) -> None:
        dim = self.rng.randrange(self.value.dim())
        self.then(f"chunk({dim})", lambda x: x.chunk(2, dim)[-1])

    def squeeze(self) -> None:
        first, second = (self.rng.randrange(self.value.dim()) for _ in range(2))
        self.then(f"squeeze({first}).unsqueeze({second})", lambda x: x.squeeze(first).unsqueeze(second))

    def cast(self) -> None:
        dtype = self.rng.choice([torch.int32, torch.bool, torch.int64])
        self.then(f"through {dtype}", lambda x: (x * 8).floor().to(dtype).float())

    def mask(self) -> None:
        c, value, limit = (
            self.constant(self.value.shape[-1]),
            self.rng.choice([-torch.inf, 0.0]),
            self.rng.choice([0.0, 1.0, 2.0]),
        )
        self.then(f"masked_fill(c > {limit}, {value})", lambda x: x.masked_fill(c() > limit, value).exp())


# For each pass, the stages of a chain. One of each stage's choices is taken.
PATTERNS = {
    "fuse_matmul_weight_bias": ["product", "nothing|nothing|permute", "shift", "shift|nothing"],
    "fuse_conv_scale": ["conv", "scale|batch_norm", "shift|scale|nothing"],
    "fuse_conv_bias": ["conv", "nothing|permute", "shift", "batch_norm|shift|nothing"],
    "fuse_pad_conv": ["pad", "pad|nothing|permute", "conv|unary"],
    "reduce_transposes": [
        "permute",
        "unary|binary|power|reduce|pad|batch_norm",
        "unary|binary|nothing",
        "permute_back",
    ],
    "fuse_transpose_matmul": ["permute", "product", "permute|nothing"],
    "fuse_reduce_mean": ["mean_by_hand", "shift|nothing"],
    "fuse_layernorm_or_instancenorm": ["norm_by_hand"],
    "fuse_elementwise_to_batchnorm": ["scale", "shift", "nothing|unary"],
    "fuse_leaky_relu": ["leaky_by_hand", "unary|nothing"],
    "replace_stack_reshape": ["join", "merge_dims|split|permute", "merge_dims|nothing"],
    "fuse_squeeze_expand_dims": ["squeeze", "squeeze|unary"],
    "cast_optimization": ["cast", "cast|nothing"],
    "select_optimization": ["unary", "mask"],
}
