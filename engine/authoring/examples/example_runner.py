"""One example of a rule, lowered with the rule on and with it off."""

from __future__ import annotations

import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from engine.authoring.coverage import Reached, RuleObserver
from engine.authoring.examples.builder import BuiltExample
from engine.authoring.examples.guard_runner import run_guarded
from engine.backend.coreml import internals, specs
from engine.backend.coreml.conversion.expressions import BrokenConversion
from engine.backend.coreml.delegate import ConversionCrash
from engine.backend.coreml.facts import MilOp, MilProgram
from engine.driver.pipeline.lowering import Lowering
from engine.driver.pipeline.partitioner import RulesPartitioner
from engine.errors import EngineError, LibraryError, LimitError, first_line
from engine.graph.planning.plan import Plan
from engine.graph.planning.records import MEASURED, NO_KERNEL, Finding
from engine.language.rules.devices import Device
from engine.language.rules.format import PARTITIONING
from engine.language.rules.loader import read_rules
from engine.language.rules.rule_file import Rule
from engine.language.rules.rulebook import Rulebook
from engine.language.rules.ruleset import RuleSet
from engine.numerics.tolerance import Tolerance
from engine.reports.neural_engine.op_support import judge_op
from engine.runtime.verification.verifier import verify_lowered

_OUR_CODE = str(Path(__file__).parents[2])


@dataclass(frozen=True)
class RuleTestResult:
    rule: str
    place: str
    status: Literal["passed", "failed", "stale", "note", "skipped"]
    detail: str = ""
    # For a failure on a generated program: that program as an entry for `examples`.
    example: str | None = None
    # Whether it comes from the audit. Only the audit of a rule is ever skipped, and its detail then says why.
    audit: bool = False


class Inconclusive(Exception):
    """With the rule off the example fails, but not because of the fault that the rule is for."""


class _Planned(Exception):
    pass


class _StopsAtThePlan(RulesPartitioner):
    """A quiet example says nothing about the conversion, which takes most of the time."""

    def partition(self, exported_program: Any) -> Any:
        super().partition(exported_program)
        raise _Planned


