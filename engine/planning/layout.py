"""What the planner decided for a graph. Everything after planning reads this, and nothing changes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine.facts.edges import Partition
from engine.facts.graph import Graph
from engine.facts.nodes import Call
from engine.planning.records import Finding
from engine.planning.state import StateDecision
from engine.rules.rulebook import Firing, Rulebook


class Decision(NamedTuple):
    call: Call
    # None outside Core ML.
    partition: int | None
    # What node rules said, and then what boundary and partition rules said of a call that stays.
    firings: list[Firing]
    # Refusals for what is around it, failed trials, and findings that were made before planning.
    findings: list[Finding]
    # Equal for calls that no rule tells apart without looking around.
    signature: Any
    # Whether it stands for pieces that were taken to convert, and was not judged.
    trusted: bool

    @property
    def inside(self) -> bool:
        return self.partition is not None


@dataclass(frozen=True)
class Layout:
    graph: Graph
    book: Rulebook
    # By FX node, in the graph's order.
    decisions: Mapping[Any, Decision]
    partitions: list[Partition]
    state: list[StateDecision]

    def of(self, call: Call) -> Decision:
        return self.decisions[call.fx]
