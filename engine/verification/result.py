"""The outcome of `engine verify`, as data and as text."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from engine.text import counted, plain, table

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
        return describe_verification(self)


def of_methods(reports: dict[str, Verification]) -> Verification:
    """One report for a program, with each line led by its method if there are several."""
    first = next(iter(reports.values()))
    if len(reports) == 1:
        return first
    whole = Verification(first.precision, sum(report.delegates for report in reports.values()))
    for method, report in reports.items():
        whole.outputs += [dataclasses.replace(output, call=f"{method}: {output.call}") for output in report.outputs]
        for lines in ("faults", "not_checked", "notes"):
            getattr(whole, lines).extend(f"{method}: {line}" for line in getattr(report, lines))
        whole.culprit = whole.culprit or report.culprit
    return whole


def describe_verification(report: Verification) -> str:
    calls = len({output.call for output in report.outputs})
    lines = [
        f"{report.status}: {counted(report.delegates, 'delegate')} at {report.precision}, "
        f"{counted(calls, 'call')} against eager"
    ]
    rows = [
        [
            o.call,
            str(o.output),
            "-" if o.error is None else f"{o.error:.3g}",
            f"{o.allowed:.3g}",
            "ok" if o.passed else f"MISS: {o.problem}",
        ]
        for o in report.outputs
    ]
    lines += [table([["call", "output", "error", "allowed", ""], *rows], "  ")] * bool(rows)
    lines += [f"fault: {fault}" for fault in report.faults] + [f"not checked: {text}" for text in report.not_checked]
    if culprit := report.culprit:
        lines.append(f"culprit: {culprit.cause}" + (f", at {culprit.node} ({culprit.op})" if culprit.node else ""))
        lines += [f"  {mark} {text}" for mark, text in (("-->", culprit.source), (" | ", culprit.code)) if text]
        lines.append(f"  {culprit.detail}")
    return plain("\n".join([*lines, *report.notes, MEANING]))
