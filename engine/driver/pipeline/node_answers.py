"""`engine.explain`: what becomes of one node of the user's own graph."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, replace
from typing import Any

from engine.backend.coreml.conversion.validation import ConversionValidator
from engine.backend.executorch import internals
from engine.backend.executorch.forecast import Forecast, Forecaster
from engine.driver.pipeline.lowering import Lowering
from engine.driver.pipeline.partitioner import RulesPartitioner, explaining, stages_of
from engine.driver.pipeline.selftest import check_libraries
from engine.driver.pipeline.target import lowest_target
from engine.errors import EngineError
from engine.graph import ops
from engine.graph.facts.graph import GraphSource
from engine.graph.planning import node_metadata
from engine.graph.planning.planner import Options
from engine.graph.planning.recorder import quiet_rules, record_plan
from engine.graph.planning.verdicts import RuleEvaluator
from engine.graph.program import weights_of
from engine.numerics.equivalence import EquivalenceValidator
from engine.reports.explanation.nodes import Explainer, NodeExplanation


@dataclass(frozen=True)
class NodeAnswer:
    # None if the node was optimized away.
    explanation: NodeExplanation | None
    # The nodes that it was decomposed into, if any. Empty if they are not known.
    pieces: list[NodeExplanation] | None = None


# A script may ask about each node in turn, so the latest answers are cached for the life of the program.
_LATEST: weakref.WeakKeyDictionary[Any, tuple[Any, dict[int, list[NodeExplanation]]]] = weakref.WeakKeyDictionary()


def answer_by_lowering(node: Any, program: Any, partitioner: RulesPartitioner) -> NodeAnswer:
    key = _cache_key(program, partitioner)
    if _LATEST.get(program, (None,))[0] != key:
        _LATEST[program] = key, _explain_all(program, partitioner)
    pieces = _LATEST[program][1].get(id(node))
    if pieces is None:
        raise EngineError(f"{node.name} is not a node of this program")
    if not pieces:
        return NodeAnswer(None)
    op = ops.name_of(node.target)
    # If the pieces are placed differently, report the one outside Core ML.
    main = next((piece for piece in pieces if piece.node.placement == "cpu"), pieces[-1])
    findings = list({(f.rule, f.case): f for piece in [*pieces, main] for f in piece.node.findings}.values())
    whole = replace(main, node=replace(main.node, name=node.name, op=op, findings=findings))
    return NodeAnswer(whole, pieces if len(pieces) > 1 else None)


def _cache_key(program: Any, partitioner: RulesPartitioner) -> Any:
    """Returns a cache key of everything that the answers depend on. A tensor's version counts its writes."""
    settings, weights = partitioner.settings, weights_of(program).values()
    rules = [(rule.id, rule.document.text) for rule in settings.given]
    nodes = [(id(fx), fx.format_node()) for fx in program.graph.nodes]
    versions = [(id(w), None if getattr(w, "is_inference", lambda: True)() else w._version) for w in weights]
    return rules, settings.target, settings.precision, settings.fix, settings.ignore, settings.device, nodes, versions


def _explain_all(program: Any, partitioner: RulesPartitioner) -> dict[int, list[NodeExplanation]]:
    with node_metadata.origins_marked(program.graph) as marks:
        saved = Lowering({"forward": program}, explaining(partitioner)).answers("", {})
    (method,), (stages,) = saved.methods, stages_of(partitioner)
    by_mark: dict[str | None, list[NodeExplanation]] = {}
    for each in method.explain(method.plan.nodes):
        by_mark.setdefault(stages.origins[each.node.name], []).append(replace(each, notes=each.notes + saved.notes))
    return {id(fx): by_mark.get(mark, []) for fx, mark in marks.items()}


def answer_by_forecast(node: Any, partitioner: RulesPartitioner) -> NodeAnswer:
    """Explains a node from the forecast that starts a lowering, since a graph without weights cannot be lowered."""
    check_libraries()
    rulebook = partitioner.settings.book(partitioner.settings.target or lowest_target(node.graph, None))
    source = GraphSource(node.graph, rulebook.environment, internals.libraries())
    forecast = Forecast(
        Forecaster(
            RuleEvaluator(rulebook),
            Options(),
            ConversionValidator(EquivalenceValidator(partitioner.settings.precision)),
        ),
        source,
    )
    layout, plan = forecast.optimistic, record_plan(forecast.optimistic)
    decision = layout.decisions[node]
    planned = plan.nodes[decision.call.position]
    if node in forecast.decomposed:
        planned = replace(planned, findings=forecast.decomposed[node] or planned.findings)
    is_decomposed = decision.inside and node in forecast.decomposed
    return NodeAnswer(Explainer(plan)(planned, quiet_rules(layout, decision)), [] if is_decomposed else None)
