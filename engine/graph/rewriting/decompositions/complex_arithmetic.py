"""Ops with a complex result, computed on real and imaginary parts. The operands are a + bi and c + di."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from engine import torch_internals
from engine.graph.rewriting.builder import FxTensor, ReplacementBuilder
from engine.graph.rewriting.decompositions.complex_pairs import from_parts, imag, is_complex, parts, real


def _parts(builder: ReplacementBuilder, x: Any) -> list[Any]:
    """Unlike in `parts`, a size is data here: a real number."""
    x = builder.operand(x)
    return [x, 0.0] if isinstance(x, FxTensor) and x.is_size else parts(builder, x)


def to_complex(builder: ReplacementBuilder, x: Any) -> FxTensor:
    """A tensor or a number as the call's complex result, with its shape and its dtype."""
    return from_parts(builder, *_parts(builder, x))


def linear_in(builder: ReplacementBuilder, /, *args: Any, **changes: Any) -> FxTensor:
    """The call's complex result, if it is linear in these arguments: `stock` on their real parts, and on their
    imaginary parts."""
    pairs = [_parts(builder, operand) for operand in _operands(args, changes)]
    re, im = (_stock_with(builder, args, changes, same_parts) for same_parts in zip(*pairs, strict=True))
    return from_parts(builder, re, im)


def bilinear_in(builder: ReplacementBuilder, /, *args: Any, **changes: Any) -> FxTensor:
    """The call's complex result, if it is a product of the two operands in these arguments: `stock` on each pair of
    their parts."""
    first, second = _operands(args, changes)
    (a, b), (c, d) = _parts(builder, first), _parts(builder, second)

    def times(left: Any, right: Any) -> FxTensor:
        return _stock_with(builder, args, changes, [left, right])

    if not is_complex(builder.operand(first)):
        return from_parts(builder, times(a, c), times(a, d))
    return from_parts(builder, times(a, c) - times(b, d), times(a, d) + times(b, c))


def _operands(args: Any, changes: dict[str, Any]) -> list[Any]:
    """An argument may be a list of operands, or None where the op lacks it."""
    return [leaf for leaf in torch_internals.tree_leaves((args, changes)) if leaf is not None]


def _stock_with(builder: ReplacementBuilder, args: Any, changes: dict[str, Any], operands: Iterable[Any]) -> FxTensor:
    """The call, with these in the places that `_operands` reads."""
    remaining = iter(operands)
    args, changes = torch.fx.node.map_aggregate((args, changes), lambda old: None if old is None else next(remaining))
    return builder.stock(*args, **changes)


def on_each_part(builder: ReplacementBuilder) -> FxTensor | list[FxTensor]:
    """The call on each part of its complex operands. Its real operands, such as indices, go into both."""
    inputs = builder.lookup("inputs")
    re = builder.stock_on([real(x) for x in inputs])
    im = builder.stock_on([imag(x) if is_complex(x) else x for x in inputs])
    if isinstance(re, list):
        return [builder.aten.complex(*pair) for pair in zip(re, im, strict=True)]
    return builder.aten.complex(re, im)


def conjugate(x: FxTensor) -> FxTensor:
    """The complex conjugate."""
    a, b = parts(x.builder, x)
    return from_parts(x.builder, a, -b)


def complex_div(x: FxTensor, y: Any) -> FxTensor:
    """`x` divided by a complex tensor or number."""
    (a, b), (c, d) = _parts(x.builder, x), _parts(x.builder, y)
    if not isinstance(c, FxTensor):
        u, v = c / (c * c + d * d), d / (c * c + d * d)
        return from_parts(x.builder, a * u + b * v, b * u - a * v)
    c, d, squared, peak = _over_peak(c, d)
    u, v = c / squared, d / squared
    return from_parts(x.builder, (a * u + b * v) / peak, (b * u - a * v) / peak)


def complex_reciprocal(x: FxTensor) -> FxTensor:
    """1 divided by a complex tensor."""
    a, b, squared, peak = _over_peak(*parts(x.builder, x))
    return from_parts(x.builder, a / squared / peak, -b / squared / peak)


def _over_peak(re: FxTensor, im: FxTensor) -> tuple[FxTensor, FxTensor, FxTensor, FxTensor]:
    """Both parts divided by the larger, so that float16 can square them. Also their sum of squares, and the divisor."""
    peak = re.builder.aten.maximum(abs(re), abs(im))
    re, im = re / peak, im / peak
    return re, im, re * re + im * im, peak


def complex_square(x: FxTensor) -> FxTensor:
    """The square of a complex tensor."""
    a, b = parts(x.builder, x)
    # The difference of two squares would cancel, and overflow sooner.
    return from_parts(x.builder, (a - b) * (a + b), a * b * 2)


def complex_exp(x: FxTensor) -> FxTensor:
    """The exponential of a complex tensor."""
    a, b = parts(x.builder, x)
    return from_polar(x.builder.aten.exp(a), b)


def from_polar(magnitude: FxTensor, angle: FxTensor) -> FxTensor:
    """The call's complex result, from its magnitude and its angle."""
    aten = magnitude.builder.aten
    return from_parts(magnitude.builder, magnitude * aten.cos(angle), magnitude * aten.sin(angle))


def from_pairs(x: FxTensor) -> FxTensor:
    """The call's complex result, from a real tensor whose last axis holds the two parts."""
    aten = x.builder.aten
    return from_parts(x.builder, aten.select(x, -1, 0), aten.select(x, -1, 1))
