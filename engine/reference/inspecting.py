"""A program's plan together with what the converted program says about the Neural Engine."""

from __future__ import annotations

from typing import Any

from engine.errors import EngineError, first_line
from engine.lowering.pipeline import lower_program, plan_program
from engine.planning.eligibility import Eligibility
from engine.planning.explanation import Explainer, NodeExplanation, select_nodes
from engine.planning.plan import NodePlan, Plan
from engine.planning.planner import Planner
from engine.planning.recording import quiet_rules
from engine.reference.neural_engine import judge_lowered


def plan_with_eligibility(program: Any, options: dict[str, Any]) -> tuple[Plan, Eligibility]:
    edge, partitioner = lower_program(program, **options)
    return partitioner.plan, judge_lowered(edge.exported_program(), partitioner.plan, partitioner.settings)


def explain_nodes(program: Any, query: str, options: dict[str, Any]) -> list[NodeExplanation]:
    plan, planner = plan_program(program, **options)
    nodes = select_nodes(plan, query)
    converts = any(node.placement == "coreml" for node in nodes)
    return _explain(plan, planner, _eligibility(program, plan, options) if converts else None, nodes)


def explain_everything(program: Any, options: dict[str, Any]) -> tuple[Plan, Eligibility | None, list[NodeExplanation]]:
    plan, planner = plan_program(program, **options)
    eligibility = _eligibility(program, plan, options)
    return plan, eligibility, _explain(plan, planner, eligibility, plan.nodes)


def _eligibility(program: Any, plan: Plan, options: dict[str, Any]) -> Eligibility | None:
    """A model that does not lower is the one that most needs explaining, so that is no error here."""
    try:
        return plan_with_eligibility(program, options)[1]
    except EngineError:
        raise
    except Exception as error:
        plan.notes.append(f"No Neural Engine findings, since the model does not lower: {first_line(error)}")
        return None


def _explain(
    plan: Plan, planner: Planner, eligibility: Eligibility | None, nodes: list[NodePlan]
) -> list[NodeExplanation]:
    explainer, calls = Explainer(plan, eligibility), {call.label: call for call in planner.graph.calls}
    return [
        explainer(node, quiet_rules(planner, calls[node.name]) if node.placement == "coreml" else []) for node in nodes
    ]
