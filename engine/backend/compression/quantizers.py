"""Rounds a weight to a format.

Scales and palettes are fitted to where errors matter. With correlated inputs, each column's rounding error is then made
up for by the columns that are still to be rounded, as in GPTQ (Frantar and others, arXiv:2210.17323).
"""

from __future__ import annotations

import abc
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engine.backend.compression.sensitivity import Sensitivity
from engine.backend.compression.weight_matrix import LearnedWeight
from engine.language.rules.weight_formats import WeightFormat

# The shares of a block's peak that are tried as the top of its range. Clipping a few weights makes the steps finer.
_RANGES = {4: (1.08, 1.0, 0.94, 0.88, 0.82, 0.75, 0.67, 0.58, 0.48), 8: (1.0, 0.95)}
_PALETTE_ROUNDS = 12
# A palette is fitted to about this many weights for each of its entries.
_WEIGHTS_AN_ENTRY = 256
# Errors are passed on within this many columns at once, and to the later ones in one product.
_COLUMNS_AT_ONCE = 64
# A format's loss is estimated on about this many elements.
_ESTIMATED_ELEMENTS = 1 << 16
_SMALLEST_FLOAT16 = 2.0**-24


@dataclass(frozen=True)
class Rounded:
    """In the weight's own axes."""

    format: WeightFormat
    codes: Tensor
    # The scale of each block or, with two more axes, its palette.
    levels: Tensor


class _Grid(abc.ABC):
    """The values that each element of a matrix may take."""

    # With a row for each row or group of rows, and a column for each block of columns.
    levels: Tensor

    @abc.abstractmethod
    def nearest(self, values: Tensor, column: int | None = None) -> tuple[Tensor, Tensor]:
        """Returns the codes and their values, for the whole matrix or for one column of it."""


