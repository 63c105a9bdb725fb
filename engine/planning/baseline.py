"""What got better or worse since an earlier plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from engine.planning.plan import Plan


@dataclass
class Changes:
    better: list[str] = field(default_factory=list)
    worse: list[str] = field(default_factory=list)


def _counts(plan: Plan) -> Counter[str]:
    """Returns counts for which lower is better. Nodes are not matched by name, since editing the model renames them."""
    counts = Counter(
        {"delegates": len(plan.partitions), "ops outside Core ML": plan.summary.ops - plan.summary.ops_in_coreml}
    )
    counts["buffers outside Core ML"] = sum(state.placement == "cpu" for state in plan.state)
    for node in plan.nodes:
        counts.update(
            {f"{f.verdict} by {f.rule}" for f in node.findings if f.verdict in ("cpu", "warn", "not_ane", "float32")}
        )
    return counts


def compare_plans(before: Sequence[Plan], now: Sequence[Plan]) -> Changes:
    """The methods of a program are counted together."""
    old, new = (sum(map(_counts, plans), Counter[str]()) for plans in (before, now))
    changes = Changes()
    for measure in sorted({*old, *new}):
        if old[measure] != new[measure]:
            # Having no delegate at all is the worst case.
            from_or_to_none = measure == "delegates" and 0 in (old[measure], new[measure])
            improved = (new[measure] < old[measure]) != from_or_to_none
            (changes.better if improved else changes.worse).append(f"{measure}: {old[measure]} -> {new[measure]}")
    return changes
