"""The state of one evaluation."""

from __future__ import annotations

from typing import Any

from engine import limits
from engine.conditions.values import show

_CHARACTERS_A_STEP = 50


class OutOfSteps(Exception):
    """An evaluation went past a limit."""


class Frame:
    """Holds `let` values and loop variables, counts steps, and on request records what was read."""

    __slots__ = ("rules", "seen", "slots", "steps", "subject")

    def __init__(self, subject: Any, record: bool = False, rules: Any = None) -> None:
        """`rules` is the Rulebook, for a condition that asks what the other rules do."""
        self.subject, self.rules = subject, rules
        self.slots: dict[object, Any] = {}
        self.steps = 0
        self.seen: dict[str, list[str]] | None = {} if record else None

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > limits.EVALUATION_STEPS:
            raise OutOfSteps(f"evaluation takes more than {limits.EVALUATION_STEPS:,} steps")

    def weigh(self, value: Any) -> Any:
        """Charges for all that a value holds, so that sharing cannot build a vast list in a few steps."""
        if isinstance(value, list):
            self.spend(len(value))
            for item in value:
                if type(item) is not str or len(item) >= _CHARACTERS_A_STEP:
                    self.weigh(item)
        elif isinstance(value, str):
            if len(value) >= _CHARACTERS_A_STEP:
                self.spend(len(value) // _CHARACTERS_A_STEP)
        elif isinstance(value, int) and value.bit_length() > limits.INTEGER_BITS:
            raise OutOfSteps(f"a number has more than {limits.INTEGER_BITS} bits")
        return value

    def record(self, text: str, value: Any) -> None:
        assert self.seen is not None
        shown, values = show(value), self.seen.setdefault(text, [])
        if shown not in values and len(values) < 4:
            values.append(shown)

    def values(self) -> dict[str, str]:
        return {text: ", ".join(values) for text, values in (self.seen or {}).items()}
