"""Records what the sums inside each product of a MIL function do, as evidence for the Neural Engine's accumulator."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.numerics.interpreter.fixed_point import estimated_sums, running_peak
from engine.numerics.interpreter.products import Arithmetic, Product, Vectors
from engine.numerics.thresholds import LONG_AVERAGE

# An op's noise is that of the row at this quantile, since one large row would hide the loss in all others.
_NOISY_ROWS = 0.9


@dataclass
class SumRecord:
    """Of one op, over all runs."""

    # The largest magnitude of a running sum.
    peak: float = 0.0
    multiply_adds: int = 0
    # If it is a long weighted average, as attention is: the number of terms, and the peak of the averaged values.
    averaged_terms: int = 0
    averaged_peak: float = 0.0


class SumSurvey:
    """An interpreter's `arithmetic` that changes no result."""

    def __init__(self, floor: float, ops: Container[Any] | None = None) -> None:
        """A sum is followed term by term only if it may reach `floor`. With `ops`, no others are recorded."""
        self._floor, self._ops = floor, ops
        self.records: dict[Any, SumRecord] = defaultdict(SumRecord)

    def __call__(self, op: Any) -> Arithmetic | None:
        return functools.partial(self._record, self.records[op]) if self._ops is None or op in self._ops else None

    def _record(self, record: SumRecord, product: Product) -> Tensor:
        # No scale reaches the scores inside fused attention.
        if product.sums.numel() and not product.is_scores:
            terms, record.peak = product.vectors[0].terms, max(record.peak, running_peak(product, self._floor))
            record.multiply_adds = max(record.multiply_adds, terms * product.sums.numel())
            for weights, values in zip(product.vectors, reversed(product.operands), strict=True):
                if terms >= LONG_AVERAGE and _are_weights_of_an_average(weights):
                    record.averaged_terms = max(record.averaged_terms, terms)
                    record.averaged_peak = max(record.averaged_peak, float(values.abs().nan_to_num(0, 0, 0).max()))
        return product.result


class SumNoise:
    """An interpreter's `arithmetic` that estimates the sums of some ops, and records how much each is off."""

    def __init__(self, ops: Container[Any]) -> None:
        self._ops = ops
        # For each op, the largest error over all runs, as a share of the result.
        self.shares: dict[Any, float] = defaultdict(float)

    def __call__(self, op: Any) -> Arithmetic | None:
        return functools.partial(self._estimate, op) if op in self._ops else None

    def _estimate(self, op: Any, product: Product) -> Tensor:
        result = estimated_sums(product)
        if product.sums.numel() and not product.is_scores:
            shares = (result - product.result).norm(dim=-1) / product.result.norm(dim=-1)
            if len(shares := shares[shares.isfinite()]):
                share = float(shares.kthvalue(1 + int(_NOISY_ROWS * len(shares))).values)
                self.shares[op] = max(self.shares[op], share)
        return result


def _are_weights_of_an_average(vectors: Vectors) -> bool:
    """That finds a softmax however the model spells it. A row that is masked out may be all zeros."""
    some = vectors.take(0, torch.tensor([0, -1]) % vectors.norms.shape[1])
    totals = some.sum(-1)
    return bool(some.min() >= 0 and totals.max() > 0 and ((totals - totals.round().clamp(0, 1)).abs() < 0.01).all())
