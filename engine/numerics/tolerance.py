"""Elementwise errors, and the tolerances that do not depend on the program."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from engine.errors import EngineError
from engine.numerics import thresholds
from engine.numerics.statistics import Scales, as_rows, distance


@dataclass(frozen=True)
class Difference:
    passed: bool
    # The largest error, and what was allowed there. None if it is no finite number.
    error: float | None
    allowed: float
    problem: str = ""
    snr_db: float | None = None
    # Elements that differ only because eager is within rounding of a threshold or a tie.
    near_ties: int = 0


@dataclass(frozen=True)
class Tolerance:
    """With `atol` or `rtol`, a float may be off by atol + rtol * |eager|."""

    precision: str
    atol: float | None = None
    rtol: float | None = None
    # The name that messages use for the source of the expected values.
    reference: str = "eager"

    def __post_init__(self) -> None:
        for name, value in (("atol", self.atol), ("rtol", self.rtol)):
            if value is not None and not (isinstance(value, int | float) and value >= 0):
                raise EngineError(f"{name} is a number of at least 0, not {value!r}")

    @property
    def explicit(self) -> bool:
        return self.atol is not None or self.rtol is not None

    def compare(self, got: Any, want: Any) -> Difference:
        """Compares two values without perturbed runs. Integers and bools must be equal."""
        if decided := plain_difference(got, want, self.reference):
            return decided
        pair = ElementErrors(got, want, self)
        return pair.within(pair.asked if self.explicit else pair.tolerable)


def plain_difference(got: Any, want: Any, reference: str) -> Difference | None:
    """Decides the cases that need no tolerance, such as equal values or different shapes. Otherwise returns None."""
    if not all(isinstance(value, Tensor | int | float) for value in (got, want)):
        same = type(got) is type(want) and got == want
        return Difference(same, 0.0, 0.0, "" if same else f"{got!r:.60} where {reference} has {want!r:.60}")
    got, want = torch.as_tensor(got), torch.as_tensor(want)
    if got.shape != want.shape:
        return Difference(False, None, 0.0, f"shape {list(got.shape)} where {reference} has {list(want.shape)}")
    equal = not got.numel() or (got.dtype == want.dtype and torch.equal(got, want))
    return Difference(True, 0.0, 0.0) if equal else None


class ElementErrors:
    """A result and its reference, of the same shape. The error and each limit are per element, as rows."""

    def __init__(self, got: Any, want: Any, tolerance: Tolerance, scales: Scales | None = None) -> None:
        """`scales` are those of `want`, if they have been computed already."""
        self.got, self.want, self.tolerance = torch.as_tensor(got), torch.as_tensor(want), tolerance
        self.discrete = not (self.want.is_floating_point() or self.want.is_complex())
        self.error, self.scales = distance(self.got, self.want), scales or Scales(self.want)
        # Eager itself is no more precise than its dtype.
        is_narrow = tolerance.precision == "fp16" or self.want.element_size() <= 2
        self._limits = thresholds.LIMITS_16_BITS if is_narrow else thresholds.LIMITS_32_BITS

    @cached_property
    def asked(self) -> Tensor:
        return self._for_floats((self.tolerance.atol or 0) + (self.tolerance.rtol or 0) * self.scales.size)

    @cached_property
    def storage(self) -> Tensor:
        """A few steps of the number format, at the element's own size."""
        share = thresholds.BFLOAT16_STORAGE if self.want.dtype == torch.bfloat16 else self._limits.storage
        return self._for_floats(share * self.scales.size + self._limits.storage_floor)

    @cached_property
    def negligible(self) -> Tensor:
        """The error that is always accepted."""
        limits, scales = self._limits, self.scales
        nearby = limits.quiet * scales.typical(0.1) + limits.unit * min(float(scales.size.max()), 1)
        return self._for_floats(self.storage + limits.signal * scales.signal + nearby)

    @cached_property
    def tolerable(self) -> Tensor:
        """An error that is accepted once it is known to come from the number format."""
        nearby = torch.maximum(self.scales.signal, self.scales.typical(0.5))
        return self._for_floats(self.negligible + self._limits.rounding * nearby + self._limits.rounding_floor)

    def within(self, allowed: Tensor) -> Difference:
        decibels = math.inf if self.discrete else self.scales.decibels(self.error)
        snr = round(decibels, 1) if math.isfinite(decibels) else None
        passed = bool((self.error <= allowed).all())
        worst = int((self.error if passed else self.error - allowed).argmax())
        error, limit = float(self.error.flatten()[worst]), float(allowed.flatten()[worst])
        if passed:
            return Difference(True, error, limit, "", snr)
        got = self.got.to(self.want.dtype) if self.want.is_complex() else self.got
        found, wanted = (float(as_rows(tensor).flatten()[worst]) for tensor in (got, self.want))
        problem = f"{found:.7g} where {self.tolerance.reference} has {wanted:.7g}"
        return Difference(False, error if math.isfinite(error) else None, limit, problem, snr)

    def _for_floats(self, bound: Tensor) -> Tensor:
        return torch.zeros_like(self.error) if self.discrete else bound


def relative_error(got: Any, want: Any, tolerance: Tolerance) -> float:
    """How many times larger the error is than a negligible one, so that errors can be ranked."""
    if isinstance(got, Tensor) and got.numel() == 1 and torch.as_tensor(want).dim() == 0:
        got = got.reshape(())
    if decided := plain_difference(got, want, tolerance.reference):
        return 0.0 if decided.passed else math.inf
    pair = ElementErrors(got, want, tolerance)
    if pair.discrete:
        differing = float((pair.error > 0).double().mean())
        return 2 + 1000 * differing if differing else 0.0
    return float((pair.error / (pair.asked if tolerance.explicit else pair.negligible).clamp(min=1e-30)).max())
