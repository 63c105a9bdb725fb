"""The tool that breaks rules on purpose."""

import pytest

from engine import load_rules
from engine.numerics.criterion import Criterion
from tools.mutate_rules import CAUGHT, MISSED, judge, mutants_of

RULES = load_rules("ios18")


def mutant_of(rule, kind):
    return next(mutant for mutant in mutants_of(RULES[rule]) if mutant.kind == kind).rule


@pytest.mark.parametrize(("rule", "kind"), [("softplus-float16", "sign"), ("overlapping-fold", "infinity")])
def test_a_broken_repair_is_caught(rule, kind):
    assert judge(mutant_of(rule, kind), RULES, seed=0) == CAUGHT


def test_a_blind_checker_cannot_call_a_broken_repair_harmless(monkeypatch):
    monkeypatch.setattr(Criterion, "problem", lambda *_: None)
    assert judge(mutant_of("overlapping-fold", "infinity"), RULES, seed=0) == MISSED
