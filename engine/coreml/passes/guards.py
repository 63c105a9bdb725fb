"""Runs the MIL passes of one conversion, each after the rules that guard it have seen the program."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from engine.coreml import internals
from engine.coreml.facts import MilOp, MilProgram, WholeProgram
from engine.coreml.passes.replacing import replace_op
from engine.errors import LimitError, first_line
from engine.planning.records import Finding, QuietRule
from engine.planning.verdicts import finding_of
from engine.rules.compiled import CompiledRule
from engine.rules.format import SAVING, Passes
from engine.rules.rulebook import Firing, Rulebook, failure


@dataclass(frozen=True)
class OpLocation:
    """A MIL op, by what can still trace it to a node when the program is gone. Empty for a whole program."""

    name: str = ""
    handle: int | None = None

    @classmethod
    def of(cls, operation: Any) -> OpLocation:
        return cls(operation.name, internals.debug_handle(operation)) if operation else cls()


@dataclass
class ConversionLog:
    """What happened while a delegate was converted."""

    findings: list[tuple[OpLocation, Finding]] = field(default_factory=list)
    quiet: list[tuple[OpLocation, QuietRule]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class PassObserver:
    """Is shown the program as it changes. This one only lets it."""

    def begin(self, program: Any) -> None:
        """A program that no pass has touched. The weight quantizer brings a second."""

    def run_pass(self, name: str, run: Callable[[], None]) -> None:
        run()

    def change_on_purpose(self, change: Callable[[], None]) -> None:
        change()

    def end(self) -> None:
        """The program is about to be saved."""


class Float16Hook:
    """Has the last word before the program is narrowed to float16. This one has nothing to say."""

    def begin(self, function: Any) -> None:
        """The function while its inputs still have the delegate's names for them."""

    def prepare(self, function: Any, outcome: ConversionLog) -> Callable[[Any], bool]:
        """May change the function in ways that keep its meaning. Gives a test for the ops that stay in float32."""
        return lambda op: False


class GuardedPasses:
    def __init__(
        self,
        book: Rulebook,
        watcher: PassObserver,
        left_out: Collection[str] = (),
        explains: bool = False,
        narrowing: Float16Hook | None = None,
        compute_units: str | None = None,
    ) -> None:
        self.outcome, self._compute_units = ConversionLog(), compute_units
        self._book, self._watcher, self._explains = book, watcher, explains
        self._left_out, self._narrowing = set(left_out), narrowing or Float16Hook()
        self._program: Any = None

    def run_pipeline(self, program: Any, pipeline: Any) -> None:
        if program is not self._program:
            self._program = program
            self._watcher.begin(program)
            self._narrowing.begin(program.functions["main"])
        for name in pipeline.passes:
            self._step(name, pipeline.get_options(name))
        if is_last := pipeline.pipeline_name == internals.LAST_PIPELINE:
            self._guard(SAVING)
        # coremltools validates after every pass, which costs more than most passes do.
        program.validate()
        if is_last:
            self._watcher.end()
            self._program = None

    def _step(self, name: str, options: Any) -> None:
        skip, spared = (True, set()) if name in self._left_out else self._guard(name)
        if skip:
            self.outcome.skipped.append(name)
            return
        selector: Any = spared.__contains__ if spared else None
        if name == internals.FLOAT16_PASS:
            stays = self._narrowing.prepare(self._program.functions["main"], self.outcome)
            selector = lambda op: op in spared or stays(op)  # noqa: E731
        self._watcher.run_pass(name, lambda: internals.run_pass(self._program, name, options, selector))

    def _guard(self, point: str) -> tuple[bool, set[Any]]:
        """Makes the repairs. Says whether the pass is to be skipped this time, and which ops it is to spare."""
        skip, spared, added, replacements = False, set(), [], {}
        for subject, firing in self._judge(point):
            operation = getattr(subject, "operation", None)
            if firing.applied and firing.branch.replace:
                replacements[operation] = subject, firing  # The later rule wins.
                continue
            self._note(operation, firing)
            if firing.applied:
                passes = firing.branch.passes or Passes(skip=[point], add=[], spare=[])
                skip = skip or point in passes.skip
                # A pass that the rule does not guard will not be asked about, so it is left out from here on.
                self._left_out.update(set(passes.skip) - firing.branch.before)
                spared.update([operation] if point in passes.spare else [])
                added += passes.add
        if replacements:
            self._watcher.change_on_purpose(lambda: self._replace(list(replacements.values())))
        for name in dict.fromkeys(added):
            self.outcome.added.append(name)
            self._watcher.run_pass(name, lambda name=name: internals.run_pass(self._program, name))  # type: ignore[misc]
        return skip, spared

    def _judge(self, point: str) -> Iterator[tuple[Any, Firing]]:
        rules = self._book.guards(point)
        for function in self._program.functions.values() if rules else ():
            program = MilProgram(self._book.environment, function, compute_units=self._compute_units)
            for rule in rules:
                for subject, op in _subjects(rule, program):
                    firings = self._book.apply(rule, subject, op, point)
                    yield from ((subject, firing) for firing in firings)
                    if self._explains and op and not firings:
                        quiet = QuietRule(rule.rule.id, *self._book.why_quiet(rule, subject, op, point))
                        self.outcome.quiet += [(OpLocation.of(subject.operation), quiet)] * bool(quiet.condition)

    def _replace(self, replacements: list[tuple[MilOp, Firing]]) -> None:
        # The last op first, so that what a match has bound is still in the program.
        order = {operation: n for n, operation in enumerate(replacements[0][0].program.function.operations)}
        for op, firing in sorted(replacements, key=lambda pair: -order.get(pair[0].operation, 0)):
            try:
                replace_op(op, firing)
            except LimitError:
                raise
            except Exception as error:
                firing = failure(firing.rule, f"in its `replace:` ({first_line(error)})")
            self._note(op.operation, firing)

    def _note(self, operation: Any, firing: Firing) -> None:
        self.outcome.findings.append((OpLocation.of(operation), finding_of(firing)))


def _subjects(rule: CompiledRule, program: MilProgram) -> Iterator[tuple[Any, str]]:
    if rule.sees_whole_program:
        yield WholeProgram(program), ""
        return
    for operation in program.function.operations:
        if operation.op_type != "const" and rule.covers(op := f"mil.{operation.op_type}"):
            yield MilOp(program, operation), op
