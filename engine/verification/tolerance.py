"""How far a result may be from eager's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

# By default an element may be off by this share of the output's largest value.
SHARE_OF_LARGEST = {"fp16": 2e-2, "fp32": 1e-4}
_SMALLEST_SCALE = 1e-3


@dataclass(frozen=True)
class Difference:
    passed: bool
    # The largest error, and what was allowed there. None if it is no finite number.
    error: float | None
    allowed: float
    problem: str = ""


@dataclass(frozen=True)
class Tolerance:
    """With `atol` or `rtol`, an element may be off by atol + rtol * |eager|. Integers and bools are always exact."""

    precision: str
    atol: float | None = None
    rtol: float | None = None

    def compare(self, got: Any, want: Any) -> Difference:
        if not isinstance(want, torch.Tensor | int | float):
            return Difference(got == want, 0.0, 0.0, "" if got == want else f"{got!r} where eager has {want!r}")
        got, want = torch.as_tensor(got), torch.as_tensor(want)
        if got.shape != want.shape:
            return Difference(False, None, 0.0, f"shape {list(got.shape)} where eager has {list(want.shape)}")
        if want.is_complex():
            got, want = (torch.view_as_real(t.resolve_conj()) for t in (got.to(want.dtype), want))
        if want.numel() == 0:
            return Difference(True, 0.0, 0.0)
        allowed = self._allowed(want).flatten()
        exact = not want.is_floating_point()
        same = (got == want).flatten() if exact and not got.is_floating_point() else None
        got, want = got.double().flatten(), want.double().flatten()
        same = (got == want) | (got.isnan() & want.isnan()) if same is None else same
        error = torch.where(same, 0, (got - want).abs().nan_to_num(torch.inf, torch.inf).clamp(min=1e-300))
        worst = int((error - allowed).argmax())
        largest, limit = float(error[worst]), float(allowed[worst])
        if largest <= limit:
            return Difference(True, float(error.max()), limit)
        problem = f"{float(got[worst]):.7g} where eager has {float(want[worst]):.7g}"
        return Difference(False, largest if largest < torch.inf else None, limit, problem)

    def _allowed(self, want: torch.Tensor) -> torch.Tensor:
        size = want.double().nan_to_num(0, 0, 0).abs()
        if not want.is_floating_point():
            return torch.zeros_like(size)
        if self.atol is not None or self.rtol is not None:
            return (self.atol or 0) + (self.rtol or 0) * size
        # Eager itself is no more precise than its dtype.
        precision = "fp16" if want.element_size() <= 2 else self.precision
        return torch.full_like(size, SHARE_OF_LARGEST[precision] * max(float(size.max()), _SMALLEST_SCALE))
