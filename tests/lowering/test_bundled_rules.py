"""Every example of every bundled rule, as `engine test --audit` runs them."""

import pytest

from engine import load_rules
from engine.authoring.testing import audit_rule, check_rule

RULES = load_rules("ios18")
REPRODUCED = [rule for rule in RULES if any(evidence.grade == "reproduced" for evidence in rule.spec.evidence)]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.id)
def test_examples(rule):
    assert [outcome for outcome in check_rule(rule, RULES) if outcome.status != "passed"] == []


@pytest.mark.audit
@pytest.mark.parametrize("rule", REPRODUCED, ids=lambda rule: rule.id)
def test_the_fault_is_still_there_without_the_rule(rule):
    assert "passed" in [outcome.status for outcome in audit_rule(rule, RULES)]
