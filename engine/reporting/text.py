"""A plan as text for a terminal."""

from __future__ import annotations

import re
from collections.abc import Sequence

from engine.planning.causes import Cause, causes
from engine.planning.plan import Plan, StatePlan

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
PLACES = {"coreml": "Core ML", "cpu": "CPU"}
_LISTED_NODES = 3


def plain(text: str) -> str:
    """Names and source lines are users' text, and must not drive the terminal."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def share(part: float, whole: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{int(1000 * part / whole) / 10:g}%" if whole else "0%"


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def headline(plan: Plan) -> str:
    s = plan.summary
    method = "" if plan.method == "forward" else f"{plan.method}, "
    ops = f"{s.ops_in_coreml:,} of {counted(s.ops, 'op')} ({share(s.ops_in_coreml, s.ops)})"
    flops = f"{share(s.flops_in_coreml, s.flops)} of estimated FLOPs"
    return f"{method}{plan.target}, {plan.precision}: {counted(s.delegates, 'delegate')}; {ops} and {flops} in Core ML"


def describe_plan(plan: Plan, brief: bool = False) -> str:
    found = causes(plan)
    if brief:
        rows = [[c.verdict, c.rule, counted(len(c.nodes), "op"), c.reason] for c in found]
        return plain("\n".join([headline(plan), *([table(rows, "  ")] if rows else []), *plan.notes]))
    blocks = [headline(plan), *(_describe_cause(plan, cause) for cause in found), *map(describe_state, plan.state)]
    return plain("\n\n".join(blocks + plan.notes))


def _describe_cause(plan: Plan, cause: Cause) -> str:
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


def describe_state(state: StatePlan) -> str:
    if state.placement == "coreml":
        return f"state: {state.name} is Core ML state of delegate {state.partition}"
    places = [f"delegate {use.partition}" if use.placement == "coreml" else "CPU" for use in state.uses]
    rows = [[use.node, use.role, place] for use, place in zip(state.uses, places, strict=True)]
    return "\n".join(
        [f"state: {state.name} stays in the program: {state.reason}", *([table(rows, "    ")] if rows else [])]
    )


def compare_targets(plans: dict[str, Plan]) -> str:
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
