"""The partitioner, the API and the methods of a program agree."""

import copy
import pickle

import pytest
import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch import nn

import engine
from engine import EngineError, LoweringError, RulesPartitioner
from engine.backend.coreml.packages import coreml_delegates, read_lowered
from tests.models import export, lower, values


def accumulating():
    return export(lambda s, x: s.total.add_(x) * 2, values(4), total=torch.zeros(4))


def saved_targets(edge):
    return {read_lowered(m).ios for name in edge.methods for m in coreml_delegates(edge.exported_program(name))}


def test_explain_says_what_the_lowering_does():
    program = accumulating()
    before = [dict(node.meta) for node in program.graph.nodes]
    (node,) = (node for node in program.graph.nodes if node.name == "add_")
    answer, plan = engine.explain(node, program=program), lower(program, None).plan
    assert "runs in Core ML, in delegate 0 at iOS18" in answer and "total is Core ML state" in answer
    assert (answer.to_dict()["target"], answer.to_dict()["placement"]) == (plan.target, plan.nodes[0].placement)
    assert "iOS18" in engine.explain(node) and "CPU" not in engine.explain(node)
    assert [node.meta.keys() for node in program.graph.nodes] == [meta.keys() for meta in before]


def test_explain_answers_for_an_op_that_is_named_like_a_buffer():
    program = export(lambda s, x: x[:, s.index], values(2, 70), index=torch.arange(4) ** 2)
    (node,) = (node for node in program.graph.nodes if node.name == "index")
    assert "runs in Core ML" in engine.explain(node, "ios18", program=program)


@pytest.mark.slow
@pytest.mark.parametrize("as_given", [lambda p: p, lambda p: to_edge(p).exported_program()])
def test_explain_follows_a_node_to_its_pieces_and_a_changed_rule(as_given, rule_file):
    program = as_given(export(lambda s, x: x.triu().asinh(), values(4, 4)))
    last = list(program.graph.nodes)[-2]
    assert "runs on the CPU" in engine.explain(last, program=program)
    assert "runs in Core ML" in engine.explain(last, program=program, fix=True)
    inside = [engine.explain(node, program=program).to_dict().get("placement") for node in program.graph.nodes]
    assert set(inside[1:-2]) == {"coreml"}
    with pytest.raises(EngineError, match="not a node of this program"):
        engine.explain(list(accumulating().graph.nodes)[-2], program=program)


@pytest.mark.parametrize(("pack", "second"), [("ios18", torch.asinh), ("ios17", torch.sinh)])
def test_a_partitioner_for_each_method_settles_sharing_as_one_would(pack, second):
    programs = {
        "a": export(lambda s, x: x.cos(), values(4)),
        "b": export(lambda s, x: second(x.cos()).sin(), values(4)),
    }
    ours = {name: [RulesPartitioner(pack)] for name in programs}
    edge = to_edge_transform_and_lower(programs, partitioner=ours)
    assert saved_targets(edge) == {int(pack[3:])}
    for name, (partitioner,) in ours.items():
        assert [plan.method for plan in partitioner.plans] == [name]
        assert "do not share weights" in partitioner.plan.notes[0]


@pytest.mark.parametrize("shared", [True, False])
def test_every_method_is_planned_for_the_programs_target(shared):
    programs = {"a": export(lambda s, x: x + torch.arange(4.0).asinh(), values(4)), "b": accumulating()}
    first = RulesPartitioner()
    ours = {"a": [first], "b": [first if shared else RulesPartitioner()]}
    edge = to_edge_transform_and_lower(programs, partitioner=ours)
    assert saved_targets(edge) == {18}
    assert {plan.target for (partitioner,) in ours.values() for plan in partitioner.plans} == {"iOS18"}
    assert list(first.settings._rulebooks) == [18]


def test_two_targets_for_one_program_are_an_error():
    programs = dict.fromkeys("ab", export(lambda s, x: x.cos(), values(4)))
    with pytest.raises(EngineError, match="iOS17 for a and iOS18 for b"):
        to_edge_transform_and_lower(
            programs, partitioner={"a": [RulesPartitioner("ios17")], "b": [RulesPartitioner("ios18")]}
        )


