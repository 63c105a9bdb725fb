"""The trial conversion, shown by turning off the rule that would have foreseen each crash."""

import pytest
import torch
from torch.nn import functional

from engine import load_rules
from engine.authoring.tester import run_rule_sets
from engine.backend.coreml.conversion import trial
from engine.driver.pipeline.selftest import check_libraries
from engine.graph.planning.draft_file import drafted_rules, rule_file_text
from engine.language.rules.rulebook import Rulebook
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


@pytest.mark.slow
def test_drafts_pass_engine_test_and_make_the_trial_unnecessary(rule_file):
    path = rule_file(rule_file_text(drafted_rules([lower(crashing(), **OFF).plan])))
    assert [o.status for o in run_rule_sets([load_rules(path)], [], False, print)] == ["passed", "passed"]
    assert lower(crashing(), ["ios18", path], trial=False, **OFF).rules("cpu") == {"sin-fails-to-convert"}


def test_each_distinct_call_is_tried_once(monkeypatch):
    check_libraries()
    tried, real = [], trial.convert_call
    monkeypatch.setattr(trial, "convert_call", lambda call, *rest: tried.append(call.target_name) or real(call, *rest))
    lower(export(lambda s, x: x.cos().sin().cos().sin().cos(), values(4)))
    assert tried == ["aten.cos.default", "aten.sin.default"]


def test_an_op_with_many_results_is_checked_once(monkeypatch):
    checked, real = [], Rulebook.apply

    def apply(rulebook, rule, subject, op, *point):
        checked.extend([rule.rule.id] * (op == "mil.split" and point == (trial.PARTITIONING,)))
        return real(rulebook, rule, subject, op, *point)

    monkeypatch.setattr(Rulebook, "apply", apply)
    lower(export(lambda s, x: sum(x.split(1)), values(8, 2)))
    assert checked and len(checked) == len(set(checked))
