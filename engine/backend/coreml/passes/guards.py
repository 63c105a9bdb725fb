"""Runs the MIL passes of one conversion, evaluating each pass's guard rules before it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from engine.backend.coreml import internals
from engine.backend.coreml.equivalence import MilReplacementValidator
from engine.backend.coreml.facts import MilOp, MilProgram, WholeProgram
from engine.backend.coreml.passes.replacement import replace_op
from engine.backend.coreml.specs import compute_units_without
from engine.backend.coreml.weights.inventory import stored_weights
from engine.errors import LimitError, first_line
from engine.graph.planning.records import Finding, Float16Accuracy, Float16Headroom, QuietRule, StoredWeight
from engine.graph.planning.verdicts import finding_of
from engine.language.patterns.matcher import can_match
from engine.language.rules.compiled_rule import CompiledRule
from engine.language.rules.format import SAVING, Passes
from engine.language.rules.rulebook import Firing, Rulebook, failure, rejection
from engine.numerics.equivalence import Mismatch, Unvalidated, unvalidated_note


@dataclass(frozen=True)
class OpLocation:
    """Identifies a MIL op so that it can be traced to a node after conversion. Empty for a whole program."""

    name: str = ""
    handle: int | None = None

    @classmethod
    def of(cls, operation: Any) -> OpLocation:
        return cls(operation.name, internals.debug_handle(operation)) if operation else cls()


@dataclass
class ConversionLog:
    """What happened while a delegate was converted."""

    findings: list[tuple[OpLocation, Finding]] = field(default_factory=list)
    # The values that those findings name as their `cause`.
    causes: dict[str, OpLocation] = field(default_factory=dict)
    quiet: list[tuple[OpLocation, QuietRule]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    # What rules take out of the delegate's compute units.
    avoided: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    # The debug handle of each op of the finished program, by the name of its first result.
    handles: dict[str, int | None] = field(default_factory=dict)
    # Each with the ops that read it.
    weights: list[tuple[list[OpLocation], StoredWeight]] = field(default_factory=list)
    headroom: tuple[OpLocation, Float16Headroom] | None = None
    accuracy: Float16Accuracy | None = None


class PassObserver:
    """Observes the program as passes change it. This base class only runs the passes."""

    def begin(self, program: Any) -> None:
        """Called before the first pass. It is called again for the program that the weight quantizer loads."""

    def run_pass(self, name: str, run: Callable[[], None]) -> None:
        run()

    def apply_intended_change(self, change: Callable[[], None], rules: Sequence[str] = ()) -> None:
        """`rules` are the ids of those whose `replace:` it makes."""
        change()

    def example(self) -> Mapping[Any, Any] | None:
        """Returns the program's inputs and state on the model's own call, by variable, if it knows them."""
        return None

    def end(self) -> None:
        """Called just before the program is saved."""


class Float16Hook:
    """Runs just before the program is cast to float16. This base class does nothing."""

    def begin(self, function: Any) -> None:
        """Called before any pass, while the function's inputs still have the delegate's names."""

    def prepare(self, function: Any, log: ConversionLog) -> Callable[[Any], bool]:
        """May rewrite the function without changing its meaning. Returns a predicate for the ops to keep in float32."""
        return lambda op: False


class GuardedPasses:
    def __init__(
        self,
        rulebook: Rulebook,
        observer: PassObserver,
        skipped: Collection[str] = (),
        explains: bool = False,
        float16_hook: Float16Hook | None = None,
        compute_units: str | None = None,
        validator: MilReplacementValidator | None = None,
    ) -> None:
        """Without a `validator`, a replacement is trusted once its shape is right."""
        self._validator = validator
        self.outcome, self._compute_units = ConversionLog(), compute_units
        self._rulebook, self._observer, self._explains = rulebook, observer, explains
        self._skipped, self._float16_hook = set(skipped), float16_hook or Float16Hook()
        self._program: Any = None

    def run_pipeline(self, program: Any, pipeline: Any) -> None:
        if program is not self._program:
            self._program = program
            self._observer.begin(program)
            self._float16_hook.begin(program.functions["main"])
        for name in pipeline.passes:
            self._step(name, pipeline.get_options(name))
        if is_last := pipeline.pipeline_name == internals.LAST_PIPELINE:
            self._guard(SAVING)
        # coremltools validates after every pass, which costs more than most passes do.
        program.validate()
        if is_last:
            self._observer.end()
            ops = (op for op in program.functions["main"].operations if op.outputs and op.op_type != "const")
            self.outcome.handles = {op.outputs[0].name: internals.debug_handle(op) for op in ops}
            weights = stored_weights(program.functions["main"])
            self.outcome.weights = [(list(map(OpLocation.of, readers)), weight) for readers, weight in weights]
            self._program = None

    def apply_guards(self, program: Any, point: str) -> None:
        """Makes the repairs that are due before a pass, without running it."""
        self._program = program
        self._guard(point)

    def _step(self, name: str, options: Any) -> None:
        skip, spared = (True, set()) if name in self._skipped else self._guard(name)
        if skip:
            self.outcome.skipped.append(name)
            return
        selector: Any = spared.__contains__ if spared else None
        if name == internals.FLOAT16_PASS:
            stays_float32 = self._float16_hook.prepare(self._program.functions["main"], self.outcome)
            selector = lambda op: op in spared or stays_float32(op)  # noqa: E731
        self._observer.run_pass(name, lambda: internals.run_pass(self._program, name, options, selector))

    def _guard(self, point: str) -> tuple[bool, set[Any]]:
        """Applies the guards' repairs.

        Returns whether to skip the pass this time, and the ops that it must leave alone.
        """
        skip, spared, added, replacements = False, set(), [], {}
        for subject, firing in self._evaluate_guards(point):
            operation = getattr(subject, "operation", None)
            if firing.applied and (unit := firing.rule.rule.spec.avoids):
                self.outcome.avoided.add(unit)
            if firing.applied and firing.branch.replace:
                replacements[operation] = subject, firing  # The later rule wins.
                continue
            self._record(operation, firing)
            if firing.applied:
                passes = firing.branch.passes or Passes(skip=[point], add=[], spare=[])
                skip = skip or point in passes.skip
                # The rule is not evaluated before passes that it does not guard, so skip those from here on.
                self._skipped.update(set(passes.skip) - firing.branch.before)
                spared.update([operation] if point in passes.spare else [])
                added += passes.add
        if replacements:
            rules = list(dict.fromkeys(firing.rule.rule.id for _, firing in replacements.values()))
            self._observer.apply_intended_change(lambda: self._replace(list(replacements.values())), rules)
        for name in dict.fromkeys(added):
            self.outcome.added.append(name)
            self._observer.run_pass(name, lambda name=name: internals.run_pass(self._program, name))  # type: ignore[misc]
        return skip, spared

    def _evaluate_guards(self, point: str) -> Iterator[tuple[Any, Firing]]:
        rules = self._rulebook.guards(point)
        for function in self._program.functions.values() if rules else ():
            environment, flexibility = self._rulebook.environment, internals.flexibility_of(function)
            program = MilProgram(environment, function, flexibility=flexibility, compute_units=self._compute_units)
            # Looking through a long chain from each of its ops takes quadratic time, so hopeless rules are left out.
            present = {f"mil.{operation.op_type}" for operation in function.operations}
            is_watched = self._explains or self._rulebook.observer
            for rule in (rule for rule in rules if is_watched or _may_fire(rule, present)):
                for subject, op in _subjects(rule, self._as_seen_by(rule, program)):
                    firings = self._rulebook.apply(rule, subject, op, point)
                    yield from ((subject, firing) for firing in firings)
                    if self._explains and op and not firings:
                        quiet = QuietRule(rule.rule.id, *self._rulebook.why_not_fired(rule, subject, op, point))
                        self.outcome.quiet += [(OpLocation.of(subject.operation), quiet)] * bool(quiet.condition)

    def _as_seen_by(self, rule: CompiledRule, program: MilProgram) -> MilProgram:
        """A warning is about the model that will be saved, whose compute units an earlier rule may have narrowed."""
        if rule.rule.spec.verdict != "warn" or not self.outcome.avoided:
            return program
        return replace(program, compute_units=compute_units_without(self._compute_units or "all", self.outcome.avoided))

    def _replace(self, replacements: list[tuple[MilOp, Firing]]) -> None:
        # Replace the last op first, so that the values bound by earlier matches still exist.
        function = replacements[0][0].program.function
        order = {operation: n for n, operation in enumerate(function.operations)}
        with (
            self._validator.on_example(function, self._observer.example())
            if self._validator
            else contextlib.nullcontext()
        ):
            for op, firing in sorted(replacements, key=lambda pair: -order.get(pair[0].operation, 0)):
                self._record(op.operation, self._replaced(op, firing, order))

    def _replaced(self, op: MilOp, firing: Firing, earlier: Container[Any]) -> Firing:
        """Returns the firing itself, or else why its replacement was not made."""
        try:
            if mismatch := replace_op(op, firing, functools.partial(self._compare, op, firing, earlier)):
                return rejection(firing.rule, "replace", f"MIL's {op.operation.op_type} {op!r}", mismatch)
        except LimitError:
            raise
        except Exception as error:
            return failure(firing.rule, f"in its `replace:` ({first_line(error)})")
        return firing

    def _compare(self, op: MilOp, firing: Firing, earlier: Container[Any], old: Any, new: Any) -> Mismatch | None:
        if self._validator is None:
            return None
        matched = {each.operation for each in self._rulebook.matched_nodes(firing)}
        outcome = self._validator(op.program.function, old, new, matched, earlier, firing.branch.assumes)
        if not isinstance(outcome, Unvalidated):
            return outcome
        if (note := unvalidated_note("replace", firing.rule.rule.id, outcome)) not in self.outcome.notes:
            self.outcome.notes.append(note)
        return None

    def _record(self, operation: Any, firing: Firing) -> None:
        self.outcome.findings.append((OpLocation.of(operation), finding_of(firing)))


def _may_fire(rule: CompiledRule, present: set[str]) -> bool:
    return any(not b.match or any(can_match(form.pattern, present) for form in b.match) for b in rule.branches)


def _subjects(rule: CompiledRule, program: MilProgram) -> Iterator[tuple[Any, str]]:
    if rule.sees_whole_program:
        yield WholeProgram(program), ""
        return
    for operation in program.function.operations:
        if operation.op_type != "const" and rule.covers(op := f"mil.{operation.op_type}"):
            yield MilOp(program, operation), op
