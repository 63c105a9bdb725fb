"""Fourier transforms as matrix products, on pairs of real tensors."""

from __future__ import annotations

import math
from typing import Any

import torch

from engine import limits
from engine.graph.rewriting.builder import FxTensor, ReplacementBuilder
from engine.graph.rewriting.decompositions.axes import reshape
from engine.graph.rewriting.decompositions.complex_pairs import imag, is_complex, real

_aten = torch.ops.aten
# A transform's matrix grows with the square of its length, so a longer one is done as two shorter ones.
_LONGEST_IN_ONE_STEP = 1024

# The imaginary part is None where it is zero, or is not wanted.
_Pair = tuple[FxTensor, FxTensor | None]


def _turns(rows: int, columns: int, length: int) -> torch.Tensor:
    """exp(2 pi i * row * column / length). The zeros are exact, since a sign there would flip a phase by a turn."""
    if rows * columns > limits.TABLE_ELEMENTS:
        raise ValueError(f"a table of {rows} by {columns} is more than {limits.TABLE_ELEMENTS:,} elements")
    angles = torch.outer(torch.arange(rows), torch.arange(columns)).remainder(length).double() * (2 * math.pi / length)
    return torch.complex(*(torch.where(part.abs() < 1e-12, 0.0, part) for part in (angles.cos(), angles.sin())))


def waves(builder: ReplacementBuilder, length: int, count: int) -> list[FxTensor]:
    """The cosines and the sines of the first `count` frequencies over `length` samples, each `[count, length]`."""
    turns = _turns(count, length, length)
    return [builder.constant(part.float()) for part in (turns.real, turns.imag)]


def _factor(length: int) -> int:
    return next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)


def fourier(x: FxTensor, axes: list[int], lengths: list[int], inverse: bool, power: float, like: Any) -> FxTensor:
    """The transform along `axes`, cut or padded to `lengths`, and divided by their product to the `power`.

    `like` is its result: that may keep half of the last axis, or be real and come of such a half.
    """
    aten = x.builder.aten
    is_real, dtype = not like.meta.is_complex(), like.meta.dtype.to_real()
    pair: _Pair = (real(x), imag(x)) if is_complex(x) else (aten._to_copy(x, dtype=dtype), None)
    # The axis that is halved goes first, and the one that turns real goes last.
    steps = list(zip(axes, lengths, strict=True))[:: 1 if is_real else -1]
    for axis, length in steps:
        ends_real = is_real and axis == axes[-1]
        weights = torch.full([length // 2 + 1 if ends_real else length], length**-power, dtype=torch.float64)
        if ends_real:  # Each of these bins stands for its mirror image too.
            weights[1 : (length + 1) // 2] *= 2
        pair = _each(pair, _aten.transpose.int, axis, -1) if axis != x.rank - 1 else pair
        pair = _transform(pair, weights, length, int(like.shape[axis]), inverse, ends_real)
        pair = _each(pair, _aten.transpose.int, axis, -1) if axis != x.rank - 1 else pair
    return pair[0] if is_real else aten.complex(pair[0], pair[1])


def _each(pair: _Pair, op: Any, *args: Any) -> _Pair:
    return pair[0].apply(op, *args), None if pair[1] is None else pair[1].apply(op, *args)


def _reshaped(pair: _Pair, shape: list[Any]) -> _Pair:
    return reshape(pair[0], shape), None if pair[1] is None else reshape(pair[1], shape)


def _times(pair: _Pair, op: Any, factor: torch.Tensor, only_real: bool = False) -> _Pair:
    """A product with a stored complex tensor."""
    a, b = pair

    def stored(part: torch.Tensor) -> FxTensor:
        return a.builder.constant(part.to(a.meta.dtype))

    c = stored(factor.real)
    if b is None:
        return a.apply(op, c), None if only_real else a.apply(op, stored(factor.imag))
    d = stored(factor.imag)
    return a.apply(op, c) - b.apply(op, d), None if only_real else a.apply(op, d) + b.apply(op, c)


def _transform(pair: _Pair, weights: torch.Tensor, length: int, bins: int, inverse: bool, only_real: bool) -> _Pair:
    """Along the last axis, with each entry weighted. Those beyond the weights are dropped."""
    *batch, given = pair[0].meta.shape
    if isinstance(given, torch.SymInt):  # Padded and cut, it has the same size whatever it had.
        given = len(weights)
        pair = _each(_each(pair, _aten.constant_pad_nd.default, [0, given]), _aten.slice.Tensor, -1, 0, given)
    weights = weights[:given]
    pair = _each(pair, _aten.slice.Tensor, -1, 0, len(weights)) if len(weights) < given else pair

    def turns(rows: int, columns: int) -> torch.Tensor:
        return _turns(rows, columns, length) if inverse else _turns(rows, columns, length).conj().resolve_conj()

    if length <= _LONGEST_IN_ONE_STEP or (first := _factor(length)) == 1:
        return _times(pair, _aten.matmul.default, turns(len(weights), bins) * weights[:, None], only_real)

    # Cooley and Tukey: the axis as a matrix, transformed down its columns, twiddled, and transformed along its rows.
    # The weights' common scale is shared between the steps, so that no value leaves float16's range on the way.
    second, root = length // first, float(weights[0]) ** 0.5
    if weights.max() > weights[0]:
        pair = _each(pair, _aten.mul.Tensor, pair[0].builder.constant((weights / weights[0]).to(pair[0].meta.dtype)))
    pair = _each(pair, _aten.constant_pad_nd.default, [0, length - len(weights)]) if len(weights) < length else pair
    pair = _each(_reshaped(pair, [math.prod(batch), first, second]), _aten.transpose.int, 1, 2)
    pair = _transform(pair, torch.full([first], root, dtype=torch.float64), first, first, inverse, False)
    pair = _each(_times(pair, _aten.mul.Tensor, turns(second, first)), _aten.transpose.int, 1, 2)
    pair = _transform(pair, torch.full([second], root, dtype=torch.float64), second, second, inverse, only_real)
    pair = _reshaped(_each(pair, _aten.transpose.int, 1, 2), [*batch, length])
    return _each(pair, _aten.slice.Tensor, -1, 0, bins) if bins < length else pair
