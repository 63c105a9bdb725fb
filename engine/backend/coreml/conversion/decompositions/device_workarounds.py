"""Operands in an equivalent form that avoids a fault which was measured on a device."""

from __future__ import annotations

import itertools

import numpy as np

from engine.backend.coreml.conversion.tensors import MilTensor, call
from engine.numerics.dtypes import FLOAT16_MAX


def join_constants(values: list[MilTensor], axis: int) -> list[MilTensor]:
    """The operands of a concat along `axis`, with each run of constants joined into one."""
    joined: list[MilTensor] = []
    for is_constant, run in itertools.groupby(values, lambda x: x.constant):
        neighbours = list(run)
        joined += [call("concat", values=neighbours, axis=axis)] if is_constant and len(neighbours) > 1 else neighbours
    return joined


def clip_to_codes(x: MilTensor, scale: MilTensor, zero_point: MilTensor | None, dtype: str) -> MilTensor:
    """`x` clipped to the widest range that any channel's codes of this dtype stand for. It quantizes as before."""
    codes = np.iinfo(dtype)
    low = (codes.min - (0 if zero_point is None else zero_point.high)) * scale.high
    high = (codes.max - (0 if zero_point is None else zero_point.low)) * scale.high
    alpha, beta = (float(np.clip(bound, -FLOAT16_MAX, FLOAT16_MAX)) for bound in (low, high))
    return call("clip", x=x, alpha=alpha, beta=beta)
