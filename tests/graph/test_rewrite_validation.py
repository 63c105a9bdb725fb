"""A wrong rule is not applied, and `verify` names it if it was."""

import pytest
import torch
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from torch import nn
from torch.export import Dim

from engine import EngineError, load_rules, verify
from engine.backend.coreml import internals
from engine.backend.coreml.vocabulary import LANGUAGE
from engine.backend.executorch.internals import libraries
from engine.graph.evaluation.known_values import KnownValues
from engine.graph.evaluation.subgraphs import dtypes_of, size_choices
from engine.graph.rewriting.rewriter import Rewriter
from engine.language.rules.rulebook import Rulebook
from tests.models import Model, export, lower, values

WRONG_DIM = """
format: 3
rules:
  - {id: mine, summary: s, match: "log(softmax(x, d))", verdict: repair, replace: "aten.log_softmax(x, abs(d))"}
"""
WRONG = {
    "replace": WRONG_DIM,
    "convert": "rules: [{id: mine, summary: s, ops: [aten.log], verdict: repair, convert: 'mil.sqrt(x=self)'}]",
    "guard": """
format: 3
rules:
  - {id: mine, summary: s, scope: mil, before: "common::add_fp16_cast", ops: [mil.softmax], verdict: repair,
     replace: "stock(axis=0)"}
""",
}


def log_of_softmax(s, x):
    return x.softmax(-1).log()


@pytest.mark.parametrize("kind", WRONG)
def test_a_wrong_rewrite_is_left_out_with_the_input_that_showed_it(kind, rule_file):
    lowered = lower(export(log_of_softmax, values(2, 3, 4)), ["ios18", rule_file(WRONG[kind])])
    (finding,) = lowered.findings("warn")
    assert finding.rule == "mine" and "f32[2,3,4] [" in finding.reason
    assert lowered.on_cpu == [] and "mine" not in lowered.rules("repair")


def test_each_distinct_match_is_judged_by_itself(rule_file):
    program = export(lambda s, x: [x.softmax(-1).log(), x.softmax(2).log()], values(2, 3, 4))
    lowered = lower(program, ["ios18", rule_file(WRONG_DIM)])
    assert lowered.rules("warn") == {"mine"} and "mine" in lowered.rules("repair")


def test_a_rewrite_that_is_right_only_at_the_examples_size_is_left_out(rule_file):
    rule = (
        "format: 3\nrules: [{id: mine, summary: s, ops: [aten.mean], verdict: repair, replace: 'aten.sum(self) / 4'}]"
    )
    program = export(lambda s, x: x.mean(), values(4), dynamic=({0: Dim("n", min=2, max=9)},))
    assert lower(program, ["ios18", rule_file(rule)]).rules("warn") == {"mine"}


def test_what_torch_leaves_unspecified_is_not_compared():
    def body(s, x):
        return x.new_empty(3).fill_(2) + x.topk(3, sorted=False).values.sum()

    assert lower(export(body, values(9)), "ios15").findings("warn") == []


@pytest.mark.parametrize("kind", WRONG)
def test_verify_names_the_rule_if_the_check_was_off(kind, rule_file):
    result = verify(Model(log_of_softmax), (values(2, 3, 4),), rules=["ios18", rule_file(WRONG[kind])], trial=False)
    assert not result.passed and "rule mine" in result.culprit.detail


def test_verify_names_the_rule_under_a_weight_quantizer(rule_file):
    model = Model(lambda s, x: s.layer(x).softmax(-1).log(), layer=nn.Linear(64, 64))
    quantizer = {"mode": "linear_symmetric", "dtype": "int8", "granularity": "per_channel"}
    specs = [CoreMLBackend.generate_op_linear_quantizer_config_compile_spec(quantizer)]
    result = verify(model, (values(2, 3, 64),), rules=["ios18", rule_file(WRONG_DIM)], compile_specs=specs, trial=False)
    assert result.culprit.cause == "rewrite" and "rule mine" in result.culprit.detail


def rewritten(program, rules):
    program = program.run_decompositions({})
    rulebook = Rulebook(load_rules(rules), LANGUAGE, internals.environment(18, "fp16"))
    Rewriter(rulebook, libraries(), None).rewrite(program)
    return program


