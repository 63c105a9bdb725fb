"""Applies the rules of scope mil to saved Core ML models."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from engine.ane.eligibility import DelegateEligibility, Eligibility, MilOpPlan, Status
from engine.coreml.facts import MilOp, MilProgram
from engine.coreml.packages import SavedFunction, read_lowered
from engine.coreml.tracing import NodeFinder
from engine.executorch.settings import Settings
from engine.planning.plan import Plan
from engine.planning.verdicts import finding_of
from engine.rules.rulebook import Rulebook


def judge_op(book: Rulebook, op: MilOp) -> MilOpPlan:
    findings = [finding_of(firing) for firing in book.judge("mil", op, op.op)]
    verdicts = {finding.verdict for finding in findings}
    status: Status = (
        "not eligible" if "not_ane" in verdicts else "eligible" if "eligible" in verdicts else "no evidence"
    )
    findings = [finding for finding in findings if finding.verdict != "eligible" or status == "eligible"]
    return MilOpPlan(
        repr(op), op.operation.op_type, status, book.flops(op, op.op, op.results and op.result.numel), findings
    )


def judge_function(book: Rulebook, saved: SavedFunction, method: str, number: int) -> DelegateEligibility:
    program = MilProgram(book.environment, saved.function, saved.weight_file, saved.flexibility)
    computing = [op for op in saved.function.operations if op.outputs and not op.op_type.startswith("const")]
    judged = {op: judge_op(book, MilOp(program, op)) for op in computing}
    inner = {op: plan for op, plan in judged.items() if not _is_edge_cast(op, saved.function)}
    edge_casts = [plan for op, plan in judged.items() if op not in inner]
    hand_overs = min(_hand_overs(inner, first) for first in ("eligible", "not eligible"))
    return DelegateEligibility(method, number, f"iOS{saved.ios}", list(inner.values()), edge_casts, hand_overs)


def _is_edge_cast(op: Any, function: Any) -> bool:
    return op.op_type == "cast" and (op.x.op is None or op.outputs[0] in function.outputs)


def _hand_overs(ops: Mapping[Any, MilOpPlan], first: str) -> int:
    """The devices take turns, and each op runs in the earliest turn that it can. One without evidence goes along."""
    turns: dict[Any, int] = {}
    for op, plan in ops.items():
        turn = max((turns.get(var.op, 0) for var in op.get_flattened_inputs()), default=0)
        turns[op] = turn + (plan.status != "no evidence" and (plan.status == first) != (turn % 2 == 0))
    return max(turns.values(), default=0)


def judge_saved(methods: Mapping[str, list[SavedFunction]], settings: Settings) -> Eligibility:
    """Each model is judged for the target that it was saved for."""
    return Eligibility(
        [
            judge_function(settings.book_for_saved(saved.ios), saved, method, number)
            for method, functions in methods.items()
            for number, saved in enumerate(functions)
        ]
    )


def judge_lowered(modules: list[Any], plan: Plan, settings: Settings) -> Eligibility:
    """As `judge_saved`, with each op traced to the node of the plan that it came from."""
    functions = [read_lowered(module) for module in modules]
    result, planned = judge_saved({plan.method: functions}, settings), {node.name: node for node in plan.nodes}
    for module, saved, delegate in zip(modules, functions, result.delegates, strict=True):
        finder = NodeFinder(fx for fx in module.original_module.graph.nodes if fx.name in planned)
        for op in delegate.ops + delegate.edge_casts:
            if name := finder.find(op.name, saved.handles.get(op.name, [])):
                op.node, op.source = name, planned[name].source
    return result
