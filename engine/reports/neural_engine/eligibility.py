"""Which ops of a converted program could run on the Neural Engine, and which are expected to. Plain data."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass, field
from typing import Any, Literal

from engine.graph.planning.records import Finding
from engine.language.rules.format import Backend, Chip, ChipRange, Microseconds, Os, OsRange

Status = Literal["eligible", "not eligible", "no evidence"]
STATUSES: tuple[Status, ...] = ("eligible", "not eligible", "no evidence")
# "cpu" is anywhere but the Neural Engine: the GPU is not modelled.
Processor = Literal["ane", "cpu"]
PREDICTION = "A prediction from published evidence, not a measurement. Devices and times are estimates."


def share_of_work(ops: list[tuple[int, bool]]) -> float:
    """Takes each op's FLOPs, and whether it counts. If all only move data, it is the share of the ops."""
    if total := sum(flops for flops, _ in ops):
        return sum(flops for flops, counts in ops if counts) / total
    return sum(counts for _, counts in ops) / (len(ops) or 1)


@dataclass
class MeasuredOp:
    """What a device's own report says of an op."""

    supported: bool
    device: Literal["ane", "cpu", "gpu"]
    # Core ML's message on why the Neural Engine does not support the op.
    refusal: str | None = None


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
    # Where Core ML is expected to run it. None in a plan that was saved without estimates.
    device: Processor | None = None
    measured: MeasuredOp | None = None

    @property
    def exclusions(self) -> list[Finding]:
        """The findings that keep it off the Neural Engine. A warning does so only if there is no other evidence."""
        if self.status == "not eligible":
            return [finding for finding in self.findings if finding.verdict == "not_ane"]
        return self.findings if self.status == "no evidence" else []


@dataclass(frozen=True)
class Claim:
    """A finding, with the ranges of chips and OS versions that it applies to."""

    finding: Finding
    chip: ChipRange | None = None
    os: OsRange | None = None
    overrules: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Work:
    flops: int
    microseconds: dict[Backend, Microseconds]


@dataclass(frozen=True)
class OpBasis:
    """The data needed to predict an op for another device without the MIL program."""

    name: str
    # The ops whose results it reads.
    reads: list[str]
    microseconds: dict[Backend, Microseconds]
    # Its first result's sizes, with -1 for a dynamic one.
    shape: list[int]
    # A condition that matches ops of this type with the same operands and attributes.
    condition: str
    # Empty if the op's findings apply to every device, and it has no warning beside a `not_ane` finding.
    claims: list[Claim]
    # The rules that object to it only because the model's sizes are dynamic.
    objections_to_sizes: list[str] = field(default_factory=list)
    # With a range of sizes, whose default is its smallest: the op's work at the example's sizes, if those are known.
    at_example: Work | None = None


@dataclass(frozen=True)
class Charges:
    """Overheads in microseconds: for each sequence of ops on a backend, for a switch, and for ending on a backend."""

    launch: dict[Backend, Microseconds]
    switch: Microseconds
    finish: dict[Backend, Microseconds]


@dataclass(frozen=True)
class Basis:
    ios: int
    charges: Charges
    # In file order, including the input and output casts.
    ops: list[OpBasis]
    has_size_ranges: bool = False


@dataclass
class Blocker:
    """Ineligible ops with one cause: those of one source line or, where lines are not known, of one type."""

    method: str
    delegate: int
    rules: list[str]
    # The type, name and node of the slowest of these ops.
    op: str
    name: str
    node: str | None
    source: str | None
    names: list[str]
    # The estimated time that they would add to the delegate if all its other ops were eligible.
    microseconds: float


