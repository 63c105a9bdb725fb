"""The state of one evaluation."""

from __future__ import annotations

from typing import Any

from engine import limits
from engine.language.expressions.unknowns import show

_CHARACTERS_PER_STEP = 50


class OutOfSteps(Exception):
    """An evaluation went past a limit."""


class Frame:
    """Holds `let` values and loop variables, counts steps, and on request records what was read."""

    __slots__ = ("recorded_values", "rules", "slots", "steps", "subject")

    def __init__(self, subject: Any, record: bool = False, rules: Any = None) -> None:
        """`rules` is the Rulebook, for a condition that asks what the other rules do."""
        self.subject, self.rules = subject, rules
        self.slots: dict[object, Any] = {}
        self.steps = 0
        self.recorded_values: dict[str, list[str]] | None = {} if record else None

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > limits.EVALUATION_STEPS:
            raise OutOfSteps(f"evaluation takes more than {limits.EVALUATION_STEPS:,} steps")

    def charge_for(self, value: Any) -> Any:
        """Charges steps for a value's full size, so that shared references cannot build a huge list cheaply."""
        if isinstance(value, list):
            self.spend(len(value))
            for item in value:
                if type(item) is not str or len(item) >= _CHARACTERS_PER_STEP:
                    self.charge_for(item)
        elif isinstance(value, str):
            if len(value) >= _CHARACTERS_PER_STEP:
                self.spend(len(value) // _CHARACTERS_PER_STEP)
        elif isinstance(value, int) and value.bit_length() > limits.INTEGER_BITS:
            raise OutOfSteps(f"a number has more than {limits.INTEGER_BITS} bits")
        return value

    def record(self, text: str, value: Any) -> None:
        assert self.recorded_values is not None
        shown, values = show(value), self.recorded_values.setdefault(text, [])
        if shown not in values and len(values) < 4:
            values.append(shown)

    def values(self) -> dict[str, str]:
        return {text: ", ".join(values) for text, values in (self.recorded_values or {}).items()}
