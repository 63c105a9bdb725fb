"""Records the planner's decisions as a Plan."""

from __future__ import annotations

import functools
import linecache
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from engine.graph.planning.layout import Decision, Layout
from engine.graph.planning.plan import Plan
from engine.graph.planning.records import (
    PLAN_FORMAT,
    Finding,
    NodePlan,
    PartitionPlan,
    Placement,
    QuietRule,
    StatePlan,
    StateUse,
)
from engine.graph.planning.state import StateDecision
from engine.graph.planning.verdicts import finding_of
from engine.language.rules.rulebook import Firing

_TOO_LATE = (
    "its change to the graph was not made: only a call that is in the exported graph can be changed, "
    "and only under to_edge_transform_and_lower"
)
_FRAME = re.compile(r'File "([^"]+)", line (\d+), in [^\n]*(?:\n(?!\s*File ")[ \t]+([^\n]*))?')
_TORCH_FILE = re.compile(
    rf"^{re.escape(os.path.dirname(torch.__file__))}[/\\]|-packages[/\\]torch[/\\]|^<eval_with_key>"
)


def source_of(fx: Any, folder: str | None = None) -> tuple[str | None, str | None]:
    """The model's own line and its text: the innermost frame that is not torch's."""
    return source_line(fx.meta.get("stack_trace") or "", folder or os.getcwd())


@functools.lru_cache(maxsize=4096)
def source_line(stack_trace: str, folder: str) -> tuple[str | None, str | None]:
    frame = next((frame for frame in reversed(_FRAME.findall(stack_trace)) if not _TORCH_FILE.search(frame[0])), None)
    if frame is None:
        return None, None
    file, line, code = frame
    shown = file.rpartition("-packages" + os.sep)[2].removeprefix(folder + os.sep)
    return f"{shown}:{line}", code or linecache.getline(file, int(line)).strip() or None


def passes_of(decisions: Iterable[Decision]) -> tuple[list[str], list[str]]:
    """The MIL passes that the rules on these calls skip, and those that they add."""
    asked = [f.branch.passes for decision in decisions for f in decision.firings if f.applied and f.branch.passes]
    return sorted({name for p in asked for name in p.skip}), list(dict.fromkeys(name for p in asked for name in p.add))


def record_plan(layout: Layout, method: str = "forward") -> Plan:
    graph, folder = layout.graph, os.getcwd()
    findings: dict[int, Finding] = {}

    def finding(firing: Firing) -> Finding:
        return findings.get(id(firing)) or findings.setdefault(id(firing), finding_of(firing))

    nodes = []
    for decision, flops in zip(layout.decisions.values(), _flops(layout), strict=True):
        call, partition = decision.call, decision.partition
        own = _findings_of(decision, finding) if decision.firings or decision.findings else []
        inputs = [producer.label for producer in call.producers]
        place = _placement(partition), partition, call.module_path, *source_of(call.fx, folder)
        nodes.append(NodePlan(call.label, call.target_name, *place, flops, inputs, own, _function(call.fx)))

    for call, own in layout.size_findings.items():
        nodes[call.position].findings += own
    for state in layout.state:
        if holder := graph.writes[state.buffer].made_by or next(iter(state.buffer.readers), None):
            nodes[holder.position].findings += [f for f in state.findings if f.verdict == "warn"]
    taken = {v for d in layout.state if d.partition is not None for v in (d.buffer, graph.writes[d.buffer])}
    partitions = [
        PartitionPlan(
            number,
            [call.label for call in partition.calls],
            [value.name for value in partition.entering if value not in taken],
            [value.name for value in partition.leaving if value not in taken],
            *passes_of(map(layout.of, partition.calls)),
        )
        for number, partition in enumerate(layout.partitions)
    ]
    states = [_record_state(layout, state) for state in layout.state]
    environment = graph.environment
    return Plan(PLAN_FORMAT, f"iOS{environment.ios}", environment.precision, partitions, nodes, method, states)


def _flops(layout: Layout) -> list[int]:
    """Each call's estimate. In a model that only moves data, each call counts as one FLOP."""
    found, by_signature = [], dict[Any, int]()
    for decision in layout.decisions.values():
        call, flops = decision.call, by_signature.get(decision.signature)
        if flops is None:
            layout.graph.context_log = context = dict[Any, None]()
            try:
                flops = layout.rulebook.flops(call, call.target_name, call.result and call.result.numel)
            finally:
                layout.graph.context_log = None
            if not context:  # An estimate that asked about the call's neighbours holds for this call alone.
                by_signature[decision.signature] = flops
        found.append(flops)
    return found if any(found) else [1] * len(found)


def _findings_of(decision: Decision, finding: Callable[[Firing], Finding]) -> list[Finding]:
    own, earlier = [], {found.rule for found in decision.findings}
    for firing in decision.firings:
        needs_replacing = firing.branch.replace and not firing.branch.convert
        if firing.applied and (needs_replacing or firing.rule.rule.spec.widen):
            # The float16 forecast reports any overflow that a bundled rewrite would have prevented.
            is_precaution = firing.branch.precomputes or (firing.rule.rule.bundled and finding(firing).for_float16)
            if decision.inside and firing.rule.rule.id not in earlier and not is_precaution:
                own.append(
                    replace(finding(firing), verdict="warn", reason=f"{firing.rule.rule.spec.summary}, and {_TOO_LATE}")
                )
        # Repairs and Neural Engine advice mean nothing for an op that is not converted.
        elif decision.inside or firing.verdict not in ("repair", "not_ane", "float32"):
            own.append(finding(firing))
    own += decision.findings
    direct = {found.rule for found in own if not found.decomposed_from}
    return [found for found in own if not (found.decomposed_from and found.rule in direct)]


def quiet_rules(layout: Layout, decision: Decision) -> list[QuietRule]:
    """The node rules that were checked for a call in Core ML and did not fire."""
    call, rulebook, fired = decision.call, layout.rulebook, {firing.rule for firing in decision.firings}
    rules = rulebook.rules_for("node", call.target_name) if decision.inside and not decision.trusted else []
    quiet = [rule for rule in rules if rule not in fired and rule.covers_module(call.module_path)]
    found = [QuietRule(rule.rule.id, *rulebook.why_not_fired(rule, call, call.target_name)) for rule in quiet]
    return [rule for rule in found if rule.condition]


def _function(fx: Any) -> str | None:
    called = fx.meta.get("torch_fn")
    return called[1].split(".")[1] if called and "." in called[1] else None


def _placement(partition: int | None) -> Placement:
    return "cpu" if partition is None else "coreml"


def _record_state(layout: Layout, state: StateDecision) -> StatePlan:
    buffer, new_value = state.buffer, layout.graph.writes[state.buffer]
    roles: list[tuple[Any, list[Any]]] = [
        ("reads", buffer.readers),
        ("writes", [new_value.made_by] if new_value.made_by else []),
        ("reads the new value", new_value.readers),
    ]
    uses = [
        StateUse(call.label, call.target_name, role, _placement(home := layout.of(call).partition), home)
        for role, calls in roles
        for call in calls
    ]
    return StatePlan(buffer.name, _placement(state.partition), state.partition, state.reason, uses, state.findings)
