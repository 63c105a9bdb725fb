"""Varies programs on which a rule fires, in search of one that it gets wrong."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from engine import limits, torch_internals
from engine.authoring.coverage import Coverage, Reached
from engine.authoring.examples.builder import BuiltExample
from engine.authoring.fuzz import seeds
from engine.authoring.fuzz.arguments import ArgumentSource
from engine.authoring.fuzz.builder import values_of
from engine.authoring.fuzz.oracle import Invalid, Oracle, OracleResult, Rulebooks
from engine.authoring.fuzz.patterns import from_pattern, is_in_exported_graphs
from engine.authoring.fuzz.programs import ITEM, Ref, Setting, SmallProgram, Step, example_text, is_op
from engine.authoring.fuzz.shrinker import shrink
from engine.authoring.fuzz.variations import Variations, cut_at, grown
from engine.backend.coreml import internals
from engine.errors import LimitError
from engine.graph.op_groups import ops_in_group
from engine.language.rules.rule_file import Rule
from engine.language.rules.versions import TARGETS
from engine.numerics.distributions import ALL_KINDS, ORDINARY, Distribution

# Programs that are tried: for any rule, and for each of its ops, cases and spellings.
_TRIES, _TRIES_A_PART = 60, 8
# A program with this many elements counts as one more try, and none is larger than this or than the rule's examples.
_ELEMENTS_A_TRY, _MOST_ELEMENTS = 8_000, 300_000
# Each step on dynamic sizes counts as this many more tries, since torch reasons about them slowly.
_DYNAMIC_STEP = 0.7
_MOST_STEPS, _MOST_UNROLLED = 24, 500
# For each element of a product's result. With more, the order of the factors decides whether it overflows.
_MOST_FACTORS = 64
_KEPT_OF_EACH = 12


@dataclass(frozen=True)
class Counterexample:
    problem: str
    # An entry for the rule's `examples`, as one line of YAML.
    example: str


class Attempt(NamedTuple):
    program: SmallProgram
    result: OracleResult
    # The values and the seed that it was tried on.
    kinds: Sequence[Distribution]
    seed: int


class Search:
    def __init__(
        self, rule: Rule, rulebooks: Rulebooks, coverage: Coverage, seed: int, effort: float, long: bool
    ) -> None:
        """`effort` multiplies the number of tries. A `long` search also starts from PyTorch's own samples."""
        self._rule, self._coverage, self._long = rule, coverage, long
        self._rng = random.Random(f"{seed} {rule.id}")
        self.oracle = Oracle(rule, rulebooks, coverage, as_lowering=long)
        spec, compiled = rule.spec, coverage.compiled
        self._examples = _built_examples(rule)
        self._settings = _settings(rule, self._examples)
        texts = [text for part in (spec, *spec.cases.values()) for text in (part.when, *part.let.values()) if text]  # type: ignore[attr-defined]
        self._source = ArgumentSource(self._rng, texts)
        self._ops = [op for overloads in coverage.ops.values() for op in overloads if is_in_exported_graphs(op)]
        self._ops += sorted({op for part in coverage.parts for op in part.ops if is_in_exported_graphs(op)})
        skipped = rulebooks.for_rule(rule, self._settings[0]).looked_through(compiled) if coverage.parts else ()
        through = [op for op in sorted(skipped) if is_in_exported_graphs(op) and op.startswith("mil.") == spec.is_guard]
        self._variations = Variations(self._source, self._settings, self._ops, through)
        parts = len(coverage.ops) + len(coverage.repairs) + len(coverage.parts)
        self._tries_left = effort * (_TRIES + _TRIES_A_PART * parts)
        # By the way in which the rule fired on them, and under None those on which it did not.
        self._programs: dict[Reached | None, list[SmallProgram]] = defaultdict(list)
        self._most_elements = _MOST_ELEMENTS
        # Why the repair could not be compared on some programs.
        self.unvalidated: str | None = None

    def counterexamples(self) -> Iterator[Counterexample]:
        """Each as it is found. The search goes on for as long as the caller asks."""
        return itertools.starmap(self._shrunk, self.failures())

    def failures(self) -> Iterator[Attempt]:
        """Each program that fails as it was generated."""
        return (attempt for attempt in self.attempts() if attempt.result.problem)

    def attempts(self) -> Iterator[Attempt]:
        starts = ((program, ALL_KINDS) for program in self._starts())
        for program, kinds in itertools.chain(starts, self._variants()):
            seed = self._rng.getrandbits(31)
            result = self.run(program, kinds, seed)
            yield Attempt(program, result, kinds, seed)
            if result.problem:
                continue
            self.unvalidated = self.unvalidated or result.unvalidated
            self._coverage.reached.update(result.reached)
            for key in dict.fromkeys(result.reached) or [None] * (kinds is ALL_KINDS):
                kept = self._programs[key]
                if key is None or len(kept) < _KEPT_OF_EACH:
                    kept.append(program)
                else:  # The first few stay, since they are nearest to what the rule's author had in mind.
                    kept[self._rng.randrange(3, _KEPT_OF_EACH)] = program

    def _starts(self) -> Iterator[SmallProgram]:
        for program in filter(None, map(seeds.from_example, self._examples)):
            self._most_elements = max(self._most_elements, 2 * program.elements)
            yield from _parts_of(program, self._ops)
            yield program
        if self._long and not self._rule.spec.is_guard and not self._coverage.parts:
            wanted = None if self._coverage.compiled.ops is None else set(self._ops)
            yield from seeds.from_operator_samples(wanted, self._settings[0], self._rng)

    def _variants(self) -> Iterator[tuple[SmallProgram, Sequence[Distribution]]]:
        while self._tries_left > 0:
            self._tries_left -= 1
            try:
                program = self._variant()
            except LimitError:
                raise
            except Exception:  # A change need not fit the program that it is tried on.
                self._tries_left += 0.75
                continue
            is_dynamic = any(given.dynamic for given in program.inputs.values())
            self._tries_left -= program.elements / _ELEMENTS_A_TRY + is_dynamic * len(program.steps) * _DYNAMIC_STEP
            yield program, (self._rng.choice(ORDINARY), self._rng.choice(ALL_KINDS))

    def _variant(self) -> SmallProgram:
        rng, firing = self._rng, [programs for key, programs in self._programs.items() if key]
        forms = [form for branch in self._coverage.repairs for form in branch.match]
        if forms and (not firing or rng.random() < 0.3):
            like = self._source.tensor(self._source.shape(), torch.float32)
            program = from_pattern(rng.choice(forms).pattern, rng.choice(self._settings), self._source, like).pruned()
        else:
            program, op = rng.choice(rng.choice(firing or [self._programs[None]])), None
            if (unreached := self._coverage.unreached_ops()) and rng.random() < 0.4:
                op = rng.choice([op for op in self._coverage.ops[rng.choice(unreached)] if op in self._ops])
            quiet = [p for p in self._programs[None] if op is None or any(s.op == op for s in p.steps.values())]
            if quiet and rng.random() < (0.5 if op else 0.15):
                program, op = rng.choice(quiet), None
            program = self._variations.vary(program, values_of(program), op)
        if not program.steps or len(program.steps) > _MOST_STEPS or program.elements > self._most_elements:
            raise Invalid
        if program.elements > _MOST_UNROLLED and any(s.op in ops_in_group("UNROLLED") for s in program.steps.values()):
            raise Invalid
        if program.is_mil and _has_too_many_scores(program):
            raise Invalid
        return program if program.is_mil else _with_real_outputs(program, self._valid_values(program), rng)

    def _valid_values(self, program: SmallProgram) -> Mapping[str, Any]:
        values, steps = values_of(program), program.steps.values()
        tensors = [leaf for leaf in torch_internals.tree_leaves(values) if torch.is_tensor(leaf)]
        if not tensors or any(t.numel() > 8 * self._most_elements or t.dtype == torch.complex32 for t in tensors):
            raise Invalid
        # Attention holds a score for each pair of a query and a key, which is no value of the program.
        attentions = (step for step in steps if step.op in ops_in_group("ATTENTIONS"))
        if any(values[ref.name].shape[-2:-1].numel() > _MOST_UNROLLED for step in attentions for ref in step.refs()):
            raise Invalid
        products = (item for item in program.steps.items() if item[1].op in ops_in_group("PRODUCT_REDUCTIONS"))
        if any(values[step.refs()[0].name].numel() > _MOST_FACTORS * values[name].numel() for name, step in products):
            raise Invalid
        on_numbers = (step for step in steps if not isinstance(step.arguments.get("self", Ref("")), Ref))
        if any(step.op not in ops_in_group("CHOICES") for step in on_numbers):
            raise Invalid  # No model calls an op on a plain number.
        # Export would fix a dynamic size for which the ops take only one value.
        if any(given.dynamic for given in program.inputs.values()) and not values_of(grown(program)):
            raise Invalid
        # An op around the rule's own that divides by zero feeds them infinities, whatever the inputs are.
        # Attention has no defined result for one, so it gets no quotient by a tensor either.
        attends = any(step.op in ops_in_group("ATTENTIONS") for step in steps)
        divisions = (step for step in steps if step.op in ops_in_group("DIVISIONS"))
        around = (step for step in divisions if attends or step.op not in self._ops)
        divisors = [step.arguments.get("other") for step in around]
        if any(divisor == 0 or (attends and isinstance(divisor, Ref)) for divisor in divisors):
            raise Invalid
        return values

    def run(self, program: SmallProgram, kinds: Sequence[Distribution], seed: int) -> OracleResult:
        try:
            return self.oracle(program, kinds, seed)
        except Invalid:
            return OracleResult()
        except LimitError:
            if program.elements <= _MOST_UNROLLED:
                raise
            return OracleResult()  # A rule that builds an op for each entry of a long axis rightly meets a limit.

    def _shrunk(
        self, program: SmallProgram, result: OracleResult, kinds: Sequence[Distribution], seed: int
    ) -> Counterexample:
        kinds = [kind for kind in kinds if result.mismatch and kind.name == result.mismatch.kind] or kinds
        latest = [result]

        def fails(simpler: SmallProgram) -> bool:
            if not (simpler.is_mil or values_of(simpler)):
                return False
            found = self.run(simpler, kinds, seed)
            latest.extend([found] if found.problem else [])
            return bool(found.problem)

        program = shrink(program, fails, values_of)
        values = latest[-1].mismatch.inputs if latest[-1].mismatch else None
        return Counterexample(str(latest[-1].problem), example_text(program.as_example(values)))


