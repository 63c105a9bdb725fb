"""`engine test`: lowers each rule's examples, and tries its repair on programs generated from its own text."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from engine.authoring.coverage import Coverage, can_be_missed
from engine.authoring.docgen.schemas import check_against_schema
from engine.authoring.examples.example_runner import ExampleRun, Inconclusive, RuleTestResult
from engine.authoring.export_cache import many_small_programs
from engine.authoring.fuzz.oracle import Rulebooks
from engine.authoring.fuzz.search import Search
from engine.backend.coreml import internals
from engine.backend.coreml.vocabulary import check_rules
from engine.errors import EngineError, first_line
from engine.language.rules.rule_file import Rule
from engine.language.rules.ruleset import RuleSet
from engine.language.rules.versions import TARGETS
from engine.process_settings import silence

# How many times as many programs are tried on a user's own rule, which no long run has seen, and in a long run.
_OWN_RULE, _LONG_RUN = 5, 4
# A long run goes on after a failure, and reports this many for a rule.
_MOST_FAILURES = 5


@dataclass(frozen=True)
class Generation:
    """How the generated programs are drawn. The same settings always give the same programs."""

    seed: int = 0
    long: bool = False
    # Multiplies their number.
    effort: float = 1


def run_rule_sets(
    loaded: list[RuleSet],
    only: list[str],
    audit: bool,
    step: Callable[[str], None],
    generation: Generation | None = None,
) -> list[RuleTestResult]:
    work = []
    for rules in map(check_rules, loaded):
        check_against_schema(rules.files)
        tester = RuleTester(rules, generation or Generation())
        work += [(rule, tester) for rule in rules.own_or_all]
    work = [(rule, tester) for rule, tester in work if not only or rule.id in only]
    results: list[RuleTestResult] = []
    with many_small_programs(), silence():
        for number, (rule, tester) in enumerate(work, start=1):
            step(f"{rule.id} ({number} of {len(work)})")
            try:
                for result in itertools.chain(tester.test(rule), tester.audit(rule) if audit else ()):
                    results.append(result)
            except EngineError:
                raise
            except Exception as error:  # The results of a long run must not be lost with it.
                place = traceback.extract_tb(error.__traceback__)[-1]
                crash = f"its test crashed in {place.name} ({first_line(error)})"
                results.append(RuleTestResult(rule.id, rule.place, "failed", crash))
                results += [RuleTestResult(rule.id, rule.place, "skipped", "the test crashed", audit=True)] * audit
    return results


class RuleTester:
    """Each method yields its results one by one, so that a caller may stop at the first that it needs."""

    def __init__(self, rules: RuleSet, generation: Generation) -> None:
        self._rules, self._generation, self._rulebooks = rules, generation, Rulebooks(rules)

    def test(self, rule: Rule) -> Iterator[RuleTestResult]:
        if not rule.spec.examples:
            yield RuleTestResult(rule.id, rule.place, "failed" if rule.bundled else "note", "it has no examples")
        elif rule.bundled and (missing := self.missing_examples(rule)):
            yield RuleTestResult(rule.id, rule.place, "failed", f"it lacks {', '.join(missing)}")
        coverage = self.coverage(rule)
        yield from self.examples(rule, range(len(rule.spec.examples)), coverage)
        if coverage:
            yield from self.generated(rule, coverage)
            if unreached := coverage.unreached():
                yield RuleTestResult(rule.id, rule.place, "note", f"no test reached {', '.join(unreached)}")

    def coverage(self, rule: Rule) -> Coverage | None:
        """None for a rule that has no `replace` or `convert`, or that is for other releases of the libraries."""
        if not rule.spec.applies.fits_libraries(internals.environment(TARGETS[0], "fp16")):
            return None
        coverage = Coverage(rule, self._rules)
        return coverage if coverage.repairs else None

    def examples(
        self, rule: Rule, positions: Iterable[int], coverage: Coverage | None = None
    ) -> Iterator[RuleTestResult]:
        for position in positions:
            run = ExampleRun(rule, self._rules, position)
            yield run.test()
            if coverage:
                coverage.reached.update(run.reached)

    def search(self, rule: Rule, coverage: Coverage) -> Search:
        generation = self._generation
        effort = generation.effort * (_LONG_RUN if generation.long else 1) * (1 if rule.bundled else _OWN_RULE)
        return Search(rule, self._rulebooks, coverage, generation.seed, effort, generation.long)

    def generated(self, rule: Rule, coverage: Coverage) -> Iterator[RuleTestResult]:
        """Yields failures, and a note if the repair was applied to a program on which it could not be compared."""
        search, most = self.search(rule, coverage), _MOST_FAILURES if self._generation.long else 1
        for found in itertools.islice(search.counterexamples(), most):
            yield RuleTestResult(rule.id, rule.place, "failed", found.problem, found.example)
        if search.unvalidated:
            detail = f"its repair is unchecked on some generated programs, since {search.unvalidated}"
            yield RuleTestResult(rule.id, rule.place, "note", detail)

    def audit(self, rule: Rule) -> Iterator[RuleTestResult]:
        """With the rule off, a firing example should still crash or give wrong values."""
        firing = [ExampleRun(rule, self._rules, n) for n, example in enumerate(rule.spec.examples) if example.fires]
        runs = [run for run in firing if run.applies and not run.example.missing_library]
        obstacles = {
            "no evidence is graded `reproduced`": all(each.grade != "reproduced" for each in rule.spec.evidence),
            "no example fires": not firing,
            "the installed libraries cannot run the examples": not runs,
        }
        if why := next((why for why, holds in obstacles.items() if holds), None):
            yield RuleTestResult(rule.id, rule.place, "skipped", why, audit=True)
        else:
            yield from (replace(result, audit=True) for result in self._audit_examples(rule, runs))

    def _audit_examples(self, rule: Rule, runs: list[ExampleRun]) -> Iterator[RuleTestResult]:
        results = map(_audit, runs)
        without_fault: list[RuleTestResult] = []
        for result in results:
            if result.status != "note":
                yield from itertools.chain([result], without_fault, results)
                return
            without_fault.append(result)
        if without_fault:
            problem = "with the rule off, its examples lower and give the right values"
            yield RuleTestResult(rule.id, rule.place, "stale", problem)

    def missing_examples(self, rule: Rule) -> list[str]:
        """What a bundled rule must have: an example that fires and one that does not, and so for each case."""
        examples, compiled = rule.spec.examples, Coverage(rule, self._rules).compiled
        quiet = [example for example in examples if example.fires is False]
        missing = ["an example that fires"] * (len(quiet) == len(examples)) + ["a near miss"] * (not quiet)
        for branch in (branch for branch in compiled.branches if branch.name):
            if all(branch.name not in example.cases for example in examples):
                missing.append(f"an example that fires {branch.name}")
            if can_be_missed(compiled, branch) and all(branch.name not in example.near for example in quiet):
                missing.append(f"a near miss for {branch.name}")
        return missing


def _audit(run: ExampleRun) -> RuleTestResult:
    try:
        fault = run.fault_without_rule()
    except Inconclusive as error:
        return run.outcome("failed", f"the audit shows nothing, since {error}")
    if fault:
        return run.outcome("passed", f"without it: {fault}")
    return run.outcome("note", "this example is right without it")
