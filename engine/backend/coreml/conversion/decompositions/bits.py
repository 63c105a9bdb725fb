"""Bitwise ops on integers. MIL has none, but a division by a power of two reaches each bit."""

from __future__ import annotations

from typing import Any

from engine.backend.coreml.conversion.tensors import MilTensor, call, cast

_POWERS = [2**n for n in range(31)]
_SIGN_BIT = -(2**31)


def power_of_two(exponent: Any) -> MilTensor:
    """2 to an integer power from 0 to 30, as an exact integer."""
    return call("gather", x=call("const", val=_POWERS), indices=cast(exponent, "int32"))


def bitwise_and(a: Any, b: Any) -> MilTensor:
    """The bits that two 32-bit integers share. They are taken apart along a new axis, so the rank must be below 5."""
    powers = call("const", val=_POWERS)
    shared = _bit_planes(a, powers) * _bit_planes(b, powers)
    return call("reduce_sum", x=shared * call("const", val=[*_POWERS, _SIGN_BIT]), axes=[-1])


def _bit_planes(x: Any, powers: MilTensor) -> MilTensor:
    """The bits along a new last axis: the 31 low ones, and then the sign."""
    x = call("expand_dims", x=cast(x, "int32"), axes=[-1])
    return call("concat", values=[x // powers % 2, cast(x < 0, "int32")], axis=-1)