@dataclass
class DelegateEligibility:
    method: str
    delegate: int
    target: str
    ops: list[MilOpPlan]
    # Casts of inputs and outputs, which nearly every model has.
    edge_casts: list[MilOpPlan]
    # The fewest switches between eligible and ineligible ops in any valid execution order.
    hand_overs: int
    compute_units: str | None = None
    blockers: list[Blocker] = field(default_factory=list)
    basis: Basis | None = None

    @property
    def is_consistent(self) -> bool:
        """Whether the basis, if there is one, lists exactly these ops and gives each a CPU time."""
        names = sorted(op.name for op in self.ops + self.edge_casts)
        return self.basis is None or names == sorted(op.name for op in self.basis.ops if set(op.microseconds) - {"ane"})

    @property
    def expected_hand_overs(self) -> int:
        """The switches to or from the Neural Engine between its ops' estimated devices, or else the fewest possible."""
        switches = sum(before.device != after.device for before, after in itertools.pairwise(self.ops))
        return switches if self.basis else self.hand_overs

    @property
    def bars_neural_engine(self) -> bool:
        return self.compute_units in ("cpu_only", "cpu_and_gpu")

    @property
    def shared_exclusions(self) -> list[Finding]:
        """The findings that keep all its ops off the Neural Engine for one reason, such as the model's size."""
        reasons = [{(finding.rule, finding.reason) for finding in op.exclusions} for op in self.ops]
        first = self.ops[0].exclusions if self.ops else []
        return [finding for finding in first if all((finding.rule, finding.reason) in own for own in reasons)]


@dataclass
class Eligibility:
    delegates: list[DelegateEligibility]
    # The device that the prediction is for. None means the oldest chips, or any OS.
    chip: Chip | None = None
    os: Os | None = None
    # The share of the model's FLOPs outside all delegates. None if the plan is not known.
    share_outside: float | None = None

    @property
    def ops(self) -> list[MilOpPlan]:
        return [op for delegate in self.delegates for op in delegate.ops]

    @property
    def device_name(self) -> str:
        return (f"an {self.chip}" if self.chip else "the oldest chips") + f" with OS {self.os}" * bool(self.os)

    @property
    def may_use_gpu(self) -> bool:
        """Whether Core ML is free to choose between the GPU and the Neural Engine."""
        return any(delegate.compute_units == "all" for delegate in self.delegates)

    def by_method(self) -> dict[str, Eligibility]:
        return {
            method: Eligibility([each for each in self.delegates if each.method == method], self.chip, self.os)
            for method in dict.fromkeys(delegate.method for delegate in self.delegates)
        }

    @property
    def is_estimated(self) -> bool:
        return all(delegate.basis for delegate in self.delegates)

    @property
    def estimated_share(self) -> float | None:
        """The share of the FLOPs in Core ML that is expected to run on the Neural Engine, from 0 to 1."""
        return share_of_work([(op.flops, op.device == "ane") for op in self.ops]) if self.is_estimated else None

    @property
    def costliest(self) -> list[Blocker]:
        blockers = [blocker for delegate in self.delegates for blocker in delegate.blockers]
        return sorted(blockers, key=lambda blocker: -blocker.microseconds)

    def summary(self) -> dict[str, Any]:
        by_status = {status: [op for op in self.ops if op.status == status] for status in STATUSES}
        return {
            "ops": {status: len(ops) for status, ops in by_status.items()},
            "flops": {status: sum(op.flops for op in ops) for status, ops in by_status.items()},
            "hand_overs": sum(delegate.hand_overs for delegate in self.delegates),
            "expected_hand_overs": sum(delegate.expected_hand_overs for delegate in self.delegates),
            "edge_casts": sum(len(delegate.edge_casts) for delegate in self.delegates),
            "estimated_share": self.estimated_share,
            "share_outside_coreml": self.share_outside,
        }

    def to_dict(self) -> dict[str, Any]:
        delegates = [dataclasses.asdict(dataclasses.replace(delegate, basis=None)) for delegate in self.delegates]
        return {
            "format": 1,
            "note": PREDICTION,
            "chip": self.chip,
            "os": self.os,
            "summary": self.summary(),
            "costliest": [dataclasses.asdict(blocker) for blocker in self.costliest],
            "delegates": [{k: v for k, v in each.items() if k not in ("basis", "blockers")} for each in delegates],
        }