@pytest.mark.slow
def test_a_chain_of_any_length_is_rewritten_whole():
    def body(s, x):
        z = torch.view_as_complex(x)
        for _ in range(210):
            z = -z
        return torch.view_as_real(z * 2)

    program = rewritten(export(body, values(3, 2)), "ios18")
    assert torch.complex64 not in dtypes_of(program.graph.nodes)
    assert torch.equal(program.module()(values(3, 2)), values(3, 2) * 2)


def test_rules_that_keep_making_work_for_each_other_are_named(rule_file, monkeypatch):
    monkeypatch.setattr("engine.limits.REPLACEMENTS", 20)
    monkeypatch.setattr("engine.limits.REPLACEMENTS_A_NODE", 1)
    rule = "{id: triples-%d, summary: s, ops: [aten.relu], verdict: repair, replace: 'stock(stock(stock()))'}"
    path = rule_file(f"format: 3\nrules: [{', '.join(rule % n for n in range(5))}]")
    with pytest.raises(EngineError, match="rule triples-0 never settles"):
        rewritten(export(lambda s, x: x.relu(), values(3)), ["ios18", path])


def test_a_verdict_is_not_reused_for_other_weights(rule_file):
    rule = "{id: mine, summary: s, match: relu(x) * w, when: w.constant, verdict: repair, replace: aten.relu(x * w)}"
    for sign in (1, -1):
        weights = {"a": torch.full([32], 2.0 * sign), "b": torch.full([32], -2.0 * sign)}
        # On an example of zeros the rule is right for any weights.
        program = export(lambda s, x: [x.relu() * s.a, (x + x).relu() * s.b], torch.zeros(32), **weights)
        lowered = lower(program, ["ios18", rule_file(f"format: 3\nrules: [{rule}]")])
        assert len(lowered.findings("warn")) == 1 and "mine" in lowered.rules("repair")


MASK_TIMES_ZERO = """
format: 3
rules:
  - {id: mine, summary: s, ops: [aten.relu], verdict: repair, replace: self * (self > 0), assumes: {finite: true}}
"""


def test_a_sample_that_breaks_what_a_rule_assumes_is_judged_all_the_same(rule_file):
    program, rules = export(lambda s, x: x.relu(), values(2)), ["ios18", rule_file(MASK_TIMES_ZERO)]
    assert "mine" in lower(program, rules).rules("repair")
    (finding,) = lower(program, rules, samples=[(values(2),), (torch.tensor([1.0, -torch.inf]),)]).findings("warn")
    assert "on the values of samples[1], it gives nan" in finding.reason


def test_verify_names_a_rule_that_drops_a_mask(rule_file):
    replace = "stock(aten.where(self == -inf, 0.0, self))"
    rule = f"{{id: mine, summary: s, ops: [aten.softmax], verdict: repair, replace: '{replace}'}}"
    inputs, path = (values(4, 4), torch.full((4, 4), -torch.inf).triu(1)), rule_file(f"format: 3\nrules: [{rule}]")
    result = verify(Model(lambda s, x, mask: (x + mask).softmax(-1)), inputs, rules=["ios18", path], trial=False)
    assert result.culprit.cause == "rewrite" and "rule mine" in result.culprit.detail


def test_a_repair_that_cannot_be_run_is_reported_as_unchecked():
    lowered = lower(export(lambda s, x: x + torch.rand(3), values(3)), "ios18", right=False, fix=True)
    assert any("rule rand was applied unchecked" in note for note in lowered.plan.notes)


def test_values_beyond_the_memory_limit_are_computed_again(monkeypatch):
    monkeypatch.setattr("engine.graph.evaluation.known_values._MOST_KEPT_BYTES", 40)
    computed = []

    def compute(n, value_of):
        computed.append(n)
        return value_of(n - 1) + 1 if n else torch.zeros(1)

    known = KnownValues(lambda n: [n - 1] * (n > 0), compute)
    assert [int(value) for value in known.of([30, 29])] == [30, 29] and len(computed) == 31
    assert int(known.of([3])[0]) == 3 and len(computed) > 31


def test_many_dynamic_axes_do_not_grow_a_check_beyond_memory():
    def sizes_tried(rank):
        dynamic = {axis: torch.export.Dim(f"axis{axis}", max=8) for axis in range(rank)}
        program = torch.export.export(torch.nn.ReLU(), (torch.ones([2] * rank),), dynamic_shapes=(dynamic,))
        return [max(sizes.values()) for sizes in size_choices(list(program.graph.nodes))]

    assert sizes_tried(3) == [2, 5]
    assert sizes_tried(12) == [2]
