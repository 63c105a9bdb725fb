"""Which ops of a converted program could run on the Neural Engine, by the rules of scope mil. Plain data."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from engine.planning.records import Finding

Status = Literal["eligible", "not eligible", "no evidence"]
STATUSES: tuple[Status, ...] = ("eligible", "not eligible", "no evidence")
PREDICTION = (
    "A prediction of eligibility from published evidence, not a measurement. Core ML may still choose another device."
)


@dataclass
class MilOpPlan:
    name: str
    op: str
    status: Status
    flops: int
    findings: list[Finding]
    # Where the model is known: the node that it came from, and that node's line.
    node: str | None = None
    source: str | None = None


@dataclass
class DelegateEligibility:
    method: str
    delegate: int
    target: str
    ops: list[MilOpPlan]
    # Casts of inputs and outputs, which nearly every model has.
    edge_casts: list[MilOpPlan]
    # The fewest changes between eligible and ineligible ops that any order of running allows.
    hand_overs: int


@dataclass
class Eligibility:
    delegates: list[DelegateEligibility]

    @property
    def ops(self) -> list[MilOpPlan]:
        return [op for delegate in self.delegates for op in delegate.ops]

    def summary(self) -> dict[str, Any]:
        by_status = {status: [op for op in self.ops if op.status == status] for status in STATUSES}
        return {
            "ops": {status: len(ops) for status, ops in by_status.items()},
            "flops": {status: sum(op.flops for op in ops) for status, ops in by_status.items()},
            "hand_overs": sum(delegate.hand_overs for delegate in self.delegates),
            "edge_casts": sum(len(delegate.edge_casts) for delegate in self.delegates),
        }

    def to_dict(self) -> dict[str, Any]:
        return {"format": 1, "note": PREDICTION, "summary": self.summary(), **dataclasses.asdict(self)}
