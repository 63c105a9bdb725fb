"""Checks an expression against a vocabulary and turns it into closures. Nothing is passed to `eval`."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from engine.errors import LimitError, RuleError, near_matches
from engine.language.expressions import operators, parser
from engine.language.expressions.frame import Frame, OutOfSteps
from engine.language.expressions.functions import CONSTANTS
from engine.language.expressions.parser import Source
from engine.language.expressions.unknowns import UNKNOWN, Size, all_of, negate, show, truth
from engine.language.expressions.vocabulary import DTYPES, Facts, Vocabulary, common_kind, item_kind

Run = Callable[[Frame], Any]
_SCALAR_KINDS = {bool: "bool", int: "number", float: "number", complex: "number", str: "str", type(None): "any"}


class Typed(NamedTuple):
    run: Run
    kind: str


@dataclass(frozen=True)
class Expression:
    source: Source
    run: Run
    kind: str
    # The functions that it calls, directly or through a `let`.
    calls: frozenset[str]
    # Compiles the operands of its outermost `and`, or else the whole of it, by their text. A lowering needs none.
    clauses: Callable[[], list[tuple[str, Run]]] = list

    def __call__(self, frame: Frame) -> Any:
        try:
            return self.run(frame)
        except OutOfSteps as error:
            raise LimitError(self.source.locate(0), str(error)) from None


def compile_expression(source: Source, vocabulary: Vocabulary, lets: Mapping[str, Expression]) -> Expression:
    compiler = _Compiler(source, vocabulary, lets)
    run, kind = compiler.visit(tree := parser.parse(source))
    parts = tree.values if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And) else [tree]
    clauses = functools.cache(lambda: [(ast.unparse(part), compiler.visit(part).run) for part in parts])
    return Expression(source, run, kind, frozenset(compiler.calls), clauses)


def compile_condition(source: Source, vocabulary: Vocabulary, lets: Mapping[str, Expression]) -> Expression:
    condition = compile_expression(source, vocabulary, lets)
    if condition.kind not in ("bool", "any"):
        raise RuleError(source.locate(0), f"a condition must be true or false, but this one is a {condition.kind}")
    return condition


def compile_template(source: Source, vocabulary: Vocabulary, lets: Mapping[str, Expression]) -> Callable[[Frame], str]:
    parts = [
        p if isinstance(p, str) else compile_expression(p, vocabulary, lets) for p in parser.split_template(source)
    ]

    def render(part: str | Expression, frame: Frame) -> str:
        try:
            return part if isinstance(part, str) else show(part(frame))
        except LimitError:
            raise
        except Exception:  # A message that fails must not change a verdict.
            return f"{{{part.source.text}}}" if isinstance(part, Expression) else part

    return lambda frame: "".join(render(part, frame) for part in parts).strip()


def _is_literal(node: ast.expr) -> bool:
    """Whether it is a constant or a list of constants. The source bounds its size, so it is not charged steps."""
    items = node.elts if isinstance(node, ast.List | ast.Tuple) else [node]
    return all(isinstance(item, ast.Constant) for item in items)


class _UnknownItems(Exception):
    """The items of a loop are unknown until run time."""


@dataclass
class _Compiler:
    source: Source
    vocabulary: Vocabulary
    lets: Mapping[str, Expression]
    calls: set[str] = field(default_factory=set)
    # Each loop variable has a slot of its own, so it cannot leak into a `let` that is evaluated inside the loop.
    loop_variables: dict[str, tuple[object, str]] = field(default_factory=dict)

    def fail(self, node: ast.AST, problem: str, end: bool = False) -> NoReturn:
        raise RuleError(self.source.at(node, end), problem)

    def visit(self, node: ast.expr) -> Typed:
        visitor = getattr(self, f"_{type(node).__name__.lower()}", None)
        if visitor is None:
            self.fail(node, f"this syntax ({type(node).__name__}) is not part of the rule language")
        return visitor(node)

    def recorded(self, node: ast.expr, typed: Typed) -> Typed:
        """Wraps an expression to record its value for explanations.

        Objects are skipped, since their facts are recorded.
        """
        run, text = typed.run, functools.cache(lambda: ast.unparse(node))

        def read(frame: Frame) -> Any:
            value = run(frame)
            if frame.recorded_values is not None and not isinstance(value, Facts):
                frame.record(text(), value)
            return value

        return Typed(read, typed.kind)

    def _constant(self, node: ast.Constant) -> Typed:
        value = node.value
        if type(value) not in _SCALAR_KINDS:
            self.fail(node, "only numbers, text, True, False and None can be written")
        return Typed(lambda frame: value, _SCALAR_KINDS[type(value)])

    def _name(self, node: ast.Name) -> Typed:
        name = node.id
        if name in self.loop_variables:
            slot, kind = self.loop_variables[name]
            return Typed(lambda frame: frame.slots[slot], kind)
        if name in self.lets:
            return self.recorded(node, self._let(self.lets[name]))
        if name in self.vocabulary.names:
            return self.recorded(
                node, Typed(lambda frame: frame.subject.lookup(name), self.vocabulary.names[name].kind)
            )
        if name in CONSTANTS:
            return Typed(lambda frame: CONSTANTS[name][0], CONSTANTS[name][1].kind)
        if name in DTYPES:
            self.fail(node, f"unknown name {name!r}; a dtype is written in quotes")
        known = [*self.loop_variables, *self.lets, *self.vocabulary.names, *CONSTANTS, "True", "False", "None"]
        self.fail(node, f"unknown argument or name {name!r}{near_matches(name, known)}")

    def _let(self, let: Expression) -> Typed:
        self.calls |= let.calls

        def run(frame: Frame) -> Any:
            if let.run not in frame.slots:
                frame.slots[let.run] = let.run(frame)
            return frame.slots[let.run]

        return Typed(run, let.kind)

    def _attribute(self, node: ast.Attribute) -> Typed:
        (owner, owner_kind), name = self.visit(node.value), node.attr
        objects, wrap_number = self.vocabulary.objects, self.vocabulary.wrap_number
        tables = list(objects.values()) if owner_kind == "any" else [objects.get(owner_kind, {})]
        kinds = [table[name].kind for table in tables if name in table]
        if not kinds and not self.vocabulary.lacks_facts:
            choices = near_matches(name, [fact for table in tables for fact in table])
            self.fail(
                node, f"unknown fact {name!r}{'' if owner_kind == 'any' else f' of a {owner_kind}'}{choices}", True
            )

        def run(frame: Frame) -> Any:
            target = owner(frame)
            if target is UNKNOWN:
                return UNKNOWN
            if wrap_number and isinstance(target, int | float | complex | Size):
                target = wrap_number(target)
            if not isinstance(target, Facts) or name not in target.facts:
                raise TypeError(f"{ast.unparse(node.value)} is {show(target)}, which has no {name}")
            return getattr(target, name)

        return self.recorded(node, Typed(run, common_kind(kinds)))

    def _list(self, node: ast.List | ast.Tuple) -> Typed:
        items = [self.visit(item) for item in node.elts]
        kind = f"list[{common_kind([item.kind for item in items])}]"
        if _is_literal(node):
            literals = list(ast.literal_eval(node))
            return Typed(lambda frame: literals.copy(), kind)
        return Typed(lambda frame: frame.charge_for([item.run(frame) for item in items]), kind)

    _tuple = _list

    def _subscript(self, node: ast.Subscript) -> Typed:
        (items, kind), (index, _) = self.visit(node.value), self.visit(node.slice)
        if kind in self.vocabulary.objects or kind in ("number", "bool"):
            self.fail(node, f"a {kind} cannot be indexed")
        result = kind if isinstance(node.slice, ast.Slice) else item_kind(kind)
        return Typed(lambda frame: frame.charge_for(operators.subscript(items(frame), index(frame))), result)

    def _slice(self, node: ast.Slice) -> Typed:
        parts = [part and self.visit(part).run for part in (node.lower, node.upper, node.step)]
        return Typed(lambda frame: slice(*(part(frame) if part else None for part in parts)), "any")

    def _unaryop(self, node: ast.UnaryOp) -> Typed:
        operand, kind = self.visit(node.operand)
        if isinstance(node.op, ast.Not):
            return Typed(lambda frame: negate(operand(frame)), "bool")
        if not isinstance(node.op, ast.USub):
            self.fail(node, "this operator is not part of the rule language")

        def run(frame: Frame) -> Any:
            value = operand(frame)
            return (
                operators.arithmetic(frame, operator.mul, value, -1)
                if isinstance(value, Size) or value is UNKNOWN
                else -value
            )

        return Typed(run, "number" if kind == "bool" else kind)

    def _binop(self, node: ast.BinOp) -> Typed:
        operation = operators.ARITHMETIC.get(type(node.op))
        if operation is None:
            self.fail(node, "this operator is not part of the rule language; logic is written and, or, not")
        (left, left_kind), (right, right_kind) = self.visit(node.left), self.visit(node.right)
        kind = common_kind([k.replace("bool", "number") for k in (left_kind, right_kind)])
        return Typed(lambda frame: operators.arithmetic(frame, operation, left(frame), right(frame)), kind)

    def _boolop(self, node: ast.BoolOp) -> Typed:
        operands = [self.visit(value) for value in node.values]
        runs, deciding = [operand.run for operand in operands], isinstance(node.op, ast.Or)

        def run(frame: Frame) -> Any:
            saw_unknown = False
            for operand in runs:
                value = operand(frame)
                known = truth(value)
                if known is deciding:
                    return deciding if saw_unknown else value
                saw_unknown = saw_unknown or known is UNKNOWN
            return UNKNOWN if saw_unknown else value

        return Typed(run, common_kind([operand.kind for operand in operands]))

    def _ifexp(self, node: ast.IfExp) -> Typed:
        test, then, otherwise = (self.visit(part) for part in (node.test, node.body, node.orelse))

        def run(frame: Frame) -> Any:
            known = truth(test.run(frame))
            return UNKNOWN if known is UNKNOWN else (then if known else otherwise).run(frame)

        return Typed(run, common_kind([then.kind, otherwise.kind]))

    def _compare(self, node: ast.Compare) -> Typed:
        nodes = [node.left, *node.comparators]
        sides = [self.visit(side) for side in nodes]
        for position, op in enumerate(node.ops):
            self._check_comparison(op, nodes[position : position + 2], sides[position : position + 2])
        tests, runs = [operators.COMPARISONS[type(op)] for op in node.ops], [side.run for side in sides]

        def links(frame: Frame) -> Iterator[Any]:
            left = frame.charge_for(runs[0](frame))
            for test, run in zip(tests, runs[1:], strict=True):
                right = frame.charge_for(run(frame))
                yield test(left, right)
                left = right

        if len(tests) > 1:
            return Typed(lambda frame: all_of(links(frame)), "bool")
        (test,), (left, right) = tests, runs
        if _is_literal(nodes[1]):  # The literal's length bounds the cost.
            return Typed(lambda frame: test(left(frame), right(frame)), "bool")
        return Typed(lambda frame: test(frame.charge_for(left(frame)), frame.charge_for(right(frame))), "bool")

    def _check_comparison(self, op: ast.cmpop, nodes: list[ast.expr], sides: list[Typed]) -> None:
        if isinstance(op, ast.Is | ast.IsNot) and not (isinstance(nodes[1], ast.Constant) and nodes[1].value is None):
            self.fail(nodes[1], "`is` only tests for None; use ==")
        kinds = {side.kind for side in sides}
        if kinds in ({"number", "str"}, {"number", "dtype"}):
            self.fail(nodes[1], f"a {sides[0].kind} cannot be compared with a {sides[1].kind}")
        for side, other in zip(sides, reversed(nodes), strict=True):
            kind = item_kind(side.kind) if side.kind.startswith("list[") else side.kind
            for literal in other.elts if isinstance(other, ast.List | ast.Tuple) else [other]:
                if isinstance(literal, ast.Constant) and isinstance(text := literal.value, str):
                    if kind == "dtype" and text not in DTYPES:
                        self.fail(literal, f"unknown dtype {text!r}{near_matches(text, DTYPES)}")
                    if kind == "op" and (problem := self.vocabulary.check_op(text)):
                        self.fail(literal, problem)

    def _loop(self, node: ast.ListComp | ast.GeneratorExp) -> Typed:
        """Compiles a comprehension to a generator, so that `any` and `all` can stop early."""
        outer, clauses = dict(self.loop_variables), []
        for clause in node.generators:
            items, kind = self.visit(clause.iter)
            if kind != "any" and not kind.startswith("list["):
                self.fail(clause.iter, f"a {kind} cannot be looped over")
            unpacks = isinstance(clause.target, ast.Tuple)
            slots = []
            for target in clause.target.elts if isinstance(clause.target, ast.Tuple) else [clause.target]:
                if not isinstance(target, ast.Name) or clause.is_async:
                    self.fail(target, "a loop variable is a plain name")
                slots.append(object())
                self.loop_variables[target.id] = (slots[-1], "any" if unpacks else item_kind(kind))
            clauses.append((items, slots, unpacks, [self.visit(test).run for test in clause.ifs]))
        element, kind = self.visit(node.elt)
        self.loop_variables = outer
        # An iteration's cost grows with the size of the loop, so a long body cannot get around the step limit.
        cost = 1 + sum(1 for _ in ast.walk(node)) // 20

        def run(frame: Frame, depth: int = 0) -> Iterator[Any]:
            if depth == len(clauses):
                yield element(frame)
                return
            source, slots, unpacks, tests = clauses[depth]
            if (found := source(frame)) is UNKNOWN:
                raise _UnknownItems
            for item in found:
                frame.spend(cost)
                frame.slots.update(zip(slots, item if unpacks else [item], strict=True))
                if (wanted := not tests or all_of(test(frame) for test in tests)) is UNKNOWN:
                    raise _UnknownItems
                if wanted:
                    yield from run(frame, depth + 1)

        return Typed(run, f"list[{kind}]")

    def _listcomp(self, node: ast.ListComp | ast.GeneratorExp, consume: Callable[[Any], Any] = list) -> Typed:
        loop, kind = self._loop(node)

        def run(frame: Frame) -> Any:
            try:
                return frame.charge_for(consume(loop(frame)))
            except _UnknownItems:
                return UNKNOWN

        return Typed(run, kind)

    _generatorexp = _listcomp

    def _call(self, node: ast.Call) -> Typed:
        for keyword in node.keywords:
            if keyword.arg is None:
                self.fail(keyword, "** is not part of the rule language")
        if self.vocabulary.lacks_calls and ast.unparse(node.func).partition(".")[0] not in self.vocabulary.namespaces:
            return Typed(self._arguments(node), "any")
        if not isinstance(node.func, ast.Name):
            return self._op_call(node)
        name, functions = node.func.id, self.vocabulary.functions
        if name not in functions:
            self.fail(node, f"unknown function {name!r}{near_matches(name, functions)}")
        function = functions[name]
        self.calls.add(name)
        if name in ("any", "all") and len(node.args) == 1 and isinstance(node.args[0], ast.GeneratorExp):
            return Typed(self._listcomp(node.args[0], function.run).run, "bool")
        if function.names_arguments:
            named: list[tuple[ast.AST, Any]] = [(k, k.arg) for k in node.keywords]
            for part, argument in named + [
                (a, a.value) for a in node.args if isinstance(a, ast.Constant) and isinstance(a.value, str)
            ]:
                if argument not in self.vocabulary.names:
                    self.fail(
                        part, f"unknown argument {argument!r}{near_matches(str(argument), self.vocabulary.names)}"
                    )
        elif unknown := [keyword for keyword in node.keywords if keyword.arg not in function.keywords]:
            which = f"keyword {unknown[0].arg!r}" if function.keywords else "keywords"
            self.fail(unknown[0], f"{function.signature} takes no {which}")
        arguments = self._arguments(node)

        def run(frame: Frame) -> Any:
            args, kwargs = arguments(frame)
            if not function.takes_unknown and any(arg is UNKNOWN for arg in args):
                return UNKNOWN
            return function.run(frame, *args, **kwargs) if function.takes_frame else function.run(*args, **kwargs)

        typed = Typed(run, function.kind)
        return self.recorded(node, typed) if function.names_arguments else typed

    def _op_call(self, node: ast.Call) -> Typed:
        prefix, _, member = ast.unparse(node.func).partition(".")
        namespace = self.vocabulary.namespaces.get(prefix)
        if namespace is None:
            callable_here = "".join(f" and {name}.<op>" for name in self.vocabulary.namespaces)
            self.fail(node, f"{ast.unparse(node.func)} cannot be called; only functions{callable_here} can, here")
        if member not in namespace.members():
            self.fail(node.func, f"unknown op {prefix}.{member}{near_matches(member, namespace.members())}", True)
        if namespace.keywords:
            allowed = namespace.keywords(member)
            if node.args:
                self.fail(node.args[0], f"{prefix}.{member} takes keywords only: {', '.join(allowed)}")
            for keyword in node.keywords:
                if keyword.arg not in allowed:
                    self.fail(keyword, f"unknown argument {keyword.arg!r}{near_matches(str(keyword.arg), allowed)}")
        arguments = self._arguments(node)

        def run(frame: Frame) -> Any:
            frame.spend(50)
            return namespace.call(frame, member, *arguments(frame))

        return Typed(run, "any")

    def _arguments(self, node: ast.Call) -> Callable[[Frame], tuple[list[Any], dict[str, Any]]]:
        args = [self.visit(arg).run for arg in node.args]
        kwargs = {str(keyword.arg): self.visit(keyword.value).run for keyword in node.keywords}
        return lambda frame: (frame.charge_for([arg(frame) for arg in args]), {k: v(frame) for k, v in kwargs.items()})
