"""`engine test`: runs rules' examples through a real export, and checks their conversions against eager."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from engine.authoring.export_cache import many_small_programs
from engine.authoring.schemas import check_against_schema
from engine.authoring.trying import ExampleRun, Inconclusive, RuleTestResult
from engine.coreml.language import check_rules
from engine.rules.files import Rule
from engine.rules.ruleset import RuleSet, check_ids


def run_rule_sets(
    loaded: list[RuleSet], only: list[str], audit: bool, step: Callable[[str], None]
) -> list[RuleTestResult]:
    """Bundled rules that a user's file only includes are not tested again."""
    work = []
    for rules in map(check_rules, loaded):
        check_against_schema(rules.files)
        work += [(rule, rules) for rule in [rule for rule in rules if not rule.bundled] or rules]
    check_ids("--rule", only, [rule.id for rule, _ in work])
    work = [(rule, rules) for rule, rules in work if not only or rule.id in only]
    outcomes: list[RuleTestResult] = []
    with many_small_programs():
        for number, (rule, rules) in enumerate(work, start=1):
            step(f"{rule.id} ({number} of {len(work)})")
            outcomes += [*check_rule(rule, rules), *(audit_rule(rule, rules) if audit else ())]
    return outcomes


def check_rule(rule: Rule, rules: RuleSet) -> Iterator[RuleTestResult]:
    if not rule.spec.examples:
        yield RuleTestResult(rule.id, rule.place, "failed" if rule.bundled else "note", "it has no examples")
    elif rule.bundled and (gaps := coverage_gaps(rule)):
        yield RuleTestResult(rule.id, rule.place, "failed", f"it lacks {', '.join(gaps)}")
    for position in range(len(rule.spec.examples)):
        yield ExampleRun(rule, rules, position).test()


def audit_rule(rule: Rule, rules: RuleSet) -> Iterator[RuleTestResult]:
    """With the rule off, each firing example should still crash or give wrong values."""
    if not any(evidence.grade == "reproduced" for evidence in rule.spec.evidence):
        return
    runs = [ExampleRun(rule, rules, position) for position, example in enumerate(rule.spec.examples) if example.fires]
    outcomes = [_audit(run) for run in runs if run.applies]
    if outcomes and all(outcome.status == "note" for outcome in outcomes):
        yield RuleTestResult(
            rule.id, rule.place, "stale", "with the rule off, its examples lower and give the right values"
        )
    else:
        yield from outcomes


def _audit(run: ExampleRun) -> RuleTestResult:
    try:
        fault = run.fault_without_rule()
    except Inconclusive as error:
        return run.outcome("failed", f"the audit shows nothing, since {error}")
    if fault:
        return run.outcome("passed", f"without it: {fault}")
    return run.outcome("note", "this example is right without it")


def coverage_gaps(rule: Rule) -> list[str]:
    examples = rule.spec.examples
    quiet = [example for example in examples if example.fires is False]
    gaps = ["an example that fires"] * (len(quiet) == len(examples)) + ["a near miss"] * (not quiet)
    gaps += [f"an example that fires {case}" for case in rule.spec.cases if all(case not in e.cases for e in examples)]
    return gaps + [f"a near miss for {case}" for case in rule.spec.cases if all(case not in e.near for e in quiet)]