def _built_examples(rule: Rule) -> list[BuiltExample]:
    """One that cannot be built is reported by its own test."""
    built = []
    for position in range(len(rule.spec.examples)):
        with contextlib.suppress(ValueError):
            built.append(BuiltExample(rule, position))
    return built


def _settings(rule: Rule, examples: Sequence[BuiltExample]) -> list[Setting]:
    """Every target and precision that the rule applies to. The first is that of its first example."""
    first = [Setting(e.ios, e.precision, e.chip, e.spec.os) for e in examples if e.spec.fires][:1]
    chip = first[0].chip if first else None
    others = [Setting(ios, precision, chip) for ios in reversed(TARGETS) for precision in ("fp16", "fp32")]
    applies = rule.spec.applies.model_copy(update={"chip": None, "os": None})
    return [s for s in first + others if applies.holds(internals.environment(s.ios, s.precision))] or first or others


def _has_too_many_scores(program: SmallProgram) -> bool:
    """Judged by its longest input axis, since the steps of a MIL program have no values."""
    longest = max((size for given in program.inputs.values() for size in given.tensor.shape), default=0)
    attends = any(step.op in ops_in_group("ATTENTIONS") for step in program.steps.values())
    return attends and longest**2 > limits.EXAMPLE_ELEMENTS


