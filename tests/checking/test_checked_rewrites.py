"""A wrong rule is not applied, and `verify` names it if it was."""

import pytest
import torch
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from torch import nn
from torch.export import Dim

from engine import EngineError, load_rules, verify
from engine.coreml import internals
from engine.coreml.language import LANGUAGE
from engine.executorch.internals import libraries
from engine.numerics.distributions import EXTREME, ORDINARY
from engine.numerics.refinement import refined
from engine.numerics.subgraphs import has_complex, size_choices
from engine.rewriting.rewriter import Rewriter
from engine.rules.rulebook import Rulebook
from tests.models import Model, export, lower, values

WRONG_DIM = """
format: 2
rules:
  - {id: mine, summary: s, match: "log(softmax(x, d))", verdict: repair, replace: "aten.log_softmax(x, abs(d))"}
"""
WRONG = {
    "replace": WRONG_DIM,
    "convert": "rules: [{id: mine, summary: s, ops: [aten.log], verdict: repair, convert: 'mil.sqrt(x=self)'}]",
    "guard": """
format: 2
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
        "format: 2\nrules: [{id: mine, summary: s, ops: [aten.mean], verdict: repair, replace: 'aten.sum(self) / 4'}]"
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


def test_a_chain_of_any_length_is_rewritten_whole():
    def body(s, x):
        z = torch.view_as_complex(x)
        for _ in range(210):
            z = -z
        return torch.view_as_real(z * 2)

    program = rewritten(export(body, values(3, 2)), "ios18")
    assert not has_complex(program.graph.nodes)
    assert torch.equal(program.module()(values(3, 2)), values(3, 2) * 2)


def test_rules_that_keep_making_work_for_each_other_are_named(rule_file, monkeypatch):
    monkeypatch.setattr("engine.limits.REPLACEMENTS", 20)
    monkeypatch.setattr("engine.limits.REPLACEMENTS_A_NODE", 1)
    rule = "{id: triples-%d, summary: s, ops: [aten.relu], verdict: repair, replace: 'stock(stock(stock()))'}"
    path = rule_file(f"format: 2\nrules: [{', '.join(rule % n for n in range(5))}]")
    with pytest.raises(EngineError, match="rule triples-0 never settles"):
        rewritten(export(lambda s, x: x.relu(), values(3)), ["ios18", path])


def test_a_long_sum_of_positive_inputs_is_not_taken_for_a_mask():
    want = torch.tensor([28_000.0, 0.5, -0.25])
    inputs, kind = [torch.ones(60_000)], next(iter(ORDINARY))

    def is_accepted(error):
        got = want + torch.tensor([0.0, error, 0.0])
        return torch.equal(refined([got], [want], lambda *_: [want], inputs, kind, "fp32")[0], want)

    assert is_accepted(0.003) and not is_accepted(100.0)


def test_a_quiet_bin_may_carry_the_rounding_of_the_loudest():
    want = torch.cat([torch.tensor([14_000.0]), torch.full([80_000], 0.15)])
    inputs, kind = [torch.ones(40_000)], next(iter(ORDINARY))

    def is_accepted(error):
        return torch.equal(refined([want + error], [want], lambda *_: [want], inputs, kind, "fp32")[0], want)

    assert is_accepted(0.001) and not is_accepted(0.01)


@pytest.mark.parametrize(
    ("loudest", "is_complex", "is_accepted"), [(-17_000.0, True, True), (-17_000.0, False, False), (-1e9, True, False)]
)
def test_a_large_negative_value_is_a_sum_only_in_a_spectrum(loudest, is_complex, is_accepted):
    want = torch.cat([torch.tensor([loudest]), torch.zeros(2000)])
    [got] = refined([want + 0.001], [want], lambda *_: [want], [], next(iter(ORDINARY)), "fp32", is_complex)
    assert torch.equal(got, want) == is_accepted


@pytest.mark.parametrize(
    ("length", "error", "is_accepted"), [(2500, 2e-5, True), (2500, 1e-4, False), (25, 2e-5, False)]
)
def test_the_rounding_of_a_sum_grows_with_its_length(length, error, is_accepted):
    want = torch.ones(4)
    [got] = refined([want + error], [want], lambda *_: [want], [torch.ones(2, length)], next(iter(ORDINARY)), "fp32")
    assert torch.equal(got, want) == is_accepted


@pytest.mark.parametrize(
    ("original", "error", "is_accepted"),
    [
        (lambda x: nn.functional.layer_norm(x, [6], eps=1e-12), 0.001, True),
        (lambda x: nn.functional.layer_norm(x, [6], eps=1e-12), 0.1, False),
        (lambda x: nn.functional.layer_norm(x, [6], eps=1e-5), 0.001, False),
        (lambda x: (x == x[0]).float(), 0.001, False),
    ],
)
def test_the_mean_of_equal_values_may_be_one_step_off(original, error, is_accepted):
    inputs, kind = [torch.full([6], 0.01)], next(kind for kind in EXTREME if kind.name == "equal small values")
    want = original(inputs[0])
    [got] = refined([want + error], [want], lambda given, _: [original(given[0])], inputs, kind, "fp32")
    assert torch.equal(got, want) == is_accepted


@pytest.mark.parametrize(("error", "is_accepted"), [(100.0, True), (2000.0, False)])
@pytest.mark.parametrize("is_causal", [True, False])
def test_a_softmax_of_large_scores_may_magnify_one_step(is_causal, error, is_accepted):
    def attend(given, _=None):
        return [nn.functional.scaled_dot_product_attention(*given * 3, is_causal=is_causal, scale=1e-5)]

    kind = next(kind for kind in EXTREME if kind.name == "values near float16's limit")
    inputs = [kind.floats([5, 5, 18, 5], torch.Generator().manual_seed(0))]
    [want] = attend(inputs)
    [got] = refined([want + error], [want], attend, inputs, kind, "fp32")
    assert torch.equal(got, want) == is_accepted


@pytest.mark.parametrize(("value", "is_accepted"), [(-3.4e38, True), (3.4e38, False), (-65504.0, False)])
def test_the_limit_of_float32_stands_for_that_of_float64(value, is_accepted):
    want, kind = torch.tensor([-1.7e308], dtype=torch.float64), next(iter(ORDINARY))
    [got] = refined([torch.full_like(want, value)], [want], lambda *_: [want], [torch.ones(1)], kind, "fp32")
    assert torch.equal(got, want) == is_accepted


def test_many_dynamic_axes_do_not_grow_a_check_beyond_memory():
    def sizes_tried(rank):
        dynamic = {axis: torch.export.Dim(f"axis{axis}", max=8) for axis in range(rank)}
        program = torch.export.export(torch.nn.ReLU(), (torch.ones([2] * rank),), dynamic_shapes=(dynamic,))
        return [max(sizes.values()) for sizes in size_choices(list(program.graph.nodes))]

    assert sizes_tried(3) == [2, 5]
    assert sizes_tried(12) == [2]
