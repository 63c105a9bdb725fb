"""Every example of every bundled rule, each repair on generated programs, and a proof that each fault remains."""

import pytest

from engine import load_rules
from engine.authoring.tester import Generation, RuleTester

RULES = load_rules("ios18")
TESTER = RuleTester(RULES, Generation(effort=0.1))
REPRODUCED = [rule for rule in RULES if any(evidence.grade == "reproduced" for evidence in rule.spec.evidence)]
REPAIRS = [rule for rule in RULES if TESTER.coverage(rule)]


def first_firing(rule):
    return next(position for position, example in enumerate(rule.spec.examples) if example.fires)


def failures(results):
    return [result for result in results if result.status != "passed"]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.id)
def test_the_first_example_that_fires(rule):
    assert TESTER.missing_examples(rule) == []
    assert failures(TESTER.examples(rule, [first_firing(rule)])) == []


@pytest.mark.further_examples
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.id)
def test_the_other_examples(rule):
    assert failures(TESTER.examples(rule, set(range(len(rule.spec.examples))) - {first_firing(rule)})) == []


@pytest.mark.further_examples
@pytest.mark.parametrize("rule", REPAIRS, ids=lambda rule: rule.id)
def test_generated_programs(rule):
    results = list(TESTER.generated(rule, TESTER.coverage(rule)))
    assert [result for result in results if result.status == "failed"] == []


@pytest.mark.audit
@pytest.mark.parametrize("rule", REPRODUCED, ids=lambda rule: rule.id)
def test_the_fault_is_still_there_without_the_rule(rule):
    assert any(result.status == "passed" for result in TESTER.audit(rule))
