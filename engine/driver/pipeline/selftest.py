"""Runs one small conversion through the real hooks, once per process.

We depend on private APIs. If one changed, every trial conversion would fail and send its op to the CPU. If a hook were
bypassed, plans would report repairs that were never made. Both must be errors, not findings.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
from typing import Any

import torch
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)

from engine import torch_internals
from engine.backend.coreml import internals as coreml_internals
from engine.backend.coreml import specs
from engine.backend.coreml.conversion.trial import Trial
from engine.backend.coreml.delegate import DelegateContext, DelegateConversion
from engine.backend.coreml.packages import read_delegate
from engine.backend.coreml.vocabulary import LANGUAGE
from engine.backend.executorch import internals, node_tags
from engine.errors import LibraryError, first_line
from engine.graph.planning.planner import Options, lay_out
from engine.graph.planning.verdicts import RuleEvaluator
from engine.language.rules.format import FORMAT
from engine.language.rules.rule_file import RuleFile
from engine.language.rules.rulebook import Rulebook
from engine.language.rules.ruleset import RuleSet
from engine.language.rules.yaml_document import Document
from engine.process_settings import silence

_IOS = 18
# Each leaves a mark that the stock conversion of sin(cos(x)) does not have.
_RULES = [
    {"id": "a", "summary": "", "ops": ["aten.cos"], "verdict": "repair", "convert": "mil.exp(x=stock())"},
    {"id": "b", "summary": "", "ops": ["*"], "when": "not node.has_converter or not node.has_kernel", "verdict": "cpu"},
    {
        "id": "c",
        "summary": "",
        "scope": "mil",
        "before": "saving",
        "ops": ["mil.sin"],
        "verdict": "repair",
        "replace": "mil.tan(x=x)",
    },
]
_EXPECTED = ["cos", "exp", "tan", "identity"]


@functools.cache
def check_libraries() -> None:
    try:
        with silence(), contextlib.redirect_stderr(io.StringIO()):
            problem = _problem()
    except Exception as error:
        raise LibraryError(f"a test conversion raised {first_line(error)}") from error
    if problem:
        raise LibraryError(problem)


def _problem() -> str | None:
    coreml_internals.hook_converter()
    file = RuleFile(Document("the test conversion", json.dumps({"format": FORMAT, "rules": _RULES})))
    rules = RuleSet({rule.id: rule for rule in file.rules})
    rulebook, program = Rulebook(rules, LANGUAGE, coreml_internals.environment(_IOS, "fp32")), _program()
    with Trial(_IOS) as trial:
        layout = lay_out(
            internals.source_of_program(program, rulebook.environment), RuleEvaluator(rulebook), Options(trial=trial)
        )
    for decision in layout.decisions.values():
        if not decision.inside:
            why = [finding.reason for finding in decision.findings] or ["it seems to have no converter or no kernel"]
            return f"{decision.call.target_name} was refused in a test conversion ({why[0]})"
    context = DelegateContext({}, lambda program, source: [], str, lambda log: None)
    node_tags.tag_program(program, layout, [DelegateConversion(rulebook, context, validate=False)])
    given = [*specs.specs_for("fp32"), CoreMLBackend.generate_pass_pipeline_compile_spec([])]
    converted = CoreMLBackend.preprocess(program, specs.delegate_specs(given, _IOS, [], []))
    found = [op.op_type for op in read_delegate(converted.processed_bytes, lambda key: b"").function.operations]
    return (
        None if found == _EXPECTED else f"a test conversion gave {found} and not {_EXPECTED}, so repairs would be lost"
    )


def _program() -> Any:
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    y = graph.call_function(torch.ops.aten.sin.default, (graph.call_function(torch.ops.aten.cos.default, (x,)),))
    example = torch_internals.FakeTensorMode().from_tensor(torch.zeros(2))
    for handle, fx in enumerate(graph.nodes, start=1):
        fx.meta.update(val=example, debug_handle=handle)
    graph.output((y,))
    inputs = [InputSpec(InputKind.USER_INPUT, TensorArgument(x.name), None)]
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(y.name), None)]
    return internals.program_of(graph, ExportGraphSignature(inputs, outputs))
