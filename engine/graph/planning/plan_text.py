"""A plan as text for a terminal."""

from __future__ import annotations

import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from engine.graph.planning.causes import Cause, Variant, causes
from engine.graph.planning.records import NodePlan, PlanRecord, StatePlan
from engine.graph.planning.weight_summary import describe_weights
from engine.terminal import counted, plain, share, table

_LISTED_NODES = _LISTED_VARIANTS = 3
_WIDTH = 120


def headline(plan: PlanRecord) -> str:
    s = plan.summary
    method = "" if plan.method == "forward" else f"{plan.method}, "
    ops = f"{s.ops_in_coreml:,} of {counted(s.ops, 'op')} ({share(s.ops_in_coreml, s.ops)})"
    flops = f"{share(s.flops_in_coreml, s.flops)} of estimated FLOPs"
    return f"{method}{plan.target}, {plan.precision}: {counted(s.delegates, 'delegate')}; {ops} and {flops} in Core ML"


def describe_plan(
    plan: PlanRecord, brief: bool = False, unfolded: bool = False, neural_engine: Sequence[str] = ()
) -> str:
    """`brief` gives each cause one line. `neural_engine` holds the lines of the prediction, if there is one."""
    head = [headline(plan), *_describe_headroom(plan), *_describe_accuracy(plan)]
    head += describe_weights(plan.weights, unfolded)
    found = causes(plan)
    folded = [cause for cause in found if cause.routine and not unfolded]
    listed = [cause for cause in found if cause not in folded]
    if brief:
        # A single repair takes one line either way, and its own says more.
        listed, folded = (found, []) if len(folded) == 1 else (listed, folded)
        rows = [row for cause in listed for row in _cause_rows(plan, cause, unfolded)]
        body = [table(rows, "  ")] * bool(rows) + [f"  {line}" for line in _describe_routine(folded)]
        return plain("\n".join([*head, *body, *neural_engine, *plan.notes]))
    blocks = [_describe_cause(plan, cause, unfolded) for cause in listed] + _describe_routine(folded)
    blocks += [describe_state(*each) for each in alike_states(plan.state)]
    return plain("\n\n".join(["\n".join([*head, *neural_engine]), *blocks, *plan.notes]))


def _describe_headroom(plan: PlanRecord) -> list[str]:
    found = [partition.float16_room for partition in plan.partitions if partition.float16_room]
    if not (tightest := min(found, key=lambda each: each.times, default=None)):
        return []
    node = next((node for node in plan.nodes if node.name == tightest.node), None)
    where = f", in {node.name}" + f" of {node.module}" * bool(node.module) if node else ""
    for_inputs = [each.input_times for each in found if each.input_times is not None]
    subject, times = ("inputs at least", min(for_inputs)) if for_inputs else ("values", tightest.times)
    written = f"{math.floor(times):,}" if times >= 10 else f"{math.floor(10 * times) / 10:g}"
    left = f"headroom for {subject} {written} times as large" if min(times, tightest.times) >= 1 else "no headroom"
    return [f"float16: {left}; the tightest value peaks at {tightest.peak:,.5g} of {tightest.limit:,.0f}{where}"]


def _describe_accuracy(plan: PlanRecord) -> list[str]:
    found = [partition.float16_accuracy for partition in plan.partitions if partition.float16_accuracy]
    if not (worst := min(found, key=lambda each: each.neural_engine_snr_db, default=None)):
        return []
    with_sums = f"{worst.neural_engine_snr_db:.0f} dB with the Neural Engine's sums"
    return [f"float16: {worst.snr_db:.0f} dB, and {with_sums} (a simulation, without its activation tables)"]


def _describe_routine(folded: list[Cause]) -> list[str]:
    rules = ", ".join(dict.fromkeys(cause.rule for cause in folded))
    return [f"routine repairs of {counted(_count_nodes(folded), 'op')}: {rules}"] * bool(folded)


def _count_nodes(found: Sequence[Cause | Variant]) -> int:
    return len({name for cause in found for name in cause.nodes})


def _nodes_of(plan: PlanRecord, part: Cause | Variant) -> list[NodePlan]:
    names = set(part.nodes)
    return [node for node in plan.nodes if node.name in names]


def _is_rescale(cause: Cause, nodes: list[NodePlan]) -> bool:
    """Whether one scale touches these nodes together."""
    is_repair = cause.verdict == "repair" and len(nodes) > 1
    return is_repair and any(f.rescales for f in nodes[0].findings if f.rule == cause.rule)


def _listed_variants(cause: Cause, unfolded: bool) -> tuple[list[Variant], list[Variant]]:
    """Returns those to show, and the rest. One alone is not worth leaving out."""
    count = len(cause.variants) if unfolded or len(cause.variants) == _LISTED_VARIANTS + 1 else _LISTED_VARIANTS
    return cause.variants[:count], cause.variants[count:]


