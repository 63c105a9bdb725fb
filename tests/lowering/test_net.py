"""The trial conversion, shown by turning off the rule that would have foreseen each crash."""

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from torch.nn import functional

from engine import RulesPartitioner, load_rules
from engine.authoring.drafting import drafted_rules, rule_file_text
from engine.authoring.testing import run_rule_sets
from engine.lowering import trial
from engine.lowering.pipeline import lower_program
from engine.reference.tolerance import Tolerance
from engine.reference.verifying import verify_lowered
from tests.models import export, lower, values


def crashing():
    return export(
        lambda s, x, i: (i.sin() + functional.pad(x, (1, 1), mode="circular")).cos(), values(1, 2, 4), torch.arange(6)
    )


OFF = {"ignore": ["float-only-op", "pad-mode"]}


def test_a_crash_no_rule_foresaw_is_left_outside_or_decomposed():
    lowered = lower(crashing(), **OFF)
    assert lowered.on_cpu == ["sin"]
    (refusal,) = lowered.findings("cpu")
    assert refusal.rule == "trial-conversion" and "type domain" in refusal.reason
    assert "Pad mode" in lowered.findings("decompose")[0].reason
    with pytest.raises(ValueError, match=r"type domain|Pad mode"):
        lower(crashing(), trial=False, **OFF)


def test_a_wrong_shape_is_caught():
    lowered = lower(export(lambda s, x: x.diagonal() * 2, values(4, 4)), ignore=["diagonal"])
    assert "shape [4, 4] where torch gives [4]" in lowered.findings("cpu")[0].reason


def test_drafts_pass_engine_test_and_replace_the_net(rule_file):
    path = rule_file(rule_file_text(drafted_rules([lower(crashing(), **OFF).plan])))
    assert [o.status for o in run_rule_sets([load_rules(path)], [], False, print)] == ["passed", "passed"]
    assert lower(crashing(), ["ios18", path], trial=False, **OFF).rules("cpu") == {"sin-fails-to-convert"}


def test_each_distinct_call_is_tried_once(monkeypatch):
    tried, real = [], trial.convert_call
    monkeypatch.setattr(trial, "convert_call", lambda call, *rest: tried.append(call.target_name) or real(call, *rest))
    lower(export(lambda s, x: x.cos().sin().cos().sin().cos(), values(4)))
    assert tried == ["aten.cos.default", "aten.sin.default"]


def test_lower_recovers_from_a_crash_in_a_pass():
    program = export(lambda s, x: x * s.g + s.b, values(1, 1, 4, 4), g=values(1, 5, 1, 1), b=values(1, 5, 1, 1))
    options = {"rules": "ios18", "ignore": ["scale-shift-fusion"]}
    with pytest.raises(ValueError):
        to_edge_transform_and_lower(program, partitioner=[RulesPartitioner(**options)])
    edge, partitioner = lower_program(program, **options)
    assert partitioner.plan.partitions[0].skipped_passes == ["common::fuse_elementwise_to_batchnorm"]
    assert [f.rule for node in partitioner.plan.nodes for f in node.findings] == ["mil-pass-crash"]
    assert verify_lowered(program, edge.exported_program(), Tolerance("fp16")).passed
