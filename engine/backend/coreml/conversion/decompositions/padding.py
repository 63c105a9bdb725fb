"""Padding that the stock converters get wrong."""

from __future__ import annotations

from typing import Any

from engine.backend.coreml.conversion.helpers import pad_exactly
from engine.backend.coreml.conversion.tensors import MilTensor, call


def pad_at_run_time(x: MilTensor, pad: list[Any], value: float) -> MilTensor:
    """torch's constant padding of floats, by amounts that may be known only at run time. None may be negative."""
    # torch lists the axes from the last one backwards, and MIL lists them all from the first.
    pairs = [pad[n : n + 2] for n in range(0, len(pad), 2)]
    amounts = [0, 0] * (x.rank - len(pairs)) + [amount for pair in reversed(pairs) for amount in pair]
    return call("pad", x=x, mode="constant", constant_val=float(value), pad=amounts)


def with_output_padding(full: MilTensor, padding: list[int], output_padding: list[int]) -> MilTensor:
    """The result of a transposed convolution, from that without any padding. Each axis loses its `padding` at both
    ends, and then gains its `output_padding` at the far one."""
    pairs = [(-lost, gained - lost) for lost, gained in zip(padding, output_padding, strict=True)]
    return pad_exactly(full, [amount for pair in reversed(pairs) for amount in pair], 0.0)
