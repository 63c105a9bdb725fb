"""Tests that a rewrite computes what it replaces, by running both on the model's own values and on generated ones."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.errors import LimitError, first_line
from engine.language.rules.format import Assumptions
from engine.numerics.criterion import Criterion, Run, attempt
from engine.numerics.distributions import AT_LOWERING, ORDINARY, Distribution, Operand, ValueSource
from engine.numerics.notation import abbreviated
from engine.numerics.perturbation import Float16Rounding

# Above this many elements in one tensor, a lowering draws one set of ordinary values, and not three.
_LARGE = 1 << 20
_ENOUGH_ELEMENTS, _MOST_REPEATS = 64, 7
_FORMATS = {"fp16": torch.finfo(torch.float16), "fp32": torch.finfo(torch.float32)}


class CannotRun(Exception):
    """We have no way to compute this, which says nothing of the rewrite."""


@dataclass(frozen=True)
class Rewrite:
    """The two sides, at one choice of any dynamic sizes."""

    operands: list[Operand]
    original: Run
    replacement: Run
    assumes: Assumptions = field(default_factory=Assumptions)
    # The numbers that are written in either side.
    constants: Collection[float] = ()
    # The dtypes that the original computes in.
    dtypes: Collection[torch.dtype] = ()
    # The number of elements in its largest tensor.
    elements: int = 0
    # Whether values decide the size of a tensor, so that large integers would fill the memory.
    is_sized_by_data: bool = False
    # What a lowering would make of the original without the rewrite, if that is not the original itself.
    unrepaired: Run | None = None


@dataclass(frozen=True)
class Mismatch:
    problem: str
    # The kind of values, and the values by the operand's name.
    kind: str
    inputs: dict[str, Tensor] = field(default_factory=dict)
    in_float16: bool = False
    # Whether the rewrite raised, and gave no values at all.
    is_error: bool = False

    @property
    def summary(self) -> str:
        return f"{f'on {self.kind}, ' * bool(self.inputs)}{'in float16, ' * self.in_float16}it gives {self.problem}"

    def __str__(self) -> str:
        shown = ", ".join(f"{name} = {abbreviated(value)}" for name, value in self.inputs.items())
        return f"{self.summary} ({shown})" if shown else self.summary


@dataclass(frozen=True)
class Unvalidated:
    """The two sides were compared on no values, so the rewrite may be right or wrong."""

    why: str


# None stands for a rewrite that was compared, and is right.
Outcome = Mismatch | Unvalidated | None
NO_VALID_INPUTS = Unvalidated("the original runs on none of the values that were tried")


def combined(outcomes: Iterable[Outcome]) -> Outcome:
    """The first mismatch. Without one, the rewrite is right if it was compared at all."""
    result: Outcome = NO_VALID_INPUTS
    for outcome in outcomes:
        if isinstance(outcome, Mismatch):
            return outcome
        if outcome is None or result is NO_VALID_INPUTS:
            result = outcome
    return result


def unvalidated_note(key: str, rule: str, outcome: Unvalidated) -> str:
    return f"The `{key}:` of rule {rule} was applied unchecked, since {outcome.why}."


def fingerprint(value: Any) -> bytes:
    """Equal for tensors or arrays with the same bytes, so that a verdict is not reused for other weights."""
    if torch.is_tensor(value):
        # A tensor of one element counts as contiguous with any stride, but cannot then be viewed as bytes.
        packed = value.detach().resolve_conj().resolve_neg().contiguous()
        value = packed.as_strided([packed.numel()], [1]).view(torch.uint8)
    return hashlib.sha1(np.ascontiguousarray(value).data, usedforsecurity=False).digest()


class EquivalenceValidator:
    def __init__(
        self, precision: str, kinds: Sequence[Distribution] = AT_LOWERING, seed: int = 0, in_float16: bool = False
    ) -> None:
        """With `in_float16`, both sides of a rewrite for fp16 also run in simulated float16."""
        self._limit, self._kinds, self._seed = _FORMATS[precision].max, kinds, seed
        self._in_float16 = in_float16 and precision == "fp16"

    def on_generated(self, variants: Sequence[Rewrite]) -> Outcome:
        """The first variant gets every kind of values, and those at other sizes one kind."""
        generator = torch.Generator().manual_seed(self._seed)

        def outcomes() -> Iterator[Outcome]:
            for position, rewrite in enumerate(variants):
                source = ValueSource(rewrite.operands, rewrite.assumes, rewrite.constants, self._limit, generator)
                for kind in self._kinds_for(rewrite) if position == 0 and rewrite.operands else self._kinds[:1]:
                    in_float16 = self._in_float16 and not (kind.is_large and rewrite.assumes.steps_fit)
                    yield self._on_first_valid(rewrite, source.draw(kind), kind.name, in_float16)

        return combined(outcomes())

    def _kinds_for(self, rewrite: Rewrite) -> list[Distribution]:
        left_out = ORDINARY[1:] if rewrite.elements > _LARGE and self._kinds is AT_LOWERING else ()
        kinds = [kind for kind in self._kinds if kind not in left_out]
        kinds = [kind for kind in kinds if not (kind.has_large_integers and rewrite.is_sized_by_data)]
        # One draw of small operands would miss most of the constants.
        elements = max(math.prod(operand.shape) for operand in rewrite.operands)
        repeats = min(_ENOUGH_ELEMENTS // max(elements, 1), _MOST_REPEATS)
        return kinds + [kind for kind in kinds if kind.has_constants] * repeats

    def on_values(self, rewrite: Rewrite, values: list[Any], name: str) -> Outcome:
        """Real values are judged whether or not they meet what the rule assumes of its inputs."""
        # Adding 0 turns -0 into 0. Core ML does not promise to keep the sign of a zero.
        values = [value + 0 if value.is_floating_point() else value for value in values]
        return self._on_first_valid(rewrite, [values], name, in_float16=False)

    def _on_first_valid(
        self, rewrite: Rewrite, candidates: Iterable[list[Any]], kind: str, in_float16: bool
    ) -> Outcome:
        for values in candidates:
            if (own := attempt(rewrite.original, values)) is None:
                continue
            inputs = {operand.name: value for operand, value in zip(rewrite.operands, values, strict=True)}
            try:
                got = rewrite.replacement(values, None)
            except CannotRun as error:
                return Unvalidated(str(error))
            except LimitError:
                raise
            except Exception as error:
                return Mismatch(f"an error ({first_line(error, 160)})", kind, inputs, is_error=True)
            if problem := self._criterion(rewrite, torch.float32).problem(got, own, rewrite.original, values):
                return Mismatch(problem, kind, inputs)
            if in_float16 and (problem := self._float16_problem(rewrite, values)):
                return Mismatch(problem, kind, inputs, in_float16=True)
            return None
        return NO_VALID_INPUTS

    def _float16_problem(self, rewrite: Rewrite, values: list[Any]) -> str | None:
        """The same criterion, where the original's own error is what float16 does to it without the rewrite."""
        rounding = Float16Rounding()
        values = [rounding.stored(value) for value in values]
        got, own = (attempt(run, values, rounding) for run in (rewrite.replacement, rewrite.original))
        if got is None or own is None:
            return None  # Rounding has put an index out of range.
        stock = rewrite.unrepaired and attempt(rewrite.unrepaired, values, rounding)
        if stock and [result.shape for result in stock] == [result.shape for result in own]:
            own = stock
        return self._criterion(rewrite, torch.float16).problem(got, own, rewrite.original, values)

    def _criterion(self, rewrite: Rewrite, arithmetic: torch.dtype) -> Criterion:
        floats = [dtype for dtype in (arithmetic, *rewrite.dtypes) if dtype.is_floating_point]
        return Criterion(
            self._limit,
            max(torch.finfo(dtype).eps for dtype in floats),
            rewrite.assumes.clamps_from,
            rewrite.assumes.rounds_at_peak,
        )
