"""Where a rewrite may differ from what it replaces, and still be right."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine.errors import LimitError
from engine.facts.tensors import FLOAT16_MAX
from engine.numerics import thresholds
from engine.numerics.distributions import ORDINARY, Distribution
from engine.numerics.perturbation import Float64, Perturbation

# Takes the operands' values, and how to round on the way, if at all.
Run = Callable[[list[Any], Perturbation | None], list[Any]]
_INT32_LIMIT = 2.0**31
_FLOAT32_STEP = torch.finfo(torch.float32).eps
# A NaN also finds the elements that read an infinity and then multiply by zero.
_IN_PLACE_OF_INFINITY = (-11.0, 7.0, math.nan)


def attempt(run: Run, values: list[Any], rounding: Perturbation | None = None) -> list[Any] | None:
    """None if it fails, as it does for an index that is out of range."""
    try:
        return run(values, rounding)
    except LimitError:
        raise
    except Exception:
        return None


def refined(
    got: list[Any],
    want: list[Any],
    original: Run,
    values: list[Any],
    kind: Distribution,
    precision: str,
    is_complex: bool = False,
) -> list[Any]:
    """`got`, made equal to `want` wherever it need not be. `want` is what `original` gives for `values`."""
    floats = [value for value in values if value.is_floating_point() and value.numel()]
    spoiled = _spoiled(want, original, values, kind) if any(value.isinf().any() for value in floats) else None
    # Extreme values may cancel, and leave only the rounding errors of the largest.
    peak = max([1.0, *(float(value.abs().nan_to_num(0, 0, 0).max()) for value in floats)])
    slack = 0.0 if kind in ORDINARY else thresholds.CANCELLED_SUM_ERROR * peak
    # The rounding errors of a sum grow with the root of its length.
    longest = max((size for value in floats for size in value.shape), default=0)
    step = max([_FLOAT32_STEP * math.sqrt(longest), *(torch.finfo(value.dtype).eps for value in floats)])
    terms = max((value.numel() for value in floats), default=0)
    in_float64, results = functools.cache(lambda: attempt(original, values, Float64())), []
    untied = functools.cache(lambda: attempt(original, [_one_step_apart(value) for value in values]))
    for position, (own, wanted) in enumerate(zip(got, want, strict=True)):
        if torch.is_tensor(own) and torch.is_tensor(wanted) and own.shape == wanted.shape:
            own = own.to(wanted.dtype)
            free = _is_free(own, wanted, slack, precision, step, max(terms, wanted.numel()))
            if is_complex and _is_inexact(wanted):
                free |= (own - wanted).abs() <= _rounding_of_loudest_bin(wanted, max(terms, wanted.numel()))
            if spoiled:  # An infinite result need only not be NaN, which would spread.
                free |= spoiled[position] | (wanted.isinf() & ~own.isnan())
            if kind.is_large and wanted.is_floating_point():  # The original overflows, and the rewrite does not.
                free |= wanted.isinf() & own.isfinite() & (own.sign() == wanted.sign())
            if _is_inexact(wanted) and not (free | (own == wanted)).all() and (exact := in_float64()):
                free |= _is_as_accurate(own, wanted, exact[position])
            # One step of rounding is magnified by a norm of equal values, and by a softmax of large scores.
            may_be_off = (kind.is_all_equal or kind.is_large) and _is_inexact(wanted)
            if may_be_off and not (free | (own == wanted)).all() and (moved := untied()):
                free |= _is_as_close(own, wanted, moved[position])
            own = torch.where(free, wanted, own)
        results.append(own)
    return results


def _is_free(got: Tensor, want: Tensor, slack: float, precision: str, step: float, terms: int) -> Tensor:
    """`step` is the relative rounding error that the operands explain, and `terms` the size of the largest tensor."""
    if not _is_inexact(want):
        # Core ML has no integer beyond 32 bits. On extreme inputs, one near that comes from an undefined cast.
        return want.double().abs() >= (_INT32_LIMIT / 2 if slack else _INT32_LIMIT)
    sizes = want.abs().nan_to_num(0, 0, 0).float()
    # A large value is a mask, unless a sum of positive inputs explains it, as in the first bin of a spectrum.
    is_sum = (want.real > 0) & (sizes < terms)
    ordinary = sizes[(sizes > 0) & ((sizes < -thresholds.MASK_CONSTANT) | is_sum)]
    typical = float(ordinary.square().mean().sqrt()) if len(ordinary) else 1.0
    share = max(thresholds.REORDERED_SUM_ERROR, 4 * torch.finfo(want.dtype).eps, 4 * step)
    # Terms that cancel in one element may add up in another, as in a spectrum, and leave the rounding of that sum.
    cancelled = 2 * _FLOAT32_STEP * float(ordinary.max()) if len(ordinary) else 0.0
    free = want.isnan() | ((got - want).abs() <= max(share * typical, cancelled) + slack)
    if precision == "fp16":
        half = torch.finfo(torch.float16)
        # The original may have underflowed in a cast that the rewrite leaves out.
        free |= (want == 0) & (got.abs() < half.smallest_normal)
        # Float16 holds no such error, neither by itself nor beside a typical element.
        free |= (got - want).abs() < min(half.smallest_normal, typical * half.eps / 8)
    if want.is_complex():
        return free | want.isinf()
    # Beyond the format's range, any huge value of the right sign will do. Core ML has no float64.
    limit = FLOAT16_MAX if precision == "fp16" else min(torch.finfo(want.dtype).max, torch.finfo(torch.float32).max)
    is_huge = (got.abs() >= limit * thresholds.AS_GOOD_AS_INFINITE) & (got.sign() == want.sign())
    free |= (want.isinf() | (want.abs() > limit)) & is_huge
    if precision == "fp16":  # A few roundings take a value just below the limit beyond it.
        free |= (want.abs() > limit * (1 - 4 * half.eps)) & got.isinf() & is_huge
    # Arithmetic on a mask near float32's limit may overflow in another order, and in float16 the mask is clamped.
    return free | ((sizes > thresholds.FLOAT32_MASK) & (~got.isnan() if precision == "fp16" else is_huge))


def _rounding_of_loudest_bin(spectrum: Tensor, terms: int) -> float:
    """In a spectrum a large value of either sign is a sum, unless no terms that float16 holds add up to it."""
    sizes = spectrum.abs().nan_to_num(0, 0, 0).float()
    sums = sizes[sizes < terms * FLOAT16_MAX]
    return 2 * _FLOAT32_STEP * float(sums.max()) if len(sums) else 0.0


def _is_inexact(value: Tensor) -> bool:
    return value.is_floating_point() or value.is_complex()


def _is_as_accurate(got: Tensor, want: Tensor, exact: Tensor) -> Tensor | bool:
    """Where the original's own rounding explains the difference, as in a long sum or the log of a softmax."""
    if exact.shape != want.shape:
        return False
    own_error = (want - exact).abs().nan_to_num(0, 0, 0)
    share = max(thresholds.REORDERED_SUM_ERROR, 4 * torch.finfo(want.dtype).eps)
    allowed = thresholds.AS_ACCURATE * own_error + share * exact.abs().nan_to_num(0, 0, 0)
    # What is NaN without rounding, as 0 / 0 is, has only its rounding errors for a value.
    return ((got - exact).abs() <= allowed) | exact.isnan()