def test_a_partitioner_can_be_pickled_before_and_after_use(rule_file):
    mine = rule_file("rules: [{id: mine, summary: s, ops: [aten.cos], when: self.rank > 0.5, verdict: cpu}]")
    program = export(lambda s, x: x.cos().sin(), values(4))
    partitioner = pickle.loads(pickle.dumps(RulesPartitioner(["ios17", mine], fix=True)))
    mine.unlink()
    to_edge_transform_and_lower(program, partitioner=[partitioner])
    assert partitioner.plan.nodes[0].findings[0].rule == "mine"
    for again in pickle.loads(pickle.dumps(partitioner)), copy.deepcopy(partitioner):
        assert again.plan == partitioner.plan
        to_edge_transform_and_lower(program, partitioner=[again])
        assert again.plan == partitioner.plan


def test_a_lowering_error_is_an_engine_error():
    with pytest.raises(EngineError) as raised:
        lower(export(lambda s, x: x.asinh(), values(4)), lower_full_graph=True)
    assert isinstance(raised.value, LoweringError)


def head():
    return export(lambda s, x: s.head(x), values(2, 4), head=nn.Tanh())


@pytest.mark.parametrize(
    ("first", "second"), [("modules: [head]", "when: result.rank > 0"), ("when: result.rank > 0", "modules: [head]")]
)
def test_the_later_conversion_wins(rule_file, first, second):
    rule = "{id: %s, summary: s, ops: [torch.ops.aten.tanh.default], verdict: repair, convert: mil.%s(x=self), %s}"
    path = rule_file(f"rules: [{rule % ('a', 'sin', first)}, {rule % ('b', 'cos', second)}]")
    ops = lower(head(), ["ios18", path], right=False, trial=False).mil_ops()
    assert "cos" in ops and "sin" not in ops


def test_a_module_pattern_that_matches_nothing_is_named(rule_file):
    path = rule_file("rules: [{id: mine, summary: s, modules: [haed, 'he*'], verdict: warn}]")
    (note,) = lower(head(), ["ios18", path]).plan.notes
    assert "mine" in note and "'haed' matches no module; did you mean 'head'?" in note


REWRITE = "rules: [{id: mine, summary: s, ops: [aten.%s], verdict: repair, rewrite: {%s}}]"


def test_a_rewrite_is_made_once_on_a_static_graph(rule_file):
    path = rule_file(REWRITE % ("leaky_relu", "negative_slope: negative_slope * 2"))
    program = export(lambda s, x: nn.functional.leaky_relu(x, 0.25), values(4))
    lowered = lower(program, ["ios18", path], right=False, trial=False)  # The check would reject it.
    (op,) = (op for op in lowered.saved()[0].function.operations if op.op_type == "leaky_relu")
    assert op.alpha.val == 0.5 and [(f.rule, f.verdict) for f in lowered.plan.nodes[0].findings] == [("mine", "repair")]


def test_a_rewrite_that_comes_too_late_says_so(rule_file):
    partitioner = RulesPartitioner(["ios18", rule_file(REWRITE % ("leaky_relu", "negative_slope: 0.5"))])
    to_edge(export(lambda s, x: nn.functional.leaky_relu(x, 0.25), values(4))).to_backend(partitioner)
    (finding,) = partitioner.plan.nodes[0].findings
    assert finding.verdict == "warn" and "was not made" in finding.reason


@pytest.mark.parametrize("convert", ["mil.cos(x=self.shape[7])", "mil.reduce_sum(x=self)", "stock(self='text')"])
def test_a_broken_conversion_is_blamed_on_its_rule(rule_file, convert):
    path = rule_file(f'rules: [{{id: mine, summary: s, ops: [aten.tanh], verdict: repair, convert: "{convert}"}}]')
    (finding,) = lower(head(), ["ios18", path]).findings("cpu")
    assert (finding.rule, finding.evidence, finding.draft) == ("mine", [], None)
    assert "`convert:`" in finding.reason and "mine.yaml:1" in finding.help
