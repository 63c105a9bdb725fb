"""The tool that breaks rules on purpose."""

from engine import load_rules
from tools.mutate_rules import CAUGHT, judge, mutants_of


def test_a_repair_with_another_sign_is_caught():
    rules = load_rules("ios18")
    mutant = next(mutant for mutant in mutants_of(rules["softplus-float16"]) if mutant.kind == "sign")
    assert judge(mutant.rule, rules, seed=0) == CAUGHT
