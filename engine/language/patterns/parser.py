"""Parses the text of a `match:` into a pattern."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from engine import limits
from engine.errors import LimitError, RuleError, near_matches
from engine.language.expressions.parser import Source, parse

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_COMMUTING = ("+", "*")


@dataclass(frozen=True)
class Anything:
    """Binds a name, unless that is `_`."""

    name: str


@dataclass(frozen=True)
class Literal:
    value: Any


@dataclass(frozen=True)
class Items:
    items: Sequence[Pattern]


@dataclass(frozen=True)
class Either:
    choices: Sequence[Pattern]


@dataclass(frozen=True)
class Op:
    text: str
    ops: frozenset[str]
    args: Sequence[Pattern]
    kwargs: Mapping[str, Pattern] = field(default_factory=dict)
    commutes: bool = False
    # Whether the arguments that it leaves out may be anything, and not only their defaults.
    open: bool = False
    # What `name := ...` calls its result.
    name: str | None = None


Pattern = Anything | Literal | Items | Either | Op


@dataclass(frozen=True)
class Dialect:
    """How op names in a pattern resolve for one kind of graph, FX or MIL."""

    # The overloads that a name or a group stands for. Raises ValueError, saying why, for an unknown one.
    resolve: Callable[[str], Collection[str]]
    parameters: Callable[[str], Sequence[str]]
    # The ops behind each of + - * / **.
    operators: Mapping[str, Sequence[str]]
    # MIL fills in every default argument, so patterns on MIL may leave any argument out.
    always_open: bool = False
    # The patterns that a name in capitals can stand for.
    parts: Mapping[str, Source] = field(default_factory=dict)


@dataclass(frozen=True)
class PatternForm:
    text: str
    pattern: Pattern
    names: frozenset[str]
    # The ops at which a match can end.
    roots: frozenset[str]


def compile_pattern(source: Source, dialect: Dialect) -> PatternForm:
    reader = _Reader(source, dialect)
    tree = parse(source)
    pattern = reader.read(tree)
    return PatternForm(" ".join(source.text.split()), pattern, frozenset(reader.names), reader.roots(pattern, tree))


@dataclass
class _Reader:
    source: Source
    dialect: Dialect
    names: set[str] = field(default_factory=set)
    expanded: list[str] = field(default_factory=list)

    def fail(self, node: ast.AST, problem: str) -> NoReturn:
        raise RuleError(self.source.at(node), problem)

    def roots(self, pattern: Pattern, tree: ast.expr) -> frozenset[str]:
        if isinstance(pattern, Either):
            return frozenset(op for choice in pattern.choices for op in self.roots(choice, tree))
        if not isinstance(pattern, Op):
            self.fail(tree, "a pattern is an op, such as x * rsqrt(y)")
        return pattern.ops

    def read(self, node: ast.expr) -> Pattern:
        match node:
            case ast.Name(id=name) if name in self.dialect.parts:
                return self._part(name, node)
            case ast.Name(id=name) if name.isupper() and len(name) > 1:
                self.fail(node, f"unknown pattern {name!r}{near_matches(name, self.dialect.parts)}; a group is called")
            case ast.Name(id=name):
                self.names |= {name} - {"_"}
                return Anything(name)
            case ast.Constant(value=int() | float() | str() | None as value):
                return Literal(value)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
                return Literal(-number)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return Items([self.read(item) for item in items])
            case ast.BinOp(left=left, op=ast.BitOr(), right=right):
                return Either([self.read(left), self.read(right)])
            case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
                symbol = _OPERATORS[type(operator)]
                ops = frozenset(op for name in self.dialect.operators[symbol] for op in self.dialect.resolve(name))
                return Op(ast.unparse(node), ops, [self.read(left), self.read(right)], commutes=symbol in _COMMUTING)
            case ast.NamedExpr(target=ast.Name(id=name), value=value):
                self.names.add(name)
                return self._named(self.read(value), name, node)
            case ast.Call():
                return self._call(node)
        self.fail(node, "a pattern holds names, literals, lists, calls of ops, + - * / **, `a | b` and `name := op`")

    def _part(self, name: str, node: ast.expr) -> Pattern:
        self.expanded.append(name)
        if len(self.expanded) > limits.PATTERN_PARTS:
            problem = f"a pattern may use {limits.PATTERN_PARTS} shared parts; is {name} defined by itself?"
            raise LimitError(self.source.at(node), problem)
        source = self.dialect.parts[name]
        return _Reader(source, self.dialect, self.names, self.expanded).read(parse(source))

    def _named(self, pattern: Pattern, name: str, node: ast.expr) -> Pattern:
        if isinstance(pattern, Either):
            return Either([self._named(choice, name, node) for choice in pattern.choices])
        if not isinstance(pattern, Op) or pattern.name:
            self.fail(node, "`:=` names the result of an op, once")
        return replace(pattern, name=name)

    def _call(self, node: ast.Call) -> Op:
        try:
            ops = frozenset(self.dialect.resolve(ast.unparse(node.func)))
        except ValueError as error:
            self.fail(node, str(error))
        args = [arg for arg in node.args if not (isinstance(arg, ast.Constant) and arg.value is ...)]
        declared = [self.dialect.parameters(op) for op in ops]
        if len(args) > (most := max(map(len, declared))):
            self.fail(args[most], f"{ast.unparse(node.func)} takes {most} arguments at most")
        known = {name for names in declared for name in names}
        for keyword in node.keywords:
            if keyword.arg not in known:
                self.fail(keyword, f"unknown argument {keyword.arg!r}{near_matches(str(keyword.arg), known)}")
        kwargs = {str(keyword.arg): self.read(keyword.value) for keyword in node.keywords}
        is_open = self.dialect.always_open or len(args) < len(node.args) or not (args or kwargs)
        return Op(ast.unparse(node), ops, [self.read(arg) for arg in args], kwargs, open=is_open)
