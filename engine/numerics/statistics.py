"""Statistics of a tensor that one outlier cannot set. A tensor is read as rows along its last axis."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor

# Fewer values than this say nothing of the row or the column that they are in.
_FEWEST = 4
_FEWEST_TO_POOL = 8
_QUANTILE_SAMPLE = 255


def as_rows(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    width = next((size for size in reversed(tensor.shape) if size > 1), 1)
    return tensor.detach().reshape(-1, width)


def distance(got: Tensor, want: Tensor) -> Tensor:
    """As rows. Equal infinities and two NaNs are at 0, and any other pair with one of them is infinitely far."""
    got, want = as_rows(got.to(want.dtype) if want.is_complex() else got), as_rows(want)
    same = (got == want) | (got.isnan() & want.isnan())
    if not (got.is_floating_point() or want.is_floating_point()):
        return (got.long() - want.long()).double().abs().masked_fill(same, 0)
    return (got.double() - want.double()).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


class Scales:
    """How large eager's values are, element by element."""

    def __init__(self, want: Tensor) -> None:
        self.size = as_rows(want).double().nan_to_num(0, 0, 0)
        rows, self.size = self.size, self.size.abs()
        # Without the offset that a row shares, as logits do.
        self.signal = self.size
        if rows.shape[1] >= _FEWEST:
            self.signal = torch.minimum(self.size, (rows - _sample(rows).median(1, keepdim=True).values).abs())

    def typical(self, quantile: float) -> Tensor:
        """The signal around each element: in its row or in its column, whichever is quieter."""
        by_row = _quantile(self.signal, quantile)
        if self.signal.shape[0] >= _FEWEST:
            by_row = torch.fmin(by_row, _quantile(self.signal.T, quantile).T)
        return by_row.nan_to_num(0)

    def pooled(self, squares: Tensor) -> Tensor:
        """The root mean of `squares` among like elements: a row, a column or those of one size, whichever is least."""
        counts = torch.bincount(self._bands.flatten())
        by_band = torch.bincount(self._bands.flatten(), squares.flatten()) / counts
        least = by_band.masked_fill(counts < _FEWEST_TO_POOL, 0)[self._bands]
        for axis in (0, 1):
            if squares.shape[axis] >= _FEWEST_TO_POOL:
                least = torch.minimum(least, squares.mean(axis, keepdim=True))
        return least.sqrt()

    def decibels(self, error: Tensor) -> float:
        """Signal to noise. A huge element, such as a mask value, counts as one of ten times the median."""
        signal = self.signal if self.signal.any() else self.size
        cap = max(10 * float(_quantile(signal.reshape(1, -1), 0.5).nan_to_num(0)), 1.0)
        weight = cap / signal.clamp(min=cap)
        power, noise = float((signal * weight).norm()), float((error * weight).norm())
        if noise == 0:
            return math.inf
        return 20 * math.log10(power / noise) if power and math.isfinite(noise) else -math.inf

    @cached_property
    def _bands(self) -> Tensor:
        return (self.size.clamp(2.0**-30, 2.0**30).log2() / 3 + 10).long()


def top1_agreement(got: Tensor, want: Tensor) -> float:
    return float((got.float().argmax(-1) == want.float().argmax(-1)).double().mean())


def _sample(rows: Tensor) -> Tensor:
    if rows.shape[1] <= _QUANTILE_SAMPLE:
        return rows
    return rows[:, torch.randint(rows.shape[1], (_QUANTILE_SAMPLE,), generator=torch.Generator().manual_seed(0))]


def _quantile(rows: Tensor, quantile: float) -> Tensor:
    """Of each row's entries that are not zero, so that a sparse row has a size too. NaN if there is none."""
    rows = _sample(rows)
    ordered = rows.masked_fill(rows == 0, math.nan).sort(1).values
    return ordered.gather(1, (((rows != 0).sum(1, keepdim=True) - 1).clamp(min=0) * quantile).long())
