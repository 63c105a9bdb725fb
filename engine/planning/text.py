"""A plan as text for a terminal."""

from __future__ import annotations

from collections.abc import Mapping

from engine.planning.causes import Cause, causes
from engine.planning.records import PlanRecord, StatePlan
from engine.text import counted, plain, share, table

_LISTED_NODES = 3


def headline(plan: PlanRecord) -> str:
    s = plan.summary
    method = "" if plan.method == "forward" else f"{plan.method}, "
    ops = f"{s.ops_in_coreml:,} of {counted(s.ops, 'op')} ({share(s.ops_in_coreml, s.ops)})"
    flops = f"{share(s.flops_in_coreml, s.flops)} of estimated FLOPs"
    return f"{method}{plan.target}, {plan.precision}: {counted(s.delegates, 'delegate')}; {ops} and {flops} in Core ML"


def describe_plan(plan: PlanRecord, brief: bool = False) -> str:
    found = causes(plan)
    if brief:
        rows = [[c.verdict, c.rule, counted(len(c.nodes), "op"), c.reason] for c in found]
        return plain("\n".join([headline(plan), *([table(rows, "  ")] if rows else []), *plan.notes]))
    blocks = [headline(plan), *(_describe_cause(plan, cause) for cause in found), *_describe_states(plan.state)]
    return plain("\n\n".join(blocks + plan.notes))


def _describe_cause(plan: PlanRecord, cause: Cause) -> str:
    shown = [node for node in plan.nodes if node.name in cause.nodes[:_LISTED_NODES]]
    grades = [e.grade for node in shown for f in node.findings if f.rule == cause.rule for e in f.evidence]
    saving = f"; without it, {cause.delegates_saved} fewer of the delegates" if cause.delegates_saved else ""
    lines = [
        f"{cause.verdict}: {cause.rule}{f' [{grades[0]}]' if grades else ''}, {counted(len(cause.nodes), 'op')}{saving}"
    ]
    lines += [f"  {cause.reason}", table([[node.name, node.source or node.module] for node in shown], "    ")]
    if len(cause.nodes) > len(shown):
        lines.append(f"    and {len(cause.nodes) - len(shown):,} more")
    return "\n".join(lines + [f"  help: {cause.help}"] * bool(cause.help))


def _describe_states(states: list[StatePlan]) -> list[str]:
    """Describes buffers with the same placement and reason, such as the caches of all layers, only once."""
    groups: dict[object, list[StatePlan]] = {}
    for state in states:
        uses = [(use.op, use.role, use.placement) for use in state.uses if state.placement == "cpu"]
        groups.setdefault((state.partition, state.reason.replace(state.name, ""), *uses), []).append(state)
    return [describe_state(group[0], len(group) - 1) for group in groups.values()]


def describe_state(state: StatePlan, alike: int = 0) -> str:
    name = state.name + f", like {counted(alike, 'other buffer')}," * bool(alike)
    if state.placement == "coreml":
        return f"state: {name} is Core ML state of delegate {state.partition}"
    places = [f"delegate {use.partition}" if use.placement == "coreml" else "CPU" for use in state.uses]
    rows = [[use.node, use.role, place] for use, place in zip(state.uses, places, strict=True)]
    return "\n".join([f"state: {name} stays in the program: {state.reason}", *([table(rows, "    ")] if rows else [])])


def compare_targets(plans: Mapping[str, PlanRecord]) -> str:
    """Plans of one model side by side."""
    summaries = [plan.summary for plan in plans.values()]
    rows = [
        ["", *plans],
        ["delegates", *(str(s.delegates) for s in summaries)],
        ["ops in Core ML", *(f"{s.ops_in_coreml} of {s.ops}" for s in summaries)],
        ["estimated FLOPs in Core ML", *(share(s.flops_in_coreml, s.flops) for s in summaries)],
        ["buffers as Core ML state", *(str(sum(s.placement == "coreml" for s in p.state)) for p in plans.values())],
    ]
    counts = [{f"{c.verdict}: {c.rule}": len(c.nodes) for c in causes(plan)} for plan in plans.values()]
    for cause in dict.fromkeys(cause for count in counts for cause in count):
        rows.append([cause, *(counted(count[cause], "op") if cause in count else "-" for count in counts)])
    return plain(table(rows))
