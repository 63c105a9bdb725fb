"""Says whether a changed rule does harm, without the values and the criterion that `engine test` judges by.

The changed and the unchanged rule are applied to the same generated programs, and run on values that are drawn here.
The change does harm if it crashes, or if an element is far from PyTorch's where the unchanged rule's is close to it.
What a rule assumes is not read, since the unchanged rule's own results show what it gets right.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from engine.authoring.fuzz.search import Search
from engine.numerics.distributions import Operand
from engine.numerics.equivalence import CannotRun, EquivalenceValidator, Rewrite
from engine.numerics.perturbation import Float16Rounding

# For each draw: the scale of its floats, the value that a quarter of one operand gets, and its largest integer.
_DRAWS = [(1.0, None, 2), (1.0, 0.0, 1), (0.02, None, 5), (30.0, None, 3000), (400.0, None, 2**31 - 1)]
_DRAWS += [(1.0, special, 2) for special in (-math.inf, -math.inf, math.inf, -1e4, -6e4)]
# The errors that count as close and as far, as shares of the element's size or of 1. The second pair is for float16.
_LIMITS = {False: (1e-5, 1e-3), True: (5e-3, 0.2)}


class _Recorder(EquivalenceValidator):
    """Runs both sides of each rewrite, and judges nothing."""

    # PyTorch's results, those of PyTorch in the same arithmetic, and the rewrite's or None for a crash.
    records: ClassVar[dict[Any, tuple[list[Tensor], list[Tensor], list[Tensor] | None]]] = {}

    def __init__(self, precision: str, *_: Any, **__: Any) -> None:
        self._is_float16 = precision == "fp16"

    def on_generated(self, variants: Sequence[Rewrite]) -> None:
        for rewrite in variants:
            for number, (scale, special, largest) in enumerate(_DRAWS):
                generator, count = torch.Generator().manual_seed(number), len(rewrite.operands)
                largest = min(largest, 5) if rewrite.is_sized_by_data else largest
                values = [
                    _values(operand, scale, special if n == number % count else None, largest, generator)
                    for n, operand in enumerate(rewrite.operands)
                ]
                for in_float16 in (False, True)[: 1 + self._is_float16]:
                    with contextlib.suppress(Exception):  # PyTorch itself may refuse the values.
                        self._record(rewrite, values, number, in_float16)

    def _record(self, rewrite: Rewrite, values: list[Tensor], number: int, in_float16: bool) -> None:
        rounding = Float16Rounding() if in_float16 else None
        values = [rounding(value) for value in values] if rounding else values
        want = rewrite.original(values, None)
        plain = rewrite.original(values, rounding) if rounding else want
        try:
            got = rewrite.replacement(values, rounding)
        except CannotRun:
            return
        except Exception:
            got = None
        key = number, in_float16, *(_reals(each).nan_to_num().sum().item() for each in want)
        self.records[key] = want, plain, got


def _values(operand: Operand, scale: float, special: float | None, largest: int, generator: torch.Generator) -> Tensor:
    if operand.dtype == torch.bool:
        return torch.rand(operand.shape, generator=generator) < 0.5
    if not (operand.dtype.is_floating_point or operand.dtype.is_complex):
        if special is not None and operand.example is not None and list(operand.example.shape) == operand.shape:
            return operand.example.to(operand.dtype)
        most = min(largest, torch.iinfo(operand.dtype).max)
        return torch.randint(0, most + 1, operand.shape, generator=generator).to(operand.dtype)
    values = torch.randn(operand.shape, generator=generator, dtype=operand.dtype) * scale
    return (
        values
        if special is None
        else values.masked_fill(torch.rand(operand.shape, generator=generator) < 0.25, special)
    )


def _reals(value: Tensor) -> Tensor:
    return (torch.view_as_real(value.resolve_conj()) if value.is_complex() else value).double()


def _error(got: Tensor, want: Tensor) -> Tensor:
    """As a share of the element's size or of 1. Float16 tells no values beyond its range apart."""
    got, want = (
        _reals(each).clamp(-65504, 65504) if each.is_floating_point() else _reals(each) for each in (got, want)
    )
    return ((got - want).abs() / want.abs().clamp(min=1)).nan_to_num(math.inf)


def _is_harmed(want: list[Tensor], before: list[Tensor] | None, after: list[Tensor] | None, in_float16: bool) -> bool:
    if before is None or after is None:
        return before is not None
    close, far = _LIMITS[in_float16]
    return any(
        old.shape == wanted.shape
        and (new.shape != wanted.shape or ((_error(old, wanted) < close) & (_error(new, wanted) > far)).any())
        for wanted, old, new in zip(want, before, after, strict=True)
    )


def shows_harm(changed: Search, unchanged: Search) -> bool:
    changed.oracle.validator_class = unchanged.oracle.validator_class = _Recorder
    records = _Recorder.records
    records.clear()
    for program, result, kinds, seed in changed.attempts():
        with_change = dict(records)
        records.clear()
        if (with_change or result.problem) and not unchanged.run(program, kinds, seed).problem:
            # Where the unchanged rule does not fire, the program stays as it is.
            pairs = ((key, records[key][2] if key in records else own[1], own) for key, own in with_change.items())
            if result.problem or any(_is_harmed(own[0], before, own[2], key[1]) for key, before, own in pairs):
                return True
        records.clear()
    return False