class ExampleRun:
    def __init__(self, rule: Rule, rules: RuleSet, position: int) -> None:
        """`rules` holds the rule, and is added to the bundled pack of the example's target."""
        self.rule, self.example = rule, BuiltExample(rule, position)
        self._rules = read_rules([f"ios{self.example.ios}", replace(rules, target=None)])
        self._observer = RuleObserver(rule.id, counts_misses=bool(self.example.spec.near))
        # Whether the test has failed only because of where the rule fires, and not for a crash or a wrong value.
        self.misfires = False
        self.applies = rule.spec.applies.fits_libraries(internals.environment(self.example.ios, self.example.precision))

    def outcome(self, status: Any, detail: str = "") -> RuleTestResult:
        return RuleTestResult(self.rule.id, f"{self.example.where.file}:{self.example.where.line}", status, detail)

    def test(self) -> RuleTestResult:
        if not self.applies:
            return self.outcome("note", f"skipped: the rule is for {self.rule.spec.applies}")
        if self.example.missing_library:
            return self.outcome("note", f"skipped: {self.example.missing_library} is not installed")
        try:
            if not (problem := self._problem()) and (problem := self._not_near()):
                self.misfires = True
        except (LimitError, LibraryError):
            raise
        except BrokenConversion as error:
            problem = str(error)
        except Exception as error:
            problem = getattr(error, "problem", None) or first_line(error)
        return self.outcome("failed", problem) if problem else self.outcome("passed")

    def fault_without_rule(self) -> str | None:
        """A crash counts only if it is a library's, and if the rule is what prevents it."""
        if self.rule.spec.is_guard and self.example.is_mil:
            return run_guarded(self.example, self._book(ignore=[self.rule.id]), self._points)[1]
        try:
            faults = self._faults(self._lowering(ignore=[self.rule.id]))
        except (LimitError, LibraryError):
            raise
        except Exception as error:
            if isinstance(error, ConversionCrash):
                return first_line(error.__cause__ or error, 100)
            raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
            if isinstance(error, EngineError) or raised_in.startswith(_OUR_CODE):
                raise Inconclusive(f"it fails for an unrelated reason: {first_line(error, 160)}") from error
            if self.test().status == "failed":
                raise Inconclusive(f"it fails with the rule on too: {first_line(error, 160)}") from error
            return first_line(error, 100)
        return faults[0] if faults else None

    def _partitioner(self, kind: type[RulesPartitioner] = RulesPartitioner, **options: Any) -> RulesPartitioner:
        # The trial conversion is off, so that the rules alone are tested. An app may link a refused op's kernel.
        # The example's op must not be constant-folded, nor a fault of float16 repaired by the measurement.
        storing = [r.id for r in self._rules if r.spec.replace == "stored()" and r.id != self.rule.id]
        options["ignore"] = [*options.get("ignore", []), *self.example.spec.ignore, NO_KERNEL, *MEASURED, *storing]
        options |= {"chip": self.example.chip, "os": self.example.spec.os}
        options |= {"fix": [self.rule.id]} if self.rule.spec.needs_fix else {}
        trial = PARTITIONING in self._points
        given = specs.specs_for(self.example.precision, self.example.spec.compute_units)
        partitioner = kind(self._rules, compile_specs=given, trial=trial, **options)
        partitioner.settings.observer = self._observer
        return partitioner

    @property
    def reached(self) -> list[Reached]:
        return self._observer.reached

    def _not_near(self) -> str | None:
        """A near miss has a call of the case's ops for which one clause of the conditions, or the pattern, fails."""
        spec, example = self.rule.spec, self.example
        device = Device.named(example.chip, example.spec.os)
        environment = replace(internals.environment(example.ios, example.precision), device=device)
        for case in example.spec.near:
            if not (spec.applies.holds(environment) and spec.cases[case].applies.holds(environment)):
                continue  # It misses by its target, its precision or its device.
            if (count := self._observer.misses.get(case)) is None:
                return f"it is no near miss for {case}, since it has no op that this case is for"
            if count > 1:
                return f"it is no near miss for {case}, since {count} clauses of the condition are false, and not one"
        return None

    def _book(self, **options: Any) -> Rulebook:
        return self._partitioner(**options).settings.book(self.example.ios)

    @property
    def _points(self) -> list[str]:
        """The points at which the rule is evaluated, if it is a guard."""
        spec = self.rule.spec
        return list(dict.fromkeys(point for part in (spec, *spec.cases.values()) for point in part.before))  # type: ignore[attr-defined]

    def _lowering(self, kind: type[RulesPartitioner] = RulesPartitioner, **options: Any) -> Lowering:
        methods = {name: self.example.export() for name in ("forward", "other")[: self.example.spec.methods]}
        return Lowering(methods, self._partitioner(kind, **options))

    def _problem(self) -> str | None:
        spec, fires = self.rule.spec, self.example.spec.fires
        if spec.is_guard and self.example.is_mil:
            findings, problem = run_guarded(self.example, self._book(fix=[spec.id] * spec.has_fix), self._points)
            repairs = spec.verdict == "repair" or spec.has_fix
            return self._mismatch(findings) or (problem and repairs and f"after the pass: {problem}") or None
        if spec.scope == "mil" and not spec.is_guard:
            return self._mismatch(self._mil_findings())
        if spec.verdict in ("repair", "float32") and fires:
            return self._repair_problem(self._lowering())
        # The example of a `warn` rule is expected to give a wrong value, so it is not converted.
        converts = fires and spec.verdict in ("cpu", "decompose")
        lowering = self._lowering(RulesPartitioner if converts or spec.is_guard else _StopsAtThePlan)
        try:
            lowering.edge  # noqa: B018
        except _Planned:
            pass
        except Exception:
            # What a rewrite narrowly misses may be something that ExecuTorch cannot lower at all.
            if fires or not self._observer.misses or self._observer.reached or self._observer.errors:
                raise
            return None
        if problem := self._mismatch(_findings(lowering.plans[0])):
            return problem
        if converts and (faults := self._faults(lowering)):
            return f"with the rule on: {faults[0]}"
        parts: list[Any] = [spec, *(spec.cases[case] for case in self.example.spec.cases)]
        own = [part.convert or part.replace or part.passes for part in parts]
        if fires and spec.has_fix and any([spec.widen, spec.scale, *own]):
            return self._repair_problem(self._lowering(fix=[spec.id]))
        return None

    def _repair_problem(self, lowering: Lowering) -> str | None:
        faults = self._faults(lowering, all_checked=True)
        inside = [f for node in lowering.plans[0].nodes if node.placement == "coreml" for f in node.findings]
        if problem := self._mismatch(inside):
            return f"in Core ML, {problem}"
        return f"its conversion: {faults[0]}" if faults else None

    def _faults(self, lowering: Lowering, all_checked: bool = False) -> list[str]:
        lowered, tolerance = lowering.edge.exported_program(), Tolerance(self.example.precision)
        report = verify_lowered(lowering.exported["forward"], lowered, tolerance, thorough=False)
        missed = [f"{o.kind} {o.name or o.output} is {o.problem}" for o in report.outputs if not o.passed]
        unchecked = [text for text in report.not_checked if all_checked and "random_" not in text]
        if not all_checked and all(finding.rule != NO_KERNEL for finding in _findings(lowering.plans[0])):
            lowering.pte  # noqa: B018 (some faults show only as the file is made)
        return report.faults + missed + unchecked

    def _mil_findings(self) -> list[Finding]:
        if self.example.is_mil:
            book, function = self._book(), self.example.build_mil()
            dynamic = any(given.dynamic for given in self.example.inputs.values())
            flexibility = "range" if dynamic else "fixed"
            program = MilProgram(book.environment, function, (), flexibility, self.example.spec.compute_units)
            computing = [op for op in function.operations if not op.op_type.startswith("const")]
            return [finding for op in computing for finding in judge_op(book, MilOp(program, op)).findings]
        lowering = self._lowering()
        lowering.edge  # noqa: B018
        return [finding for op in lowering.eligibility(lowering.plans[0]).ops for finding in op.findings]

    def _mismatch(self, findings: list[Finding]) -> str | None:
        if failed := [finding.reason for finding in findings if finding.kind == "rule_failed"]:
            return failed[0]
        problem = self._firing_problem([finding for finding in findings if finding.rule == self.rule.id])
        self.misfires = problem is not None
        return problem

    def _firing_problem(self, own: list[Finding]) -> str | None:
        wanted = self.example.spec.fires
        if wanted is False:
            return f"it should be quiet, but fired: {own[0].reason}" if own else None
        if not own:
            return "it should fire, but was quiet"
        cases = sorted({str(finding.case) for finding in own})
        missing = [case for case in self.example.spec.cases if case not in cases]
        return f"it should fire {', '.join(missing)}, but fired {', '.join(cases)}" if missing else None


def _findings(plan: Plan) -> list[Finding]:
    return [f for node in plan.nodes for f in node.findings] + [f for state in plan.state for f in state.findings]
