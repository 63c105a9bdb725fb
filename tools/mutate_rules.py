"""Breaks each bundled repair in small ways, and counts how many of the broken rules `engine test` catches.

python -m tools.mutate_rules [--each N] [--seed N] [RULE ...]

A change that `engine test` lets through is judged by tools/plain_judge.py, which has values and a comparison of its
own. It counts as missed if that judge sees a wrong result or a crash, and as harmless if it does not.
"""

from __future__ import annotations

import argparse
import ast
import copy
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from engine import EngineError, load_rules
from engine.authoring.coverage import Coverage
from engine.authoring.examples.example_runner import ExampleRun
from engine.authoring.export_cache import many_small_programs
from engine.authoring.fuzz.search import Search
from engine.authoring.tester import Generation, RuleTester
from engine.language.rules.rule_file import Rule
from engine.language.rules.ruleset import RuleSet
from engine.process_settings import silence
from tools.plain_judge import shows_harm

CAUGHT, MISSED, HARMLESS, INVALID = "caught", "missed", "changes no result", "is refused"
_OPPOSITES: dict[type, type] = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult}
_ON_MASKS = ("infinity", "mask")


@dataclass(frozen=True)
class Mutant:
    kind: str
    description: str
    rule: Rule


def changes_of(node: ast.AST, is_condition: bool) -> Iterator[tuple[str, ast.AST]]:
    """A condition loses a clause. What builds the result gets another dim, sign, constant, infinity or mask."""
    match node:
        case ast.BoolOp(ast.And(), clauses) if is_condition:
            for position in range(len(clauses)):
                rest = clauses[:position] + clauses[position + 1 :]
                yield "clause", ast.BoolOp(ast.And(), rest) if len(rest) > 1 else rest[0]
        case _ if is_condition:
            return
        case ast.Name("inf", ast.Load()):
            yield from (("infinity", ast.Constant(finite)) for finite in (0.0, 100.0))
        case ast.Constant(float(value)) if value >= 1e4:  # A finite mask, or a bound that stands for infinity.
            yield from (("infinity", ast.Constant(other)) for other in (0.0, 2 * value))
        case ast.Call(ast.Name("without_infinities" | "saturate"), [operand]):
            yield "infinity", operand
        case ast.Call(ast.Name("where") | ast.Attribute(attr="where") as where, [mask, first, second]):
            yield from (("mask", changed) for changed in (first, second, ast.Call(where, [mask, second, first], [])))
        case ast.BinOp(scores, ast.Add(), ast.Name("mask" | "attn_mask" | "bias")):
            yield "mask", scores
        case ast.Constant(bool(value)):
            yield "constant", ast.Constant(not value)
        case ast.Constant(int(value)):
            yield "dim", ast.Constant(value + 1)
        case ast.Constant(float(value)):
            yield "constant", ast.Constant(2 * value or 1.0)
        case ast.Name("dim" | "axis" | "dimension", ast.Load()):
            yield "dim", ast.Constant(0)
        case ast.UnaryOp(ast.USub(), operand):
            yield "sign", operand
        case ast.BinOp(left, op, right) if type(op) in _OPPOSITES:
            yield "sign", ast.BinOp(left, _OPPOSITES[type(op)](), right)


class _Swap(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self._old, self._new = old, new

    def visit(self, node: ast.AST) -> Any:
        return self._new if node is self._old else self.generic_visit(node)


def mutated(text: str, is_condition: bool) -> Iterator[tuple[str, str, str]]:
    """The kind of each change, its description, and the new expression."""
    tree = ast.parse(f"({text})", mode="eval")
    for node in ast.walk(tree):
        for kind, new in changes_of(node, is_condition):
            copied, old = copy.deepcopy((tree, node))
            description = f"`{ast.unparse(node)}` to `{ast.unparse(new)}` at column {getattr(node, 'col_offset', 0)}"
            yield kind, description, ast.unparse(_Swap(old, new).visit(copied))


def _mutated_parts(part: Any) -> Iterator[tuple[str, str, Any]]:
    """Of a rule or of one of its cases."""
    for key in ("when", "replace", "convert"):
        for kind, description, text in mutated(getattr(part, key) or "None", is_condition=key == "when"):
            yield kind, f"{key}: {description}", part.model_copy(update={key: text})
    for name, written in part.let.items():
        for kind, description, text in mutated(written, is_condition=False):
            yield kind, f"{name}: {description}", part.model_copy(update={"let": part.let | {name: text}})


def mutants_of(rule: Rule) -> Iterator[Mutant]:
    for kind, description, spec in _mutated_parts(rule.spec):
        yield Mutant(kind, description, replace(rule, spec=spec, compiled={}))
    for name, case in rule.spec.cases.items():
        for kind, description, changed in _mutated_parts(case):
            spec = rule.spec.model_copy(update={"cases": rule.spec.cases | {name: changed}})
            yield Mutant(kind, f"{name}, {description}", replace(rule, spec=spec, compiled={}))


def judge(rule: Rule, bundled: RuleSet, seed: int) -> str:
    try:
        return _judge(rule, bundled, seed)
    except EngineError:
        return INVALID


def _search(rules: RuleSet, rule_id: str, generation: Generation) -> Search:
    tester = RuleTester(rules, generation)
    return tester.search(rules[rule_id], Coverage(rules[rule_id], rules))


def _judge(rule: Rule, bundled: RuleSet, seed: int) -> str:
    rules, unchanged = replace(bundled, rules=bundled.rules | {rule.id: rule}), _search(bundled, rule.id, Generation())
    failures = _search(rules, rule.id, Generation()).failures()
    if any(not unchanged.run(found.program, found.kinds, found.seed).problem for found in failures):
        return CAUGHT
    runs = [ExampleRun(rule, rules, position) for position in range(len(rule.spec.examples))]
    failed = [run for run in runs if run.test().status == "failed"]
    if not all(run.misfires for run in failed):
        return CAUGHT
    if shows_harm(_search(rules, rule.id, Generation(seed + 1)), unchanged):
        return CAUGHT if failed else MISSED
    return HARMLESS


def drawn(rule: Rule, count: int, seed: int) -> list[Mutant]:
    """Changes of infinities and masks are few, so they are drawn apart from the others."""
    mutants, rng = list(mutants_of(rule)), random.Random(f"{seed} {rule.id}")
    groups = ([each for each in mutants if (each.kind in _ON_MASKS) == on_masks] for on_masks in (False, True))
    return [mutant for group in groups for mutant in rng.sample(group, min(count, len(group)))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rules", nargs="*", help="the ids of the rules; by default, every repair")
    parser.add_argument(
        "--each",
        type=int,
        default=2,
        help="changes to draw for a rule, and again for its masks",
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rules, outcomes = load_rules("ios18"), Counter[str]()
    repairs = [rule for rule in rules if RuleTester(rules, Generation()).coverage(rule)]
    with many_small_programs(), silence():
        for rule in (rule for rule in repairs if not args.rules or rule.id in args.rules):
            for mutant in drawn(rule, args.each, args.seed):
                outcomes[outcome := judge(mutant.rule, rules, args.seed)] += 1
                print(outcome, rule.id, mutant.kind, mutant.description[:160], sep="\t", flush=True)
    counted = outcomes[CAUGHT] + outcomes[MISSED]
    print(f"caught {outcomes[CAUGHT]} of {counted} changes that give a wrong result or a crash; {dict(outcomes)}")


if __name__ == "__main__":
    main()