class _Integers(_Grid):
    def __init__(self, matrix: Tensor, importance: Tensor, bits: int, length: int) -> None:
        self._top, self._length = 2 ** (bits - 1) - 1, length
        blocks, importance = matrix.unflatten(1, (-1, length)), importance.unflatten(0, (-1, length))
        full = torch.maximum(blocks.amax(-1) / self._top, blocks.amin(-1) / -(self._top + 1))
        self.levels, least = full, torch.full_like(full, math.inf)
        for share in _RANGES[bits]:
            scales = (full * share).clamp(min=_SMALLEST_FLOAT16).half().float()
            errors = (self._codes(blocks, scales[..., None]).mul_(scales[..., None]).sub_(blocks)).square_()
            error = errors.mul_(importance).sum(-1)
            self.levels, least = torch.where(error < least, scales, self.levels), torch.minimum(error, least)

    def _codes(self, values: Tensor, scales: Tensor) -> Tensor:
        return (values / scales).round_().clamp_(-self._top - 1, self._top)

    def nearest(self, values: Tensor, column: int | None = None) -> tuple[Tensor, Tensor]:
        whole = column is None
        scales = (
            self.levels.repeat_interleave(self._length, 1) if whole else self.levels[:, (column or 0) // self._length]
        )
        codes = self._codes(values, scales)
        return codes.to(torch.int8), codes * scales


class _Palettes(_Grid):
    """Weighted k-means in one dimension, for each group of rows."""

    def __init__(self, matrix: Tensor, importance: Tensor, bits: int, rows: int) -> None:
        groups, entries = matrix.reshape(len(matrix) // rows, -1), 2**bits
        chosen = torch.randperm(groups.shape[1], generator=torch.Generator().manual_seed(0))[
            : _WEIGHTS_AN_ENTRY * entries
        ]
        # The extremes are among the fitted weights, so that none is far from every entry.
        values = torch.cat([groups[:, chosen], groups.amin(1, True), groups.amax(1, True)], 1)
        weights = torch.cat([importance[chosen % matrix.shape[1]], importance.mean().expand(2)]).expand_as(values)
        (ordered, order), places = values.sort(1), (torch.arange(entries) + 0.5) / entries
        # The best entries lie between evenly spaced ones and the quantiles.
        even = torch.lerp(ordered[:, :1], ordered[:, -1:], places)
        self._set(torch.lerp(ordered[:, (places * values.shape[1]).long()], even, 0.15 + 0.05 * bits))
        # An entry's weights are a run of the sorted ones, so their totals are differences of running sums.
        weights = weights.gather(1, order).double()
        running = [functional.pad(each.cumsum(1), (1, 0)) for each in (ordered * weights, weights)]
        for _ in range(_PALETTE_ROUNDS):
            ends = functional.pad(torch.searchsorted(ordered, self._between, right=True), (1, 1))
            ends[:, -1] = ordered.shape[1]
            sums, counts = (each.gather(1, ends).diff() for each in running)
            self._set(torch.where(counts > 0, sums / counts, self._entries))
        self.levels = self._entries[:, None, :, None]

    def _set(self, entries: Tensor) -> None:
        self._entries = entries.sort(1).values.half().float()
        self._between = (self._entries[:, 1:] + self._entries[:, :-1]) / 2

    def nearest(self, values: Tensor, column: int | None = None) -> tuple[Tensor, Tensor]:
        codes = torch.searchsorted(self._between, values.reshape(len(self._entries), -1).contiguous())
        return codes.to(torch.uint8).reshape(values.shape), self._entries.gather(1, codes).reshape(values.shape)


class Rounder:
    """For one weight. It holds a factor of the Hessian, so it should not be kept."""

    def __init__(self, weight: LearnedWeight, sensitivity: Sensitivity, ios: int) -> None:
        self._weight, self._matrix, self._ios, self._shares = weight, weight.as_matrix(), ios, sensitivity.row_shares()
        self._passing: tuple[Tensor, Tensor] | None = None
        hessian = sensitivity.hessian() if sensitivity.is_known else torch.ones(weight.columns)
        # What a column's rounding error still costs once the later columns have made up for it.
        self._importance = hessian if hessian.dim() == 1 else hessian.diagonal().clone()
        if hessian.dim() == 2:
            # The columns that matter most are rounded first, while the most others can still make up for them.
            order, roots = self._importance.argsort(descending=True), self._importance.sqrt()
            backwards = order.flip(0)
            factor, failed = torch.linalg.cholesky_ex((hessian / roots / roots[:, None])[backwards][:, backwards])
            if not failed and factor.isfinite().all():
                # H = R R^T with R upper triangular, in that order. Its columns say how earlier errors are made up for.
                upper = factor.flip(0, 1) * roots[order, None]
                self._importance[order] = upper.diagonal().square()
                self._passing = order, upper / upper.diagonal()

    def rounded(self, chosen: WeightFormat) -> Rounded:
        grid = self._grid(self._matrix, chosen)
        codes = self._compensated(grid, *self._passing) if self._passing else grid.nearest(self._matrix)[0]
        return Rounded(chosen, self._weight.from_matrix(codes), self._weight.from_matrix(grid.levels))

    def estimated_loss(self, chosen: WeightFormat) -> float:
        if chosen.kind == "float":
            return 0.0
        together = self._weight.rows_per_palette(chosen, self._ios) if chosen.kind == "palette" else 1
        step = max(self._matrix.numel() // _ESTIMATED_ELEMENTS, 1)
        matrix, shares = (
            each.unflatten(0, (-1, together))[::step].flatten(0, 1) for each in (self._matrix, self._shares)
        )
        errors = self._grid(matrix, chosen).nearest(matrix)[1] - matrix
        return float(errors.square() @ self._importance @ shares / shares.sum())

    def _grid(self, matrix: Tensor, chosen: WeightFormat) -> _Grid:
        importance = (self._importance / self._importance.mean()).nan_to_num(1, 1, 1).clamp(min=1e-6)
        if chosen.kind == "palette":
            return _Palettes(matrix, importance, chosen.bits, self._weight.rows_per_palette(chosen, self._ios))
        return _Integers(matrix, importance, chosen.bits, self._weight.columns_per_scale(chosen))

    def _compensated(self, grid: _Grid, order: Tensor, passing: Tensor) -> Tensor:
        """Rounds each column towards its own value plus its share of the errors of the columns before it."""
        columns, places = self._matrix.T[order], order.tolist()
        errors, codes = torch.empty_like(columns), {}
        for start in range(0, len(columns), _COLUMNS_AT_ONCE):
            stop = min(start + _COLUMNS_AT_ONCE, len(columns))
            targets = torch.addmm(columns[start:stop], passing[:start, start:stop].T, errors[:start])
            for n in range(start, stop):
                target = torch.addmv(targets[n - start], errors[start:n].T, passing[start:n, n])
                codes[places[n]], values = grid.nearest(target, places[n])
                torch.sub(columns[n], values, out=errors[n])
        return torch.stack([codes[column] for column in range(len(columns))], 1)