def _cause_rows(plan: PlanRecord, cause: Cause, unfolded: bool) -> list[list[str]]:
    (listed, rest), rows = _listed_variants(cause, unfolded), []
    for variant in listed:
        nodes, reason = _nodes_of(plan, variant), variant.reason
        if _is_rescale(cause, nodes):
            # An op is written as namespace.name.overload.
            kinds = Counter(node.op.split(".")[:2][-1] for node in nodes)
            reason += f" ({', '.join(f'{count:,} {kind}' for kind, count in kinds.items())})"
        rows.append([counted(len(nodes), "op"), reason])
    rows += [[counted(_count_nodes(rest), "op"), f"for {len(rest)} other reasons, which --all lists"]] * bool(rest)
    return [[cause.verdict, cause.rule, *row] for row in rows]


def _describe_cause(plan: PlanRecord, cause: Cause, unfolded: bool) -> str:
    nodes = _nodes_of(plan, cause)
    grades = [e.grade for node in nodes for f in node.findings if f.rule == cause.rule for e in f.evidence]
    saving = f"; without it, {cause.delegates_saved} fewer of the delegates" if cause.delegates_saved else ""
    lines = [f"{cause.verdict}: {cause.rule}{f' [{grades[0]}]' if grades else ''}, {counted(len(nodes), 'op')}{saving}"]
    limit, (listed, rest) = None if unfolded else _LISTED_NODES, _listed_variants(cause, unfolded)
    for variant in listed:
        nodes = _nodes_of(plan, variant)
        lines.append(f"  {variant.reason}")
        if _is_rescale(cause, nodes):
            lines += _describe_rescale(variant, nodes)
        else:
            lines.append(_list_nodes(nodes[:limit]))
            lines += [f"    and {left:,} more"] if (left := len(nodes) - len(nodes[:limit])) else []
    lines += [f"  and {counted(_count_nodes(rest), 'op')} for {len(rest)} other reasons"] * bool(rest)
    return "\n".join(lines + [f"  help: {text}" for text in dict.fromkeys(each.help for each in listed) if text])


def _list_nodes(nodes: list[NodePlan]) -> str:
    return table([[node.name, node.source or node.module] for node in nodes], "    ")


def _describe_rescale(variant: Variant, nodes: list[NodePlan]) -> list[str]:
    """Gives the peak that called for a scale, and then every op that it touches, by source line."""
    lines = [_list_nodes([node for node in nodes if node.name == variant.node])]
    lines.append(f"    the {len(nodes):,} ops with this scale:")
    by_line = defaultdict(list)
    for node in nodes:
        by_line[node.source or node.module].append(node.name)
    for place, names in by_line.items():
        text = f"{place}: " * bool(place) + ", ".join(names)
        lines += textwrap.wrap(text, _WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 8, break_long_words=False)
    return lines


def alike_states(states: list[StatePlan]) -> list[tuple[StatePlan, int]]:
    """Returns one of the buffers with the same placement and reason, such as all layers' caches, and how many more."""
    groups: dict[object, list[StatePlan]] = {}
    for state in states:
        uses = [(use.op, use.role, use.placement) for use in state.uses if state.placement == "cpu"]
        # A rule's reason may name the buffer, so the rule stands for it.
        cause = tuple((f.rule, f.case) for f in state.findings if f.verdict == "cpu") or state.reason
        groups.setdefault((state.partition, cause, *uses), []).append(state)
    return [(group[0], len(group) - 1) for group in groups.values()]


def describe_state(state: StatePlan, alike: int = 0) -> str:
    name = state.name + f", like {counted(alike, 'other buffer')}," * bool(alike)
    if state.placement == "coreml":
        return f"state: {name} is Core ML state of delegate {state.partition}"
    places = [f"delegate {use.partition}" if use.placement == "coreml" else "CPU" for use in state.uses]
    rows = [[use.node, use.role, place] for use, place in zip(state.uses, places, strict=True)]
    return "\n".join([f"state: {name} stays in the program: {state.reason}", *([table(rows, "    ")] if rows else [])])


def compare_targets(plans: Mapping[str, PlanRecord], unfolded: bool = False, more: Sequence[list[str]] = ()) -> str:
    """Plans of one model side by side. Each row of `more` has a label, and then a cell for each plan."""
    summaries = [plan.summary for plan in plans.values()]
    rows = [
        ["", *plans],
        ["delegates", *(str(s.delegates) for s in summaries)],
        ["ops in Core ML", *(f"{s.ops_in_coreml} of {s.ops}" for s in summaries)],
        ["estimated FLOPs in Core ML", *(share(s.flops_in_coreml, s.flops) for s in summaries)],
        ["buffers as Core ML state", *(str(sum(s.placement == "coreml" for s in p.state)) for p in plans.values())],
        *more,
    ]
    by_label: dict[str, dict[str, list[Cause]]] = defaultdict(lambda: {name: [] for name in plans})
    found = [(name, cause) for name, plan in plans.items() for cause in causes(plan)]
    for name, cause in sorted(found, key=lambda pair: pair[1].routine):
        label = "routine repairs" if cause.routine and not unfolded else f"{cause.verdict}: {cause.rule}"
        by_label[label][name].append(cause)
    for label, columns in by_label.items():
        rows.append([label, *(counted(_count_nodes(each), "op") if each else "-" for each in columns.values())])
    return plain(table(rows))
