"""The outcome of replaying checks, as data and as text."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from engine.runtime.execution.native import RUNTIME_DESCRIPTIONS, CoreMLKind
from engine.runtime.verification.result import OutputComparison, output_table
from engine.terminal import counted, plain, table


@dataclass(frozen=True)
class DelegateCheck:
    """One delegate, run alone on the runtime and in the interpreter with the same inputs."""

    method: str
    # Its position among the method's Core ML delegates, as in the plan and in `engine extract`.
    delegate: int
    passed: bool
    # The first call on which the two differ, and how.
    call: str | None = None
    problem: str = ""


@dataclass
class ChecksResult:
    coreml: CoreMLKind
    # How many calls the checks have. Those after the first miss are not made, since their state would be wrong.
    calls: int
    # Whether the file has the digest that the checks were saved with. A few calls do not read every weight.
    same_file: bool = True
    outputs: list[OutputComparison] = field(default_factory=list)
    # The runtime's errors.
    faults: list[str] = field(default_factory=list)
    # The rest is filled in only after a miss.
    delegates: list[DelegateCheck] = field(default_factory=list)
    cause: Literal["delegate", "file", "runtime", "unknown"] | None = None
    detail: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.faults and all(output.passed for output in self.outputs)

    @property
    def status(self) -> Literal["passed", "failed"]:
        return "passed" if self.passed else "failed"

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        meaning = RUNTIME_DESCRIPTIONS[self.coreml]
        return {"status": self.status, "passed": self.passed, **dataclasses.asdict(self), "meaning": meaning}

    def __str__(self) -> str:
        made = len({output.call for output in self.outputs})
        lines = [f"{self.status}: {made} of {counted(self.calls, 'call')} compared with eager's saved results"]
        lines += [output_table(self.outputs)] * bool(self.outputs) + [f"fault: {fault}" for fault in self.faults]
        if self.delegates:
            rows = [
                [plain(each.method), f"delegate {each.delegate}", "ok" if each.passed else f"MISS: {each.problem}"]
                for each in self.delegates
            ]
            lines += ["each delegate alone, against the interpreter on the same inputs:", table(rows, "  ")]
        lines += [f"cause: {self.detail}"] * bool(self.cause)
        return plain("\n".join([*lines, *self.notes, RUNTIME_DESCRIPTIONS[self.coreml]]))
