"""Writes down what the planner decided as a Plan."""

from __future__ import annotations

import functools
import linecache
import os
import re
from typing import Any

import torch

from engine.facts.nodes import Call
from engine.planning.plan import (
    PLAN_FORMAT,
    Finding,
    NodePlan,
    PartitionPlan,
    Placement,
    Plan,
    QuietRule,
    StatePlan,
    StateUse,
)
from engine.planning.planner import Planner
from engine.planning.state import StateDecision
from engine.planning.verdicts import finding_of
from engine.rules.rulebook import Firing

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in [^\n]*(?:\n(?!\s*File ")[ \t]+([^\n]*))?')
_TORCH_FILE = re.compile(
    rf"^{re.escape(os.path.dirname(torch.__file__))}[/\\]|-packages[/\\]torch[/\\]|^<eval_with_key>"
)


@functools.lru_cache(maxsize=4096)
def _innermost_own_frame(stack_trace: str) -> tuple[str, str, str] | None:
    return next((frame for frame in reversed(_FRAME.findall(stack_trace)) if not _TORCH_FILE.search(frame[0])), None)


def source_of(fx: Any, folder: str | None = None) -> tuple[str | None, str | None]:
    """The model's own line and its text: the innermost frame that is not torch's."""
    frame = _innermost_own_frame(fx.meta.get("stack_trace") or "")
    if frame is None:
        return None, None
    file, line, code = frame
    shown = file.rpartition("-packages" + os.sep)[2].removeprefix((folder or os.getcwd()) + os.sep)
    return f"{shown}:{line}", code or linecache.getline(file, int(line)).strip() or None


def passes_of(planner: Planner, calls: list[Call]) -> tuple[list[str], list[str]]:
    """The MIL passes that the rules on these calls skip, and those that they add."""
    asked = [f.branch.passes for call in calls for f in planner.firings(call) if f.applied and f.branch.passes]
    return sorted({name for p in asked for name in p.skip}), list(dict.fromkeys(name for p in asked for name in p.add))


def record_plan(planner: Planner, method: str = "forward") -> Plan:
    graph, folder = planner.graph, os.getcwd()
    findings: dict[int, Finding] = {}
    flops: dict[Any, int] = {}

    def finding(firing: Firing) -> Finding:
        return findings.get(id(firing)) or findings.setdefault(id(firing), finding_of(firing))

    def findings_of(call: Call, inside: bool) -> list[Finding]:
        # Repairs and Neural Engine advice mean nothing for an op that is not converted.
        firings = [f for f in planner.firings(call) if inside or f.verdict not in ("repair", "not_ane")]
        firings = [f for f in firings if not f.rule.rewrite]  # It is too late for these here.
        own = [finding(firing) for firing in firings] + planner.findings.get(call, [])
        direct = {finding.rule for finding in own if not finding.decomposed_from}
        return [finding for finding in own if not (finding.decomposed_from and finding.rule in direct)]

    nodes = []
    for call, stage, signature in zip(graph.calls, planner.stage, planner.signatures, strict=True):
        if signature not in flops:
            flops[signature] = planner.book.flops(call, call.target_name, call.result and call.result.numel)
        own = findings_of(call, stage is not None) if planner.firings(call) or call in planner.findings else []
        inputs = [graph.calls[source].label for source in planner.sources[call.position]]
        place = _placement(stage), stage, call.module_path, *source_of(call.fx, folder)
        nodes.append(NodePlan(call.label, call.target_name, *place, flops[signature], inputs, own, _function(call.fx)))

    for decision in planner.state:
        holder = graph.writes[decision.buffer].made_by or next(iter(decision.buffer.readers), None)
        if holder:
            nodes[holder.position].findings += [f for f in decision.findings if f.verdict == "warn"]
    taken = {v for d in planner.state if d.partition is not None for v in (d.buffer, graph.writes[d.buffer])}
    partitions = [
        PartitionPlan(
            number,
            [call.label for call in partition.calls],
            [value.name for value in partition.entering if value not in taken],
            [value.name for value in partition.leaving if value not in taken],
            *passes_of(planner, partition.calls),
        )
        for number, partition in enumerate(planner.partitions)
    ]
    state = [_record_state(planner, decision) for decision in planner.state]
    environment = graph.environment
    return Plan(PLAN_FORMAT, f"iOS{environment.ios}", environment.precision, partitions, nodes, method, state)


def quiet_rules(planner: Planner, call: Call) -> list[QuietRule]:
    """The node rules that were checked for a call and did not fire."""
    fired = {firing.rule for firing in planner.node_firings[call.position]}
    rules = planner.book.rules_for("node", call.target_name)
    quiet = [rule for rule in rules if rule not in fired and rule.covers_module(call.module_path)]
    found = [QuietRule(rule.rule.id, *planner.book.why_quiet(rule, call, call.target_name)) for rule in quiet]
    return [rule for rule in found if rule.condition]


def _function(fx: Any) -> str | None:
    called = fx.meta.get("torch_fn")
    return called[1].split(".")[1] if called and "." in called[1] else None


def _placement(stage: int | None) -> Placement:
    return "cpu" if stage is None else "coreml"


def _record_state(planner: Planner, decision: StateDecision) -> StatePlan:
    buffer, new_value = decision.buffer, planner.graph.writes[decision.buffer]
    roles: list[tuple[Any, list[Any]]] = [
        ("reads", buffer.readers),
        ("writes", [new_value.made_by] if new_value.made_by else []),
        ("reads the new value", new_value.readers),
    ]
    uses = [
        StateUse(
            call.label, call.target_name, role, _placement(planner.stage[call.position]), planner.stage[call.position]
        )
        for role, calls in roles
        for call in calls
    ]
    return StatePlan(
        buffer.name, _placement(decision.partition), decision.partition, decision.reason, uses, decision.findings
    )
