"""`engine test`: runs rules' examples through a real export, and checks their conversions against eager."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from engine.authoring.examples import BuiltExample
from engine.authoring.schemas import check_against_schema
from engine.errors import EngineError, LimitError, first_line
from engine.facts.mil import MilOp, MilProgram
from engine.lowering import internals, specs
from engine.lowering.language import check_rules
from engine.lowering.pipeline import lower_program, plan_program
from engine.lowering.settings import Settings
from engine.planning.plan import Finding, Plan
from engine.reference.neural_engine import judge_lowered, judge_op
from engine.reference.tolerance import Tolerance
from engine.reference.verifying import verify_lowered
from engine.rules.files import Rule
from engine.rules.ruleset import RuleSet, check_ids


@dataclass(frozen=True)
class Outcome:
    rule: str
    place: str
    status: Literal["passed", "failed", "stale", "note"]
    detail: str = ""


def run_rule_sets(loaded: list[RuleSet], only: list[str], audit: bool, step: Callable[[str], None]) -> list[Outcome]:
    """Bundled rules that a user's file only includes are not tested again."""
    work = []
    for rules in map(check_rules, loaded):
        check_against_schema(rules.files)
        work += [(rule, rules) for rule in [rule for rule in rules if not rule.bundled] or rules]
    check_ids("--rule", only, [rule.id for rule, _ in work])
    work = [(rule, rules) for rule, rules in work if not only or rule.id in only]
    outcomes: list[Outcome] = []
    with internals.many_small_programs():
        for number, (rule, rules) in enumerate(work, start=1):
            step(f"{rule.id} ({number} of {len(work)})")
            outcomes += [*check_rule(rule, rules), *(audit_rule(rule, rules) if audit else ())]
    return outcomes


def check_rule(rule: Rule, rules: RuleSet) -> Iterator[Outcome]:
    """`rules` holds the rule, and is laid over the bundled pack of each example's target."""
    if not rule.spec.examples:
        yield Outcome(rule.id, rule.place, "failed" if rule.bundled else "note", "it has no examples")
    elif rule.bundled and (gaps := coverage_gaps(rule)):
        yield Outcome(rule.id, rule.place, "failed", f"it lacks {', '.join(gaps)}")
    for position in range(len(rule.spec.examples)):
        yield _Run(rule, rules, position).test()


def audit_rule(rule: Rule, rules: RuleSet) -> Iterator[Outcome]:
    """With the rule off, each firing example should still crash or give wrong values."""
    if not any(evidence.grade == "reproduced" for evidence in rule.spec.evidence):
        return
    runs = [_Run(rule, rules, position) for position, example in enumerate(rule.spec.examples) if example.fires]
    faults = {run: run.fault_without_rule() for run in runs if run.applies}
    if faults and not any(faults.values()):
        yield Outcome(rule.id, rule.place, "stale", "with the rule off, its examples lower and give the right values")
        return
    for run, fault in faults.items():
        yield (
            run.outcome("passed", f"without it: {fault}")
            if fault
            else run.outcome("note", "this example is right without it")
        )


def coverage_gaps(rule: Rule) -> list[str]:
    examples = rule.spec.examples
    quiet = [example for example in examples if example.fires is False]
    gaps = ["an example that fires"] * (len(quiet) == len(examples)) + ["a near miss"] * (not quiet)
    gaps += [f"an example that fires {case}" for case in rule.spec.cases if all(e.fires != case for e in examples)]
    return gaps + [f"a near miss for {case}" for case in rule.spec.cases if all(case not in e.near for e in quiet)]


