"""Stand-ins for the random ops. They are not registered, since no reference can say what a device draws.

They give values of the right distribution, and the same ones in every run, so that two runs can be compared.
"""

import torch
from torch import Tensor

from engine.numerics.interpreter.kernels.registry import Kernel


def seeded_draws() -> dict[str, Kernel]:
    generator = torch.Generator().manual_seed(0)

    def random_normal(shape: list[int], mean: float, stddev: float, seed: int) -> Tensor:
        return mean + stddev * torch.randn(shape, generator=generator)

    def random_uniform(shape: list[int], low: float, high: float, seed: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=generator)

    def random_bernoulli(shape: list[int], prob: float, seed: int) -> Tensor:
        return (torch.rand(shape, generator=generator) < prob).float()

    return {draw.__name__: Kernel(draw) for draw in (random_normal, random_uniform, random_bernoulli)}
