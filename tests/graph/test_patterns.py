"""`match` and `replace`, on the exported graph and on MIL."""

import pytest
import torch
from executorch.exir import to_edge
from torch import nn
from torch.export import Dim

import engine
from engine import RuleError, RulesPartitioner, load_rules
from engine.authoring.tester import Generation, run_rule_sets
from tests.models import export, lower, values

SOFTSIGN = """
format: 3
rules:
  - id: mine
    summary: s
    match: ["x / (abs(x) + one)", "x * reciprocal(abs(x) + one)"]
    when: one.constant and one.value == 1
    verdict: repair
    replace: aten.sign(x) * (1 - 1 / (abs(x) + 1))
    examples: [{call: "aten.div(x, aten.add(aten.abs(x), 1))", x: "f32[4]"}]
"""


def replaced(rule_file, body, *inputs, **options):
    lowered = lower(export(body, *inputs or [values(3, 4)], **options), ["ios18", rule_file(SOFTSIGN)])
    return [node for node in lowered.plan.nodes if any(finding.rule == "mine" for finding in node.findings)]


@pytest.mark.parametrize(
    "body",
    [
        lambda s, x: x / (x.abs() + 1),
        lambda s, x: (x.abs() + 1).reciprocal() * x,
        lambda s, x: (x * 1.0).clone() / (s.one + x.double().abs().float()).view(3, 4),
    ],
)
def test_spellings_orders_casts_and_copies(rule_file, body):
    nodes = replaced(rule_file, body, one=torch.ones(()))
    assert "aten.sign.default" in [node.op for node in nodes]
    assert all("models.py" in node.source for node in nodes)


@pytest.mark.parametrize(
    "body",
    [
        lambda s, x: x / (x.abs() + 2),
        lambda s, x: x / (x.cos().abs() + 1),
        lambda s, x: (x.abs() + 1) / x,
        lambda s, x: x / torch.add(x.abs(), 1, alpha=2),
        lambda s, x: x / (x.long().abs() + 1),
    ],
)
def test_a_similar_subgraph_does_not_match(rule_file, body):
    assert replaced(rule_file, body) == []


def test_a_part_that_others_read_stays_and_so_do_strides_and_dynamic_sizes(rule_file):
    def body(s, x):
        x = x.transpose(0, 1)
        size = x.abs()
        return (x / (size + 1)).transpose(0, 1).view(-1), size

    assert replaced(rule_file, body, values(3, 4), dynamic=({0: Dim("n", min=2, max=9)},))


def test_explain_shows_the_match_and_where_a_near_miss_ended(rule_file):
    def last(body):
        program = export(body, values(4))
        return engine.explain(list(program.graph.nodes)[-2], ["ios18", rule_file(SOFTSIGN)], program=program)

    assert "matched = abs_1, add, div" in last(lambda s, x: x / (x.abs() + 1))
    missed = last(lambda s, x: x / (x.exp() + 1))
    assert "it needs abs(x), where it found aten_exp_default (aten.exp.default)" in missed


@pytest.mark.slow
def test_engine_test_compares_a_replacement_with_eager(rule_file):
    def outcome(text):
        return run_rule_sets([load_rules(rule_file(text))], [], False, print, Generation(effort=0))[0]

    assert outcome(SOFTSIGN).status == "passed"
    assert "where eager has" in outcome(SOFTSIGN.replace("(1 - 1", "(2 - 1")).detail
    assert (
        "gives shape [] for [4]"
        in outcome(SOFTSIGN.replace("aten.sign(x) * (1 - 1 / (abs(x) + 1))", "aten.sum(x)")).detail
    )


def test_a_replacement_that_comes_too_late_says_so(rule_file):
    partitioner = RulesPartitioner(["ios18", rule_file(SOFTSIGN)])
    to_edge(export(lambda s, x: x / (x.abs() + 1), values(4))).to_backend(partitioner)
    assert [(f.rule, f.verdict) for f in partitioner.plan.nodes[-1].findings] == [("mine", "warn")]


def test_an_optional_replacement_waits_for_fix(rule_file):
    rules = ["ios18", rule_file(SOFTSIGN.replace("verdict: repair", "verdict: warn"))]
    program = export(lambda s, x: x / (x.abs() + 1), values(4))
    assert ["sign" in lower(program, rules, fix=fix).mil_ops() for fix in (False, ["mine"])] == [False, True]


def test_the_same_matcher_replaces_on_mil(rule_file):
    text = """
    rules:
      - {id: mine, summary: s, scope: mil, before: common::fuse_prelu, verdict: repair,
         match: "mil.tanh(x=a) * mil.cosh(x=a)", replace: "mil.sinh(x=a)"}
    """
    lowered = lower(export(lambda s, x: x.cosh() * x.tanh(), values(4) / 4), ["ios18", rule_file(text)])
    assert "sinh" in lowered.mil_ops() and "tanh" not in lowered.mil_ops()
    assert [node.op for node in lowered.plan.nodes if node.findings] == ["aten.mul.Tensor"]


def test_groups_and_definitions_reach_across_files(rule_file):
    shared = rule_file(
        "groups: {WAVES: [aten.sin, aten.cos], MINE: [WAVES, CONVOLUTIONS]}\nlet: {is_flat: result.rank == 1}", "a.yaml"
    )
    rule_file(
        "rules: [{id: mine, summary: s, match: 'MINE(_)', when: is_flat and node.op in WAVES, verdict: cpu}]", "b.yaml"
    )
    program = export(lambda s, x: (x.sin(), x[0].cos(), s.fc(x)), values(2, 4), fc=nn.Linear(4, 4))
    assert lower(program, ["ios18", shared, shared.with_name("b.yaml")]).on_cpu == ["cos"]


RULE = "rules: [{id: a, summary: s, verdict: warn, %s}]"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (RULE % "match: x", "a pattern is an op"),
        (RULE % "match: rsqr(x)", "'aten.rsqrt'"),
        (RULE % "match: 'cos(x, y)'", "takes 1 arguments at most"),
        (RULE % "match: cos(slef=x)", "did you mean 'self'"),
        (RULE % "match: cos(x.shape)", "a pattern holds"),
        (RULE % "match: mil.cos()", "go with `scope: mil`"),
        (RULE % "match: cos(x), when: y.rank > 1", "unknown argument or name 'y'"),
        (RULE % "ops: [CONVOLUTION]", "'CONVOLUTIONS'"),
        (RULE % "scope: mil, before: common::fuse_conv", "unknown MIL pass"),
        (RULE % "ops: [aten.cos], before: saving", "goes with `scope: mil`"),
        (RULE % "scope: mil, before: saving, passes: {spare: [common::fuse_prelu]}", "can spare an op"),
        ("patterns: {LOOP: cos(LOOP)}\n" + RULE % "match: sin(LOOP)", "defined by itself"),
        ("groups: {waves: [aten.cos]}", "in capitals"),
        ("let: {a: b, b: a}\n" + RULE % "ops: [aten.cos], when: a", "a -> b -> a"),
    ],
)
def test_a_mistake_is_named_with_its_place(rule_file, text, words):
    with pytest.raises(RuleError, match=r"mine\.yaml:\d+:\d+") as raised:
        load_rules(rule_file(text))
    assert words in str(raised.value)
