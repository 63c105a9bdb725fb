"""The package's functions: load_rules, explain and verify."""

from __future__ import annotations

import operator
import os
from collections.abc import Collection
from typing import Any

import torch
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir import to_edge_transform_and_lower

from engine.errors import EngineError
from engine.facts.graph import Graph
from engine.lowering import inheritance, internals, specs
from engine.lowering.language import check_rules
from engine.lowering.models import as_program, load_model
from engine.lowering.pipeline import lower_program
from engine.lowering.settings import Settings
from engine.lowering.trial import Trial
from engine.planning.explanation import Explainer
from engine.planning.planner import Options, Planner
from engine.planning.recording import quiet_rules, record_plan
from engine.planning.verification import Verification
from engine.reference.tolerance import Tolerance
from engine.reference.verifying import verify_lowered
from engine.reporting.explanation import describe_node
from engine.rules.loading import Rules, read_rules
from engine.rules.ruleset import RuleSet


def load_rules(rules: Rules = "ios18") -> RuleSet:
    """Reads and checks a path, a bundled pack's name, or a list of them. RuleError gives the place of a mistake."""
    return check_rules(read_rules(rules))


class Explanation(str):
    """The text of `engine explain`, with the same facts as data in `to_dict()`."""

    data: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return self.data


def _explanation(text: str, data: dict[str, Any]) -> Explanation:
    explanation = Explanation(text)
    explanation.data = data
    return explanation


def explain(
    node: torch.fx.Node,
    rules: Rules = None,
    *,
    program: Any = None,
    precision: str = "fp16",
    fix: bool | Collection[str] = False,
    ignore: Collection[str] = (),
) -> Explanation:
    """Why a node of an exported or an edge graph lands where it does.

    A node does not know its program. Pass `program` for the rules that read the values of weights or see state.
    """
    if not isinstance(node, torch.fx.Node):
        raise EngineError(f"explain takes a torch.fx.Node, not a {type(node).__name__}")
    if node.op in ("placeholder", "get_attr", "output"):
        role = "gathers the program's outputs" if node.op == "output" else "is an input or a weight"
        return _explanation(
            f"{node.name} {role}, not an op: explain the nodes next to it", {"name": node.name, "findings": []}
        )
    settings = Settings(rules, specs.specs_for(precision), fix, ignore)
    book = settings.book(settings.target_for([program] if program else []))
    signature, weights = (
        (program.graph_signature, {**program.constants, **program.state_dict}) if program else (None, None)
    )
    graph = Graph(program.graph if program else node.graph, book.environment, internals.libraries(), signature, weights)
    wanted = node.args[0] if node.target is operator.getitem else node
    call = next((call for call in graph.calls if call.fx is wanted), None)
    if call is None:
        raise EngineError(f"{node.name} is not a node of this program")
    pieces = {c for c in graph.calls if c.decomposes and (c.is_view or not c.has_converter)}
    with Trial(book.environment.ios) as trial:
        options = Options(trial=trial, given=inheritance.inherited(graph), trusted=pieces, decomposes_later=True)
        planner = Planner(graph, book, options).run()
    plan = record_plan(planner)
    planned = plan.nodes[call.position]
    stays = planned.placement == "coreml"
    explained = Explainer(plan)(planned, quiet_rules(planner, call) if stays and call not in pieces else [])
    text = describe_node(explained)
    if stays and (call in pieces or any(finding.verdict == "decompose" for finding in planned.findings)):
        head = f"{planned.name} ({planned.op}) is decomposed at {plan.target}, and its pieces are judged one by one"
        text = "\n".join([head, *text.splitlines()[1:]])
    return _explanation(text, explained.to_dict())


def verify(
    model: Any,
    example_inputs: Any = None,
    *,
    rules: Rules = None,
    precision: str | None = None,
    stock: bool = False,
    atol: float | None = None,
    rtol: float | None = None,
    **options: Any,
) -> Verification:
    """Lowers a model and compares what the converted program means with eager. Nothing runs on Apple hardware.

    model: an ExportedProgram, a module with `example_inputs`, or a MODEL as the command line takes it.
    options: the keywords of RulesPartitioner. With `stock`, ExecuTorch's own partitioner is used at the rules' target.
    """
    if isinstance(model, str | os.PathLike):
        program = load_model(model)
    else:
        program = as_program(model if example_inputs is None else (model, example_inputs))
    given = options.pop("compile_specs", None) or specs.specs_for(precision or "fp16")
    if precision and precision != specs.precision_of(given):
        raise EngineError(f"two precisions: {precision}, and {specs.precision_of(given)} in compile_specs")
    if stock:
        target = Settings(rules, given).target
        keywords = {name: value for name, value in options.items() if name not in ("fix", "ignore", "trial")}
        own = specs.delegate_specs(given, target, [], []) if target else given
        edge = to_edge_transform_and_lower(program, partitioner=[CoreMLPartitioner(compile_specs=own, **keywords)])
    else:
        edge, _ = lower_program(program, rules=rules, compile_specs=given, **options)
    return verify_lowered(program, edge.exported_program(), Tolerance(specs.precision_of(given), atol, rtol))
