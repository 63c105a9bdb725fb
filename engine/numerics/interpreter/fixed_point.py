"""The Neural Engine's sums, simulated by the rules that rules/chips.yaml gives.

A sum is kept in fixed point, so its error is absolute: small products lose their digits, and a large running sum
overflows long before float16 would. The order of the terms is not published; that of the summed axis agrees with the
recordings.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor

from engine.language.rules.chips import ACCUMULATOR
from engine.numerics.interpreter.products import Arithmetic, Product

_UNITS = 2.0**ACCUMULATOR.fraction_bits
_SMALLEST_NORMAL, _BEYOND_FLOAT16 = 2.0**-14, 2.0**16
# This many products are computed at once, which fit the processor's cache.
_CHUNK = 1 << 17
# A product of up to this many terms in all takes no longer exactly than by estimate.
_ALWAYS_EXACT = 1 << 18
# An estimate draws this many elements, and computes at most this many of each magnitude exactly.
_DRAWN, _OF_EACH_MAGNITUDE = 4096, 64
# The running sums of this many elements are followed for a peak, and this many terms for an overflow.
_PEAK_CANDIDATES, _OVERFLOW_TERMS = 16, 1 << 22


def estimated_for(ops: Container[Any]) -> Callable[[Any], Arithmetic | None]:
    """An interpreter's `arithmetic` that estimates the sums of these ops."""
    return lambda op: estimated_sums if op in ops else None


def exact_in_float16(op: Any) -> Arithmetic | None:
    """An interpreter's `arithmetic` that computes the sums of every float16 op exactly."""
    return exact_sums if op.outputs[0].is_tensor_or_scalar_of("fp16") else None