def _one_step_apart(value: Tensor) -> Tensor:
    """Moves about half of the entries to the next float32. The choice is seeded."""
    if value.dtype != torch.float32:
        return value
    chosen = torch.rand(value.shape, generator=torch.Generator().manual_seed(0)) < 0.5
    return torch.where(chosen, value.nextafter(2 * value), value)


def _is_as_close(got: Tensor, want: Tensor, moved: Tensor) -> Tensor | bool:
    """Where the difference is of the size by which the original itself has `moved`, not counting its jumps."""
    if moved.shape != want.shape:
        return False
    moves = (moved - want).abs().nan_to_num(0, 0, 0)
    peak = max(1.0, float(want.abs().nan_to_num(0, 0, 0).max()))
    largest = float(moves.masked_fill(moves >= thresholds.JUMP * peak, 0).max())
    return (got - want).abs() <= thresholds.AS_ACCURATE * largest


def with_nans_of(want: list[Any], unrepaired: list[Any]) -> list[Any]:
    """Where the stock converter makes NaN of an infinity, a repair need do no better."""
    return [
        wanted.masked_fill(own.isnan(), math.nan)
        if torch.is_tensor(wanted) and wanted.is_floating_point() and wanted.shape == own.shape
        else wanted
        for wanted, own in zip(want, unrepaired, strict=True)
    ]


def _spoiled(want: list[Any], original: Run, values: list[Any], kind: Distribution) -> list[Any]:
    """For each result, the elements that depend on an infinite input, and so may be anything.

    A mask spoils nothing. It is an input of -inf that gives no NaN, whatever the signs of the other inputs are.
    """

    def with_floats(change: Callable[[Tensor], Tensor]) -> list[Any]:
        return attempt(original, [change(value) if value.is_floating_point() else value for value in values]) or want

    mirrored = with_floats(lambda value: torch.where(value.isinf(), value, -value))
    if kind.is_mask and not any(torch.is_tensor(result) and result.isnan().any() for result in want + mirrored):
        return [False] * len(want)
    replaced = [with_floats(lambda value, n=n: value.masked_fill(value.isinf(), n)) for n in _IN_PLACE_OF_INFINITY]  # type: ignore[misc]
    # A result whose very shape depends on the infinities is spoiled as a whole.
    return [
        functools.reduce(torch.logical_or, (other != wanted for other in others))
        if all(other.shape == wanted.shape for other in others)
        else True
        for wanted, *others in zip(want, *replaced, strict=True)
    ]
