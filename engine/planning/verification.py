"""The outcome of `engine verify`. Plain data."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

MEANING = (
    "This is the meaning of the converted program, computed by a reference interpreter, not a run on Apple hardware."
)


@dataclass(frozen=True)
class OutputCheck:
    call: str
    output: int
    passed: bool
    # The largest error; None when it is not a finite number or the shapes differ.
    error: float | None
    allowed: float
    problem: str


@dataclass(frozen=True)
class Culprit:
    cause: Literal["converter", "pass", "float16 range", "float16 rounding", "initial state", "outside Core ML"]
    detail: str
    node: str | None = None
    op: str | None = None
    source: str | None = None
    code: str | None = None
    pass_name: str | None = None


@dataclass
class Verification:
    precision: str
    delegates: int
    outputs: list[OutputCheck] = field(default_factory=list)
    # What is known to fail at run time whatever the values.
    faults: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    culprit: Culprit | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def status(self) -> Literal["passed", "failed", "not checked"]:
        if self.faults or not all(output.passed for output in self.outputs):
            return "failed"
        return "not checked" if self.not_checked else "passed"

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        return {"status": self.status, "passed": self.passed, **dataclasses.asdict(self), "meaning": MEANING}

    def __str__(self) -> str:
        from engine.reporting.verification import describe_verification

        return describe_verification(self)
