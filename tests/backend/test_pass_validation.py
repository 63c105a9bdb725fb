"""Pass validation, through a bare partitioner. `lower` also checks the values."""

import numpy as np
import pytest
import torch
from coremltools.converters.mil.mil.passes.pass_registry import PASS_REGISTRY
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.exir import to_edge_transform_and_lower
from torch import nn

import engine
from engine import LoweringError, RulesPartitioner, load_rules
from engine.authoring.tester import run_rule_sets
from engine.backend.coreml.packages import coreml_delegates, read_lowered
from engine.graph.planning.draft_file import drafted_rules, rule_file_text
from engine.numerics.interpreter.execution import Interpreter
from tests.models import export, lower, values


def break_pass(monkeypatch, name, damage):
    kind = type(PASS_REGISTRY[name])
    real = kind.apply
    monkeypatch.setattr(kind, "apply", lambda self, prog: (real(self, prog), damage(prog.functions["main"])))


def nudge_a_weight(function):
    """In place, so that the ops stay as they are and a second conversion would inherit it."""
    for op in function.operations:
        if op.op_type == "linear" and op.weight.val is not None:
            op.weight.val[...] *= np.asarray(1.03, op.weight.val.dtype)


def crash(function):
    raise IndexError("broken on purpose")


def layers(example=None):
    torch.manual_seed(0)
    return export(
        lambda s, x: s.fc(x).tanh(), values(2, 8) if example is None else example, fc=nn.Linear(8, 8, bias=False)
    )


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize(
    "name", ["common::fuse_prelu", "common::topological_reorder", "mil_backend::fuse_activation_silu"]
)
def test_a_pass_that_no_rule_knows_is_left_out_if_it_changes_values(monkeypatch, name, precision):
    break_pass(monkeypatch, name, nudge_a_weight)
    lowered = lower(layers(), precision=precision)
    assert lowered.verify(atol=0.004).passed
    (finding,) = lowered.findings("repair")
    assert finding.rule == "mil-pass-changes-values" and name in finding.reason
    assert lowered.plan.partitions[0].skipped_passes == [name]
    assert not lower(layers(), precision=precision, trial=False, right=False).verify(atol=0.004).passed


def test_an_example_of_zeros_does_not_hide_it(monkeypatch):
    break_pass(monkeypatch, "common::fuse_prelu", nudge_a_weight)
    assert lower(layers(torch.zeros(2, 8))).rules("repair") == {"mil-pass-changes-values"}


def test_a_later_delegate_is_run_on_valid_indices(monkeypatch):
    break_pass(monkeypatch, "common::fuse_prelu", nudge_a_weight)
    program = export(
        lambda s, x, i: s.fc(x.cos().asinh()[i + 1 - 9] * x.sin()[:2]),
        values(4, 8),
        torch.tensor([8, 11]),
        fc=nn.Linear(8, 8),
    )
    plan = lower(program).plan
    assert [p.skipped_passes for p in plan.partitions] == [[], ["common::fuse_prelu"]] and plan.notes == []


def test_two_broken_passes_are_both_left_out(monkeypatch):
    break_pass(monkeypatch, "common::fuse_prelu", crash)
    break_pass(monkeypatch, "common::fuse_stack_split", nudge_a_weight)
    assert lower(layers()).rules("repair") == {"mil-pass-crash", "mil-pass-changes-values"}


def test_losing_the_float16_pass_is_a_warning(monkeypatch):
    break_pass(monkeypatch, "common::add_fp16_cast", crash)
    assert "computes in float32" in lower(layers()).findings("warn")[0].reason


def test_a_crash_that_skipping_passes_cannot_avoid_is_a_lowering_error(monkeypatch):
    break_pass(monkeypatch, "common::lower_complex_dialect_ops", crash)
    with pytest.raises(LoweringError, match=r"(?s)cannot convert.*lower_complex_dialect_ops crashed"):
        lower(export(lambda s, x: torch.fft.irfft(torch.fft.rfft(x)), values(2, 8)), ignore=["fft-as-products"])


def test_the_plan_says_where_the_program_could_not_be_run():
    (note,) = lower(export(lambda s, x: x + torch.randn(4), values(4)), right=False).plan.notes
    assert "not all its MIL passes were checked" in note and "random_normal" in note
    assert lower(export(lambda s, x: torch.fft.irfft(torch.fft.rfft(x)), values(2, 8))).plan.notes == []


REAL_FAULTS = {
    "scale-shift-fusion": ("mil-pass-crash", lambda s, x: (x[:, :1] * s.g + s.g.cos()).sin()),
    "conv-scale-fusion": ("mil-pass-changes-values", lambda s, x: (3.0 / (s.conv(x) + 20)).sin()),
}


@pytest.mark.parametrize("rule", REAL_FAULTS)
def test_a_real_fault_is_found_and_its_draft_makes_validation_unnecessary(rule_file, rule):
    found, body = REAL_FAULTS[rule]
    program = export(body, values(1, 2, 4, 4), g=values(1, 5, 1, 1), conv=nn.Conv2d(2, 2, 1))
    plan = lower(program, precision="fp32", ignore=[rule]).plan
    (node,) = (node for node in plan.nodes if any(finding.rule == found for finding in node.findings))
    assert "sin" not in node.op and "models.py" in node.source
    (draft,) = drafted_rules([plan])
    path = rule_file(rule_file_text([draft | {"id": rule}]))  # In place of the bundled rule.
    assert [outcome.status for outcome in run_rule_sets([load_rules(path)], [], True, print)] == ["passed", "passed"]
    assert rule in lower(program, ["ios18", path], "fp32", trial=False).rules("repair")


@pytest.mark.parametrize(
    ("body", "example"),
    [
        (lambda s, x: (s.b - x @ s.w, s.b - x @ s.w), values(1, 2, 2, 32)),
        (lambda s, x: [3 / s.conv(x)], values(1, 32, 8, 8).abs()),
    ],
)
def test_repairs_survive_the_weight_quantizer(body, example):
    conv = nn.Conv2d(32, 32, 1).requires_grad_(False)
    conv.weight.abs_()
    program = export(body, example, w=values(32, 32), b=values(32) * 9, conv=conv)
    config = {"mode": "linear_symmetric", "dtype": "int8", "weight_threshold": 2048}
    partitioner = RulesPartitioner(
        "ios18", compile_specs=CoreMLBackend.generate_compile_specs(op_linear_quantizer_config=config), trial=False
    )
    (module,) = coreml_delegates(to_edge_transform_and_lower(program, partitioner=[partitioner]).exported_program())
    saved = read_lowered(module)
    assert sorted(saved.outputs) == sorted({variable.name for variable in saved.function.outputs})
    found = Interpreter(saved.function).run({saved.inputs[0]: example})
    for got, want in zip(found, program.module()(example), strict=True):
        assert torch.allclose(got, want, rtol=0.02, atol=0.1)


def test_a_guards_finding_and_its_near_miss_reach_explain():
    program = export(lambda s, x: s.head(x) + 1.0, values(3, 4), head=nn.Linear(4, 1))
    text = engine.explain(list(program.graph.nodes)[-2], "ios18", program=program, unfolded=True)
    assert "repair: scalar-bias-fusion" in text and "rules/passes/products.yaml" in text
    assert "matmul-bias-fusion: false that it matches" in text and "but found" in text