def exact_sums(product: Product) -> Tensor:
    """What the recorded chips give, bit for bit. It takes about a second for 100 million products."""
    if not product.sums.numel() or not product.vectors[0].terms:
        return product.result
    (left, right), (batch, rows, columns) = product.vectors, product.sums.shape
    totals = torch.empty(batch, rows, columns, dtype=torch.float64)
    bias = torch.zeros(()).expand(totals.shape) if product.bias is None else product.bias.expand(totals.shape)
    may_overflow = not float(product.bounds.max() + bias.abs().max()) < ACCUMULATOR.limit * 0.99
    width = min(max(_CHUNK // left.terms, 1), columns)
    height = max(_CHUNK // (left.terms * width), 1)
    for entry in range(batch):
        x, x_sizes = (each[:, None] for each in _decoded(left.take(entry, torch.arange(rows))))
        for positions in torch.arange(columns).split(width):
            w, across = _decoded(right.take(entry, positions)), slice(int(positions[0]), int(positions[-1]) + 1)
            for down in (slice(start, start + height) for start in range(0, rows, height)):
                terms = _rounded_products((x[down], x_sizes[down]), w)
                totals[entry, down, across] = _summed(terms, bias[entry, down, across], may_overflow)
    return _to_float16(totals)


def estimated_sums(product: Product) -> Tensor:
    """Results with errors of the size that exact sums have, in about the time of an ordinary product.

    Elements are grouped by their magnitude, and a sample of each group is computed exactly. That gives how much the
    group's sums shrink, as their small products are dropped, and the noise that is left. The noise is drawn.
    """
    if (count := product.sums.numel()) <= _OF_EACH_MAGNITUDE or count * product.vectors[0].terms <= _ALWAYS_EXACT:
        return exact_sums(product)
    result = product.result + estimated_errors(product)
    result = torch.where(result.abs() >= ACCUMULATOR.limit, result * math.inf, result)
    elements = _nearest_to_overflow(product, ACCUMULATOR.limit, max(_OVERFLOW_TERMS // product.vectors[0].terms, 1))
    if len(elements):
        x, w, bias = product.factors(elements)
        totals = _summed(_rounded_products(_decoded(x), _decoded(w)), bias, may_overflow=True)
        result = result.flatten().index_copy(0, elements, _to_float16(totals)).view(result.shape)
    return result.half().float()


def estimated_errors(product: Product) -> Tensor:
    """For each element, a draw of what the rounding of its products adds to it."""
    bounds, sums = product.bounds.nan_to_num(0, 0, 0), product.sums
    # Each op gets other noise, and the same on every run.
    generator = torch.Generator().manual_seed(int(bounds.flatten()[-64:].sum().view(torch.int32)))
    # A group spans two exponents.
    groups = (bounds.view(torch.int32) >> 24).long()
    drawn = torch.randint(sums.numel(), (min(_DRAWN, 2 * sums.numel()),), generator=generator)
    drawn_groups = groups.flatten()[drawn]
    seen = drawn_groups.unique()
    sample = torch.cat([drawn[drawn_groups == group][:_OF_EACH_MAGNITUDE] for group in seen])
    x, w = (each.half().float().nan_to_num(0, 0, 0) for each in product.factors(sample)[:2])
    ideal = x * w
    errors, ideal = (_rounded_products(_decoded(x), _decoded(w)) / _UNITS - ideal).sum(-1), ideal.sum(-1)
    members = (groups.flatten()[sample] == seen[:, None]).double()
    errors, ideal = errors.double(), ideal.double()
    slopes = (members @ (errors * ideal) / (members @ ideal.square())).nan_to_num(0, 0, 0).clamp(-1, 1)
    spreads = (members @ (errors - slopes @ members * ideal).square() / members.sum(-1)).sqrt()
    # A group that was not drawn is like the nearest that was.
    nearest = (torch.arange(128)[:, None] - seen).abs().argmin(-1)
    slope, spread = (each.float()[nearest][groups] for each in (slopes, spreads))
    noise = torch.randn(sums.shape, generator=generator).mul_(spread.clamp_(max=bounds))
    return noise.addcmul_(slope, sums.nan_to_num(0, 0, 0))


def running_peak(product: Product, floor: float = 0.0) -> float:
    """The largest magnitude that a sum has on its way, among the elements that are likeliest to have it.

    A peak below `floor` may be given as that of the result.
    """
    if not product.sums.numel():
        return 0.0
    sizes = product.result.abs().nan_to_num_(0, 0, 0)
    peak = max(float(sizes.max()), 0.0 if product.bias is None else float(product.bias.abs().max()))
    if not len(elements := _nearest_to_overflow(product, max(floor, peak), _PEAK_CANDIDATES)):
        return peak
    x, w, bias = product.factors(elements)
    return max(peak, float(((x * w).cumsum(-1) + bias[:, None]).abs().nan_to_num(0, 0, 0).max()))


def _nearest_to_overflow(product: Product, limit: float, most: int) -> Tensor:
    """The elements whose sums some order of the terms would take to `limit`, the farthest first."""
    (left, right), start = product.vectors, 0.0 if product.bias is None else product.bias
    highest = float((left.norms.amax(-1) * right.norms.amax(-1)).max() + torch.as_tensor(start).abs().max())
    if highest < limit or not left.terms:
        return torch.empty(0, dtype=torch.int64)
    # The positive products come to (magnitudes + sums) / 2, and the negative ones to (magnitudes - sums) / 2.
    magnitudes = product.evaluate(*(operand.abs() for operand in product.operands))
    reach = ((start + product.sums / 2).abs() + magnitudes / 2).nan_to_num_(0, 0, 0).flatten()
    elements = (reach >= limit).nonzero()[:, 0]
    return elements[reach[elements].topk(min(most, len(elements))).indices]


def _decoded(values: Tensor) -> tuple[Tensor, Tensor]:
    """Float16 values as the multiplier reads them, and 2 to the exponent of each. It knows no infinity and no NaN."""
    values = values.half().float().nan_to_num(1.5 * _BEYOND_FLOAT16, _BEYOND_FLOAT16, -_BEYOND_FLOAT16)
    return values, (values.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(min=_SMALLEST_NORMAL)


def _rounded_products(left: tuple[Tensor, Tensor], right: tuple[Tensor, Tensor]) -> Tensor:
    """In units of the accumulator. Float32 holds the product of two float16 numbers exactly."""
    products = left[0] * _UNITS * right[0]
    is_kept = (left[1] * 2.0**-ACCUMULATOR.smallest_exponent * right[1]).floor_().clamp_(max=1)
    return _whole(products).mul_(is_kept)


def _summed(terms: Tensor, bias: Tensor, may_overflow: bool) -> Tensor:
    start = _whole(bias.half().double() * _UNITS)
    if not may_overflow:
        return (start + terms.sum(-1, dtype=torch.float64)) / _UNITS
    running = start[..., None] + terms.cumsum(-1, dtype=torch.float64)
    overflows, first = (running.abs() >= ACCUMULATOR.limit * _UNITS).max(-1, keepdim=True)
    return torch.where(overflows, running.gather(-1, first) * math.inf, running[..., -1:])[..., 0] / _UNITS


def _whole(values: Tensor) -> Tensor:
    """Rounds halves away from zero."""
    return torch.add(values, values.sign(), alpha=0.5).trunc_()


def _to_float16(totals: Tensor) -> Tensor:
    step = 2.0 ** (totals.nan_to_num(0, 0, 0).frexp().exponent.sub(1).clamp(min=-14) - 10).double()
    return (_whole(totals / step) * step).float() + 0
