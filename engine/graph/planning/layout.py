"""What the planner decided for a graph. Everything after planning reads this, and nothing changes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine.graph.facts.edges import Partition
from engine.graph.facts.graph import Graph
from engine.graph.facts.nodes import Call
from engine.graph.planning.records import Finding
from engine.graph.planning.state import StateDecision
from engine.language.rules.rulebook import Firing, Rulebook


class Decision(NamedTuple):
    call: Call
    # None outside Core ML.
    partition: int | None
    # The node rules that fired, then the boundary and partition rules that fired if the call is in Core ML.
    firings: list[Firing]
    # Refusals caused by its neighbours, failed trial conversions, and findings made before planning.
    findings: list[Finding]
    # Equal for calls that rules can tell apart only by their context.
    signature: Any
    # Whether it will be decomposed and its pieces are assumed to convert, so that no rule was evaluated.
    trusted: bool

    @property
    def inside(self) -> bool:
        return self.partition is not None


@dataclass(frozen=True)
class Layout:
    graph: Graph
    rulebook: Rulebook
    # By FX node, in the graph's order.
    decisions: Mapping[Any, Decision]
    partitions: list[Partition]
    state: list[StateDecision]
    # Where a partition was cut for its size, or is still too large.
    size_findings: Mapping[Call, list[Finding]]

    def of(self, call: Call) -> Decision:
        return self.decisions[call.fx]
