"""The limits that `engine check` enforces on a plan."""

from __future__ import annotations

from collections.abc import Collection

from engine.graph.planning.causes import causes
from engine.graph.planning.plan import Plan


def failed_gates(
    plan: Plan, verdicts: Collection[str], allowed: Collection[str], max_delegates: int | None
) -> list[str]:
    """`allowed` names the rules whose findings pass, along with the nodes that follow theirs out of Core ML."""
    name = plan.target if plan.method == "forward" else f"{plan.method}, {plan.target}"
    failing = (cause for cause in causes(plan) if cause.verdict in verdicts and cause.rule not in allowed)
    problems = [f"{name}: {cause.verdict} by {cause.rule}" for cause in failing]
    if max_delegates is not None and len(plan.partitions) > max_delegates:
        problems.append(f"{name}: {len(plan.partitions)} delegates, more than {max_delegates}")
    return problems
