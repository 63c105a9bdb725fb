"""Seeded random programs of several steps, for faults that show only when ops meet."""

from __future__ import annotations

import random
import re
from typing import Any

import torch

# A step is an expression. X is a recent value and Y any value. D and E are dims of X, L its last size, C its second.
# K is a number, B a bool, and w(...) a new weight. A step that does not fit its operands is drawn again.
STEPS = """
    X.transpose(D, E); X.unsqueeze(D); X.squeeze(D); X.flatten(D); X.reshape(-1, L); X.reshape(X.shape); X.clone()
    X.movedim(D, E).contiguous(); X.unflatten(D, (2, -1)); X.flip(D); X.roll(1, D); X.expand_as(Y); X.tril()
    X.narrow(D, 0, 1); X[..., 1:]; X[..., ::2]; X.select(D, -1); X.chunk(2, D)[-1]; X.unbind(D)[0]
    torch.cat([X, Y], D); torch.stack([X, Y], D); torch.cat([w(*X.shape[:-1], 1), X], -1)[..., :L]
    F.pad(X, (1, 2)); F.pad(X, (1, -1), value=K); F.pad(X, (1, 1), mode='reflect')
    X + Y; X - Y; X * Y; X / (Y.abs() + 1); X + K; K - X; X * K; X * 1.0; K / (X.abs() + 2); X ** 2; -X
    X * w(L) + w(L); w(L) - X; X + w(1, 1, L); X * w(C, 1, 1) + w(C, 1, 1); (X.abs() + 1) ** w(L); X // 2; X % 3
    torch.maximum(X, Y); X.clamp(min=K); X.relu(); X.tanh(); X.sigmoid() * X; F.gelu(X); X.sin(); X.floor()
    (X * X + Y * Y + 0.01).rsqrt(); X * (X.pow(2).mean(-1, True) + 0.001).rsqrt(); F.layer_norm(X, [L], w(L), w(L))
    X > K; X <= Y; ~X; X & Y; torch.where(Y > 0, X, K); X.masked_fill(Y > 0, K); X.any(D, B)
    X.float(); X.long(); X.bool(); X.int(); X.to(torch.uint8); X.type_as(Y)
    X.sum(D, B); X.mean(D, B); X.amax(D, B); X.argmax(D, B); X.sum(); X.mean(); X.cumsum(D); X.softmax(D)
    X.sum(D, B) / (X.shape[D] + K); X.var(D, keepdim=B); X.topk(2, D)[0]
    F.linear(X, w(1, L), w(1)); F.linear(X, w(3, L)); X @ w(L, 4); w(3, X.shape[-2]) @ X; X @ Y.mT
    F.conv1d(X, w(2, C, 1), w(2)); F.conv2d(X, w(3, C, 3, 3), padding=1); F.conv2d(X, w(1, C, 1, 1), w(1))
    F.conv_transpose2d(X, w(C, 2, 2, 2), groups=C); F.avg_pool2d(X, 2); F.adaptive_avg_pool2d(X, (2, 1))
    X.index_select(D, torch.tensor([1, 0])); X.gather(D, X.float().argmax(D, True))
    F.embedding(X.long().abs() % 6, w(6, 2))
"""
_STEPS = [step.strip() for step in re.split("[;\n]", STEPS) if step.strip()]
# Of the dynamic dim: the example's size, and another.
SIZES = (5, 3)


class Program(torch.nn.Module):
    def __init__(self, seed: int, shape: list[int | None]) -> None:
        super().__init__()
        self.seed, self.shape = seed, shape
        self.steps: list[str] = []
        self.returned: list[int] = []

    def example(self, size: int = SIZES[0]) -> torch.Tensor:
        return torch.randn([n or size for n in self.shape], generator=torch.Generator().manual_seed(self.seed))

    def values(self, x: torch.Tensor, shake: float = 0.0) -> list[torch.Tensor]:
        found = [x]
        for step in self.steps:
            value = eval(step, {"torch": torch, "F": torch.nn.functional, "v": found, "w": self._weight})
            if shake and value.is_floating_point():
                value = value + shake * value.abs().max() * torch.randn_like(value) * (value != value.round())
            found.append(value)
        return found

    def _weight(self, *shape: int) -> torch.Tensor:
        """Returns a weight. There is one for each shape, so that some are shared."""
        name = "w" + "_".join(map(str, shape))
        if not hasattr(self, name):
            self.register_buffer(name, torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))))
        return getattr(self, name)

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        found = self.values(x)
        return [found[position] for position in self.returned]

    def export(self) -> Any:
        sizes = {dim: torch.export.Dim.AUTO(max=16) for dim, size in enumerate(self.shape) if size is None}
        return torch.export.export(self, (self.example(),), dynamic_shapes=(sizes,))

    def __str__(self) -> str:
        lines = [f"v[{number}] = {step}" for number, step in enumerate(self.steps, start=1)]
        return "\n".join([f"v[0] has shape {self.shape}", *lines, f"return {self.returned}"])


def generate(seed: int) -> Program:
    rng = random.Random(seed)
    shape: list[int | None] = [rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.choice([2, 3, 4, 4]))]
    if rng.random() < 0.3:
        shape[0] = None
    program, length = Program(seed, shape), rng.randint(5, 12)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        while len(program.steps) < length:
            weights = dict(program._buffers)
            program.steps.append(_draw(rng, program))
            if not _is_stable(program):
                program.steps.pop()
                program._buffers = weights
    read = {int(number) for step in program.steps for number in re.findall(r"v\[(\d+)\]", step)}
    program.returned = [n for n in range(1, length + 1) if n not in read or rng.random() < 0.15]
    return program


def _draw(rng: random.Random, program: Program) -> str:
    found = program.values(program.example())
    x = rng.choices(range(len(found)), [2**n for n in range(len(found))])[0]
    rank = max(found[x].dim(), 1)
    parts = {
        "X": f"v[{x}]",
        "Y": f"v[{rng.randrange(len(found))}]",
        "L": f"v[{x}].shape[-1]",
        "C": f"v[{x}].shape[1]",
        "D": rng.randrange(-rank, rank),
        "E": rng.randrange(rank),
        "K": rng.choice([0, 1, 2, 1.0, 0.5, -1.5]),
        "B": rng.random() < 0.5,
    }
    return re.sub(r"\b[XYLCDEKB]\b", lambda letter: f"({parts[letter[0]]})", rng.choice(_STEPS))


def _is_stable(program: Program) -> bool:
    """Whether the last value is small and stable under rounding, and needs the same weights at every size."""
    try:
        for size in SIZES:
            weights = len(program._buffers)
            plain, shaken = (program.values(program.example(size), shake)[-1].double() for shake in (0.0, 1e-6))
            if size != SIZES[0] and len(program._buffers) > weights:
                return False
            peak = float(plain.abs().max())
            if plain.numel() > 4000 or plain.dim() > 5 or not peak < 1000 or (plain - shaken).abs().max() > 3e-5 * peak:
                return False
    except (RuntimeError, IndexError, TypeError, ValueError, AssertionError, NotImplementedError):
        return False
    return True
