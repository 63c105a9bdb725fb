"""The entries of `times`, compiled: what an op of a converted program is estimated to take on each backend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from engine.errors import LimitError, RuleError, first_line
from engine.language.expressions.compiler import Expression
from engine.language.expressions.frame import Frame
from engine.language.expressions.unknowns import Size, truth
from engine.language.patterns.matcher import Matched
from engine.language.rules.format import Backend
from engine.language.rules.rule_file import Time


@dataclass(frozen=True)
class CompiledTime:
    entry: Time
    # None stands for every op.
    ops: frozenset[str] | None
    when: Expression | None
    microseconds: dict[Backend, Expression]


def estimate(times: Sequence[CompiledTime], subject: Any, op: str, flops: int) -> dict[Backend, float]:
    """Estimates an op's times from the last entry that matches, at the example's sizes."""
    frame = Frame(Matched(subject, {"flops": flops}))
    for time in reversed(times):
        try:
            if (time.ops is None or op in time.ops) and (not time.when or truth(time.when(frame)) is True):
                return {backend: _duration(expression(frame)) for backend, expression in time.microseconds.items()}
        except LimitError:
            raise
        except Exception as error:
            if not time.entry.bundled:  # A bundled entry falls back to the more general one before it.
                raise RuleError(time.entry.where(), f"this estimate fails on {op} ({first_line(error)})") from None
    return {"ane": 0, "bnns": 0}


def _duration(value: Any) -> float:
    number = float(value.example if isinstance(value, Size) else value)
    if not 0 <= number <= 1e15:
        raise ValueError(f"{number} is no time")
    return round(number, 6)
