"""How far a result may be from eager's, when nothing is known of the model that made it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from engine.errors import EngineError
from engine.verification.measures import Scales, as_rows, distance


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

    def __post_init__(self) -> None:
        for name, value in (("atol", self.atol), ("rtol", self.rtol)):
            if value is not None and not (isinstance(value, int | float) and value >= 0):
                raise EngineError(f"{name} is a number of at least 0, not {value!r}")

    @property
    def explicit(self) -> bool:
        return self.atol is not None or self.rtol is not None

    def compare(self, got: Any, want: Any) -> Difference:
        """Two values by themselves. Integers and bools must be equal."""
        if decided := plain_difference(got, want):
            return decided
        pair = Pair(got, want, self)
        return pair.within(pair.asked if self.explicit else pair.tolerable)


def plain_difference(got: Any, want: Any) -> Difference | None:
    """The answer, where it needs no tolerance."""
    if not all(isinstance(value, Tensor | int | float) for value in (got, want)):
        same = type(got) is type(want) and got == want
        return Difference(same, 0.0, 0.0, "" if same else f"{got!r:.60} where eager has {want!r:.60}")
    got, want = torch.as_tensor(got), torch.as_tensor(want)
    if got.shape != want.shape:
        return Difference(False, None, 0.0, f"shape {list(got.shape)} where eager has {list(want.shape)}")
    equal = not got.numel() or (got.dtype == want.dtype and torch.equal(got, want))
    return Difference(True, 0.0, 0.0) if equal else None


class Pair:
    """A result beside eager's, of the same shape. Each bound is for every element, as rows."""

    def __init__(self, got: Any, want: Any, tolerance: Tolerance) -> None:
        self.got, self.want, self.tolerance = torch.as_tensor(got), torch.as_tensor(want), tolerance
        self.discrete = not (self.want.is_floating_point() or self.want.is_complex())
        self.error, self.scales = distance(self.got, self.want), Scales(self.want)
        # Eager itself is no more precise than its dtype.
        self._half = tolerance.precision == "fp16" or self.want.element_size() <= 2

    @cached_property
    def asked(self) -> Tensor:
        return self._for_floats((self.tolerance.atol or 0) + (self.tolerance.rtol or 0) * self.scales.size)

    @cached_property
    def storage(self) -> Tensor:
        """A few steps of the number format, at the element's own size."""
        share = 2**-6 if self.want.dtype == torch.bfloat16 else 2**-9 if self._half else 2**-20
        return self._for_floats(share * self.scales.size + (2**-22 if self._half else 1e-7))

    @cached_property
    def negligible(self) -> Tensor:
        """An error that needs no explanation."""
        quiet, unit = self.scales.typical(0.1), min(float(self.scales.size.max()), 1)
        if self._half:
            return self._for_floats(self.storage + 1e-2 * quiet + 2e-6 * unit)
        return self._for_floats(self.storage + 1e-4 * self.scales.signal + 4e-4 * quiet + 1e-6 * unit)

    @cached_property
    def tolerable(self) -> Tensor:
        """An error that is accepted once it is known to come from the number format."""
        around = torch.maximum(self.scales.signal, self.scales.typical(0.5))
        return self._for_floats(self.negligible + (5e-2 * around + 2e-5 if self._half else 1e-4 * around))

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
        problem = f"{found:.7g} where eager has {wanted:.7g}"
        return Difference(False, error if math.isfinite(error) else None, limit, problem, snr)

    def _for_floats(self, bound: Tensor) -> Tensor:
        return torch.zeros_like(self.error) if self.discrete else bound


def misfit(got: Any, want: Any, tolerance: Tolerance) -> float:
    """How many times larger the error is than a negligible one, so that errors can be ranked."""
    if isinstance(got, Tensor) and got.numel() == 1 and torch.as_tensor(want).dim() == 0:
        got = got.reshape(())
    if decided := plain_difference(got, want):
        return 0.0 if decided.passed else math.inf
    pair = Pair(got, want, tolerance)
    if pair.discrete:
        differing = float((pair.error > 0).double().mean())
        return 2 + 1000 * differing if differing else 0.0
    return float((pair.error / (pair.asked if tolerance.explicit else pair.negligible).clamp(min=1e-30)).max())