class _Run:
    def __init__(self, rule: Rule, rules: RuleSet, position: int) -> None:
        self.rule, self.example = rule, BuiltExample(rule, position)
        ios, precision = self.example.ios, self.example.precision
        # The net is off, so that the rules alone are judged.
        self.options = {
            "rules": [f"ios{ios}", replace(rules, target=None)],
            "compile_specs": specs.specs_for(precision),
            "trial": False,
        }
        libraries = rule.spec.applies.model_copy(update={"ios": None, "precision": None})
        self.applies = libraries.holds(internals.environment(ios, precision))

    def outcome(self, status: Any, detail: str = "") -> Outcome:
        return Outcome(self.rule.id, f"{self.example.where.file}:{self.example.where.line}", status, detail)

    def test(self) -> Outcome:
        if not self.applies:
            return self.outcome("note", f"skipped: the rule is for {self.rule.spec.applies}")
        try:
            problem = self._problem()
        except LimitError:
            raise
        except Exception as error:
            problem = getattr(error, "problem", None) or first_line(error)
        return self.outcome("failed", problem) if problem else self.outcome("passed")

    def _problem(self) -> str | None:
        spec = self.rule.spec
        if spec.scope == "mil":
            return self._mismatch(self._mil_findings())
        program = self.example.export()
        if not self.example.spec.fires or spec.verdict != "repair":
            if problem := self._mismatch(_findings(plan_program(program, **self.options)[0])):
                return problem
            case = spec.cases.get(str(self.example.spec.fires))
            if not (
                self.example.spec.fires and spec.has_fix and any(p and (p.convert or p.passes) for p in (spec, case))
            ):
                return None
        edge, partitioner = lower_program(program, **self.options, fix=[spec.id] if spec.has_fix else False)
        inside = [f for node in partitioner.plan.nodes if node.placement == "coreml" for f in node.findings]
        if problem := self._mismatch(inside):
            return f"in Core ML, {problem}"
        report = verify_lowered(program, edge.exported_program(), Tolerance(self.example.precision), thorough=False)
        unchecked = [text for text in report.not_checked if "random_" not in text]
        return next((f"its conversion: {text}" for text in _failures(report) + unchecked), None)

    def _mil_findings(self) -> list[Finding]:
        settings = Settings(self.options["rules"], specs.specs_for(self.example.precision))  # type: ignore[arg-type]
        if self.example.is_mil:
            book, function = settings.book(self.example.ios), self.example.build_mil()
            dynamic = any(given.dynamic for given in self.example.inputs.values())
            program = MilProgram(book.environment, function, (), "range" if dynamic else "fixed")
            ops = [
                judge_op(book, MilOp(program, op)) for op in function.operations if not op.op_type.startswith("const")
            ]
        else:
            edge, partitioner = lower_program(self.example.export(), **self.options)
            ops = judge_lowered(edge.exported_program(), partitioner.plan, settings).ops
        return [finding for op in ops for finding in op.findings]

    def _mismatch(self, findings: list[Finding]) -> str | None:
        own, wanted = [finding for finding in findings if finding.rule == self.rule.id], self.example.spec.fires
        if failed := [finding.reason for finding in findings if finding.reason.startswith("the rule failed")]:
            return failed[0]
        if wanted is False:
            return f"it should be quiet, but fired: {own[0].reason}" if own else None
        if not own:
            return "it should fire, but was quiet"
        cases = sorted({str(finding.case) for finding in own})
        return (
            f"it should fire {wanted}, but fired {', '.join(cases)}"
            if wanted is not True and wanted not in cases
            else None
        )

    def fault_without_rule(self) -> str | None:
        program = self.example.export()
        try:
            edge, _ = lower_program(program, **self.options, ignore=[self.rule.id])
            lowered = edge.exported_program()
            faults = _failures(verify_lowered(program, lowered, Tolerance(self.example.precision), thorough=False))
            edge.to_executorch()
        except EngineError:
            raise
        except Exception as error:
            return first_line(error, 100)
        return faults[0] if faults else None


def _findings(plan: Plan) -> list[Finding]:
    return [f for node in plan.nodes for f in node.findings] + [f for state in plan.state for f in state.findings]


def _failures(report: Any) -> list[str]:
    return report.faults + [
        f"output {output.output} is {output.problem}" for output in report.outputs if not output.passed
    ]
