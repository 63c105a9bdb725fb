"""The limits that `engine check` holds a plan to."""

from __future__ import annotations

from collections.abc import Collection

from engine.planning.causes import causes
from engine.planning.plan import Plan


def failed_gates(plan: Plan, verdicts: Collection[str], max_delegates: int | None) -> list[str]:
    problems = [
        f"{plan.target}: {cause.verdict} by {cause.rule}" for cause in causes(plan) if cause.verdict in verdicts
    ]
    if max_delegates is not None and len(plan.partitions) > max_delegates:
        problems.append(f"{plan.target}: {len(plan.partitions)} delegates, more than {max_delegates}")
    return problems
