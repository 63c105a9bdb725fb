"""What got better or worse since an earlier plan."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from engine.graph.planning.plan import Plan


@dataclass
class Changes:
    better: list[str] = field(default_factory=list)
    worse: list[str] = field(default_factory=list)
    # Repairs that have come, or that have gone along with their lines of the model.
    changed: list[str] = field(default_factory=list)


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
    _compare_repairs(before, now, changes)
    return changes


def _compare_repairs(before: Sequence[Plan], now: Sequence[Plan], changes: Changes) -> None:
    """A repair that has gone from a line which the model still has may have left that line wrong."""
    old, new = _repairs(before), _repairs(now)
    lines = {(node.module, node.code) for plan in now for node in plan.nodes}
    for rule in sorted({*old, *new}):
        if gone := old[rule].total() - new[rule].total():
            is_worse = gone > 0 and not lines.isdisjoint(old[rule] - new[rule])
            text = f"repair by {rule}: {old[rule].total()} -> {new[rule].total()}"
            (changes.worse if is_worse else changes.changed).append(text)


def _repairs(plans: Sequence[Plan]) -> dict[str, Counter[tuple[str, str | None]]]:
    """By rule, the repaired nodes of each module and line. A line is known by its text, since its number moves."""
    found = defaultdict[str, Counter[tuple[str, str | None]]](Counter)
    for node in (node for plan in plans for node in plan.nodes):
        for rule in {finding.rule for finding in node.findings if finding.verdict == "repair"}:
            found[rule][node.module, node.code] += 1
    return found
