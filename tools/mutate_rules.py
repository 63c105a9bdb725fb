"""Breaks each bundled repair in small ways, and counts how many of the broken rules `engine test` catches.

python -m tools.mutate_rules [--each N] [--seed N] [RULE ...]

A change counts if any test shows a wrong result or a crash with it: the default test, or a longer search on another
seed. One that no test tells from the original is taken to change no result.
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
from engine.authoring.export_cache import many_small_programs
from engine.authoring.generated.search import Search
from engine.authoring.testing import Generation, RuleTester
from engine.process import silence
from engine.rules.files import Rule
from engine.rules.ruleset import RuleSet

CAUGHT, MISSED, HARMLESS, INVALID = "caught", "missed", "changes no result", "is refused"
_OPPOSITES: dict[type, type] = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult}
# An example that fails for one of these reasons shows only that the rule fires elsewhere than before.
_ABOUT_FIRING = ("it should", "it is no near miss")


@dataclass(frozen=True)
class Mutant:
    kind: str
    description: str
    rule: Rule


def changes_of(node: ast.AST, is_condition: bool) -> Iterator[tuple[str, ast.AST]]:
    """A condition loses a clause. What builds the result gets another dim, sign or constant."""
    match node:
        case ast.BoolOp(ast.And(), clauses) if is_condition:
            for position in range(len(clauses)):
                rest = clauses[:position] + clauses[position + 1 :]
                yield "clause", ast.BoolOp(ast.And(), rest) if len(rest) > 1 else rest[0]
        case _ if is_condition:
            return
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

    def search_fails(generation: Generation) -> bool:
        """On a program that the unchanged rule gets right."""
        failures = _search(rules, rule.id, generation).failures()
        return any(not unchanged.run(program, kinds, draw).problem for program, _, kinds, draw in failures)

    if search_fails(Generation()):
        return CAUGHT
    results = RuleTester(rules, Generation()).examples(rule, range(len(rule.spec.examples)))
    problems = [result.detail for result in results if result.status == "failed"]
    if not all(problem.startswith(_ABOUT_FIRING) for problem in problems):
        return CAUGHT
    if search_fails(Generation(seed + 1, effort=2)):
        return CAUGHT if problems else MISSED
    return HARMLESS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rules", nargs="*", help="the ids of the rules; by default, every repair")
    parser.add_argument("--each", type=int, default=2, help="how many changes to draw for each rule")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rules, outcomes = load_rules("ios18"), Counter[str]()
    repairs = [rule for rule in rules if RuleTester(rules, Generation()).coverage(rule)]
    with many_small_programs(), silence():
        for rule in (rule for rule in repairs if not args.rules or rule.id in args.rules):
            mutants = list(mutants_of(rule))
            for mutant in random.Random(f"{args.seed} {rule.id}").sample(mutants, min(args.each, len(mutants))):
                outcomes[outcome := judge(mutant.rule, rules, args.seed)] += 1
                print(outcome, rule.id, mutant.kind, mutant.description[:160], sep="\t", flush=True)
    counted = outcomes[CAUGHT] + outcomes[MISSED]
    print(f"caught {outcomes[CAUGHT]} of {counted} changes that give a wrong result or a crash; {dict(outcomes)}")


if __name__ == "__main__":
    main()
