"""The op groups, `let`s and patterns that the rules of one file can refer to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping

from engine import limits
from engine.errors import LimitError, RuleError, near_matches
from engine.language.expressions.compiler import Expression, compile_expression
from engine.language.expressions.vocabulary import Vocabulary
from engine.language.rules.rule_file import Definition


class Definitions:
    def __init__(self, visible: tuple[Definition, ...]) -> None:
        """Of two definitions with one name, the later one counts."""
        self.visible = visible
        self._by_name = {each.name: each for each in self.visible if not each.is_pattern}
        self.patterns = {each.name: each.source(str(each.value)) for each in self.visible if each.is_pattern}

    def resolve(self, name: str, resolve_op: Callable[[str], Collection[str]]) -> frozenset[str]:
        """The overloads that an op's or a group's name stands for. Raises ValueError for an unknown one."""
        if not name.isupper():
            return frozenset(resolve_op(name))
        if name not in self._by_name:
            raise ValueError(f"unknown group {name!r}{near_matches(name, filter(str.isupper, self._by_name))}")
        found: set[str] = set()
        for group, position, member in self._members(self._by_name[name]):
            try:
                found.update(resolve_op(member))
            except ValueError as error:
                raise RuleError(group.where(position), str(error)) from None
        return frozenset(found)

    def members(self, name: str) -> list[str]:
        """The ops of a group, as it writes them, or else the op itself."""
        return [member for _, _, member in self._members(self._by_name[name])] if name.isupper() else [name]

    def _members(self, first: Definition) -> Iterator[tuple[Definition, int, str]]:
        """Yields a group's ops, expanding nested groups. Each group is read once, so a cycle does no harm."""
        groups = [first]
        for group in groups:
            for position, member in enumerate(group.value):
                if not (member.isupper() and member in self._by_name):
                    yield group, position, member
                elif self._by_name[member] not in groups:
                    groups.append(self._by_name[member])

    def expression(self, name: str, vocabulary: Vocabulary, lets: Mapping[str, Expression]) -> Expression:
        definition = self._by_name[name]
        if isinstance(definition.value, str):
            return compile_expression(definition.source(definition.value), vocabulary, lets)
        members = list(self._members(definition))
        for group, position, member in members:
            if problem := vocabulary.check_op(member):
                raise RuleError(group.where(position), problem)
        ops = [member for _, _, member in members]
        return Expression(definition.source(name), lambda frame: list(ops), "list[str]", frozenset())

    def names(self) -> Collection[str]:
        return self._by_name

    def place(self, name: str) -> Definition:
        return self._by_name[name]


class Lets(Mapping[str, Expression]):
    """A rule's own `let`s and its file's. The latter are compiled in the rule's vocabulary on first use."""

    def __init__(self, definitions: Definitions, vocabulary: Vocabulary) -> None:
        self._definitions, self._vocabulary = definitions, vocabulary
        self._compiled: dict[str, Expression] = {}
        self._open: list[str] = []

    def define(self, name: str, expression: Expression) -> None:
        self._compiled[name] = expression

    def copy(self) -> Lets:
        """For a case, whose own names must not reach the other cases."""
        other = Lets(self._definitions, self._vocabulary)
        other._compiled = dict(self._compiled)
        return other

    def __getitem__(self, name: str) -> Expression:
        if name not in self._compiled:
            where = self._definitions.place(name).where
            if name in self._open:
                raise RuleError(where(), f"{name} is defined by itself: {' -> '.join([*self._open, name])}")
            if len(self._open) >= limits.DEFINITION_DEPTH:
                raise LimitError(where(), f"shared definitions may use each other {limits.DEFINITION_DEPTH} deep")
            self._open.append(name)
            self._compiled[name] = self._definitions.expression(name, self._vocabulary, self)
            self._open.pop()
        return self._compiled[name]

    def __contains__(self, name: object) -> bool:
        return name in self._compiled or (name in self._definitions.names() and name not in self._vocabulary.names)

    def __iter__(self) -> Iterator[str]:
        return iter({*self._compiled, *self._definitions.names()})

    def __len__(self) -> int:
        return sum(1 for _ in self)
