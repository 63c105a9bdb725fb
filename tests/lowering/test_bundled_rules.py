"""Every example of every bundled rule, and a proof that each reproduced fault is still there."""

import pytest

from engine import load_rules
from engine.authoring.testing import coverage_gaps
from engine.authoring.trying import ExampleRun

RULES = load_rules("ios18")
REPRODUCED = [rule for rule in RULES if any(evidence.grade == "reproduced" for evidence in rule.spec.evidence)]


def firing(rule):
    return [position for position, example in enumerate(rule.spec.examples) if example.fires]


def failures(rule, positions):
    outcomes = [ExampleRun(rule, RULES, position).test() for position in positions]
    return [outcome for outcome in outcomes if outcome.status != "passed"]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.id)
def test_the_first_example_that_fires(rule):
    assert coverage_gaps(rule) == []
    assert failures(rule, firing(rule)[:1]) == []


@pytest.mark.further_examples
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.id)
def test_the_other_examples(rule):
    assert failures(rule, [n for n in range(len(rule.spec.examples)) if n != firing(rule)[0]]) == []


@pytest.mark.audit
@pytest.mark.parametrize("rule", REPRODUCED, ids=lambda rule: rule.id)
def test_the_fault_is_still_there_without_the_rule(rule):
    assert any(ExampleRun(rule, RULES, position).fault_without_rule() for position in firing(rule))
