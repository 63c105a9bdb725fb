"""Reads the bits of floats and of packed bytes, with arithmetic alone."""

from __future__ import annotations

import torch

from engine.graph.rewriting.builder import FxTensor
from engine.graph.rewriting.decompositions.axes import reshape

# The layout of a float32: a sign bit, 8 bits of exponent, and 23 bits of fraction.
_SIGN_BIT, _EXPONENT_UNIT = -(2**31), 2**23
_LOWEST_EXPONENT, _HIGHEST_EXPONENT = -126, 127
_QUIET_NAN = 0x7FC00000


def float_bits(x: FxTensor) -> FxTensor:
    """The bits of each float32 as an int32, in one dim. Every NaN gives the bits of the usual quiet one."""
    aten, x = x.builder.aten, reshape(x, [-1])
    is_nan = aten.ne(x, x)
    size = aten.where(is_nan, 0.0, abs(x))
    powers = x.builder.constant(2.0 ** torch.arange(_LOWEST_EXPONENT, _HIGHEST_EXPONENT + 1, dtype=torch.float32))
    # The rounded logarithm is the exponent or one more. A comparison with the exact power tells which.
    logarithm = aten.clamp(aten.round(aten.log2(size)), _LOWEST_EXPONENT + 1, _HIGHEST_EXPONENT)
    guess = (logarithm + abs(_LOWEST_EXPONENT)).to(torch.int32)
    exponent = guess - (size < aten.index_select(powers, 0, guess)).to(torch.int32)
    # The significand's leading 1 carries into the exponent's bits. A subnormal has none, and an infinity carries 2.
    significand = aten.clamp(size / aten.index_select(powers, 0, exponent), None, 2.0) * _EXPONENT_UNIT
    magnitude = aten.where(is_nan, _QUIET_NAN, exponent * _EXPONENT_UNIT + significand.to(torch.int32))
    # The reciprocal shows the sign of -0.0.
    is_negative = aten.minimum(x, 1 / x) < 0
    return magnitude + is_negative.to(torch.int32) * _SIGN_BIT


def unpacked_codes(packed: FxTensor, bits: int, lowest: int, *, high_first: bool) -> FxTensor:
    """The int8 codes in a matrix of bytes. Each field of `bits` bits holds a code less `lowest`."""
    shifts = range(0, 8, bits)
    fields = [packed // 2**shift % 2**bits for shift in (reversed(shifts) if high_first else shifts)]
    return reshape(packed.builder.aten.stack(fields, -1), [packed.shape[0], -1]).to(torch.int8) + lowest
