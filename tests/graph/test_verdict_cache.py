"""A verdict is reused between calls only where the rules could not tell them apart."""

import torch

from engine.backend.executorch.internals import source_of_program
from engine.backend.executorch.settings import Settings
from engine.graph.facts.graph import Graph
from engine.graph.planning.verdicts import RuleEvaluator, finding_of
from tests.models import export, values

RULES = """
rules:
  - {id: by-name, summary: s, ops: [aten.mul], when: "node.name == 'mul_3'", verdict: warn}
  - {id: by-users, summary: s, ops: [aten.mul], when: len(result.users) > 1, reason: "{result.users}", verdict: warn}
  - {id: by-data, summary: s, ops: [aten.mul], when: other.constant and other.high > 1, verdict: warn}
  - {id: by-identity, summary: s, match: "cos(a) * sin(a)", verdict: warn}
"""


def body(s, x, y):
    for layer in range(6):
        x = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + (1e-6 if layer % 2 else -1.0))
        x = x.cos() * (x if layer % 3 else y).sin() * (s.small if layer < 4 else s.large)
    return x


def test_reused_verdicts_equal_fresh_ones_and_save_evaluations(rule_file, monkeypatch):
    program = export(body, values(2, 4), values(2, 4), small=torch.tensor(0.5), large=torch.tensor(2.0))
    book = Settings(["ios18", rule_file(RULES)]).book(18)
    calls = Graph(source_of_program(program, book.environment)).calls
    evaluations, apply = [], book.apply
    monkeypatch.setattr(book, "apply", lambda *args: evaluations.append(args) or apply(*args))

    def findings(evaluator):
        return [[finding_of(f) for f in evaluator().node(call, call.signature())] for call in calls]

    fresh, count = findings(lambda: RuleEvaluator(book)), len(evaluations)
    shared = RuleEvaluator(book)
    assert findings(lambda: shared) == fresh
    assert {f.rule for each in fresh for f in each} >= {
        "by-name",
        "by-users",
        "by-data",
        "by-identity",
        "rms-norm-by-hand",
    }
    assert len(evaluations) - count < 0.6 * count