def _parts_of(program: SmallProgram, ops: Sequence[str]) -> Iterator[SmallProgram]:
    """Each of the rule's ops in a larger example: with all that leads to it, and alone."""
    values = values_of(program)
    for name, step in program.steps.items() if sum(map(is_op, program.steps.values())) > 1 else ():
        if step.op in ops or (not ops and is_op(step)):
            yield _with_real_outputs(part := replace(program, outputs=(Ref(name),)).pruned(), values)
            for ref in step.refs():
                if ref.name in part.steps and torch.is_tensor(values.get(ref.name)):
                    part = cut_at(part, ref.name, values[ref.name]).pruned()
            yield _with_real_outputs(part, values)


def _with_real_outputs(
    program: SmallProgram, values: Mapping[str, Any], rng: random.Random | None = None
) -> SmallProgram:
    """A complex result is taken apart, as a model's would be. Now and then it is returned as it is."""
    outputs = []
    for ref in program.outputs:
        value = values.get(ref.name)
        items: list[Any] = list(enumerate(value)) if isinstance(value, list | tuple) else [(None, value)]
        if not any(torch.is_tensor(item) and item.is_complex() for _, item in items) or (rng and rng.random() < 0.05):
            outputs.append(ref)
            continue
        for position, _ in items:
            program, item = (
                (program, ref) if position is None else program.with_step(Step(ITEM, {"a": ref, "b": position}))
            )
            program, item = program.with_step(Step("aten.view_as_real.default", {"self": item}))
            outputs.append(item)
    return replace(program, outputs=tuple(outputs)).pruned()
