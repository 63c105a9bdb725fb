"""Statistics of a tensor that are robust to outliers. A tensor is treated as rows along its last axis."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor

# A row or a column with fewer values than this is too short for statistics.
_MIN_VALUES = 4
_MIN_VALUES_TO_POOL = 8
_QUANTILE_SAMPLE = 255


def as_rows(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    width = next((size for size in reversed(tensor.shape) if size > 1), 1)
    return tensor.detach().reshape(-1, width)


def distance(got: Tensor, want: Tensor) -> Tensor:
    """Returns the absolute errors as rows.

    Equal infinities or two NaNs give 0, and other non-finite pairs give infinity.
    """
    got, want = as_rows(got.to(want.dtype) if want.is_complex() else got), as_rows(want)
    same = (got == want) | (got.isnan() & want.isnan())
    if not (got.is_floating_point() or want.is_floating_point()):
        return (got.long() - want.long()).double().abs().masked_fill(same, 0)
    return (got.double() - want.double()).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def _capping(sizes: Tensor) -> Tensor:
    """The factors that bring each size down to at most ten times the median."""
    cap = max(10 * float(_quantile(sizes.reshape(1, -1), 0.5).nan_to_num(0)), 1.0)
    return cap / sizes.clamp(min=cap)


class Scales:
    """The magnitudes of the reference's values, element by element."""

    def __init__(self, want: Tensor) -> None:
        self.size = as_rows(want).double().nan_to_num(0, 0, 0)
        rows, self.size = self.size, self.size.abs()
        # The magnitude without an offset that the whole row shares, as logits do.
        self.signal = self.size
        if rows.shape[1] >= _MIN_VALUES:
            self.signal = torch.minimum(self.size, (rows - _sample(rows).median(1, keepdim=True).values).abs())

    def typical(self, quantile: float) -> Tensor:
        """Returns a quantile of the signal for each element: that of its row or its column, whichever is smaller."""
        by_row = _quantile(self.signal, quantile)
        if self.signal.shape[0] >= _MIN_VALUES:
            by_row = torch.fmin(by_row, _quantile(self.signal.T, quantile).T)
        return by_row.nan_to_num(0)

    def pooled(self, squares: Tensor) -> Tensor:
        """Returns the smallest root mean of `squares` over each element's row, column and magnitude band."""
        counts = torch.bincount(self._bands.flatten())
        by_band = torch.bincount(self._bands.flatten(), squares.flatten()) / counts
        least = by_band.masked_fill(counts < _MIN_VALUES_TO_POOL, 0)[self._bands]
        for axis in (0, 1):
            if squares.shape[axis] >= _MIN_VALUES_TO_POOL:
                least = torch.minimum(least, squares.mean(axis, keepdim=True))
        return least.sqrt()

    def decibels(self, error: Tensor) -> float:
        """Returns the signal-to-noise ratio.

        A huge element, such as a mask value, is capped at ten times the median, even if it is its row's offset.
        """
        signal = self.signal if self.signal.any() else self.size
        weight = torch.minimum(_capping(signal), _capping(self.size))
        power, noise = float((signal * weight).norm()), float((error * weight).norm())
        if noise == 0:
            return math.inf
        return 20 * math.log10(power / noise) if power and math.isfinite(noise) else -math.inf

    @cached_property
    def _bands(self) -> Tensor:
        return (self.size.clamp(2.0**-30, 2.0**30).log2() / 3 + 10).long()


def are_few(count: int, total: int, share: float) -> bool:
    """Whether `count` of `total` is within two standard deviations of `share`, so that chance fails no small result."""
    return count <= share * total + 2 * math.sqrt(share * total)


def top1_agreement(got: Tensor, want: Tensor) -> float:
    return float((got.float().argmax(-1) == want.float().argmax(-1)).double().mean())


def _sample(rows: Tensor) -> Tensor:
    if rows.shape[1] <= _QUANTILE_SAMPLE:
        return rows
    return rows[:, torch.randint(rows.shape[1], (_QUANTILE_SAMPLE,), generator=torch.Generator().manual_seed(0))]


def _quantile(rows: Tensor, quantile: float) -> Tensor:
    """Returns a quantile of each row's nonzero entries, so that sparse rows have a scale too.

    NaN for a row of zeros.
    """
    rows = _sample(rows)
    ordered = rows.masked_fill(rows == 0, math.nan).sort(1).values
    return ordered.gather(1, (((rows != 0).sum(1, keepdim=True) - 1).clamp(min=0) * quantile).long())
