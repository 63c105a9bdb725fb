"""Matches a pattern against the subgraph that ends at a node."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from engine.language.expressions.frame import Frame
from engine.language.expressions.unknowns import equal, show
from engine.language.expressions.vocabulary import Facts
from engine.language.patterns.parser import Anything, Either, Items, Literal, Op, Pattern


class Node(Protocol):
    """An op of either kind of graph. Its values have the facts `producer`, `constant`, `numel` and `values`."""

    op: Any
    result: Any

    @property
    def parameter_names(self) -> Sequence[str]: ...

    def argument(self, name: str) -> Any: ...

    def has_default(self, name: str) -> bool:
        """Whether the argument is what it would be if it were left out, or cannot be left out."""

    def lookup(self, name: str) -> Any: ...


@dataclass(frozen=True)
class Match:
    names: Mapping[str, Any] = field(default_factory=dict)
    # The matched nodes, starting from the last op.
    nodes: tuple[Any, ...] = ()
    # For each of them, the text of the part of the pattern that it matched.
    parts: tuple[str, ...] = ()

    def with_name(self, name: str, value: Any) -> Match:
        return Match({**self.names, name: value}, self.nodes, self.parts)

    def shown(self) -> dict[str, str]:
        """Returns the matched nodes as an entry for a finding's values."""
        return {"matched": self.describe()} if self.nodes else {}

    def describe(self) -> str:
        return ", ".join(map(repr, reversed(dict.fromkeys(self.nodes))))


@dataclass(frozen=True)
class Matched:
    """The subject of a rule with a pattern: the last op, and the names that the match has bound."""

    node: Any
    names: Mapping[str, Any]

    def lookup(self, name: str) -> Any:
        return self.names[name] if name in self.names else self.node.lookup(name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.node, name)


class Matcher:
    def __init__(self, looks_through: Callable[[Any], Any], frame: Frame) -> None:
        """`looks_through` returns the operand that a node merely forwards, or None. `frame` counts the steps."""
        self._looks_through, self._frame = looks_through, frame
        # The failed attempt that got furthest: what it had matched, what it expected next, and what it found.
        self.nearest: tuple[Match, str, Any] | None = None

    def matches(self, pattern: Pattern, node: Node) -> Iterator[Match]:
        if isinstance(pattern, Either):
            for choice in pattern.choices:
                yield from self.matches(choice, node)
        elif isinstance(pattern, Op) and str(node.op) in pattern.ops:
            yield from self._op(pattern, node, node.result, Match())

    def nearest_miss(self) -> dict[str, str]:
        if self.nearest is None:
            return {}
        match, wanted, found = self.nearest
        producer = getattr(found, "producer", None)
        shown = f"{producer!r} ({producer.op})" if producer else show(found)
        return {"matched": match.describe(), "then wanted": wanted, "but found": shown}

    def looked_through(self, match: Match) -> list[Any]:
        """The nodes that only forward a value to a matched node."""
        values = [value for node in match.nodes for value in node.inputs]
        return [form.producer for value in values for form in list(self._forms(value))[:-1]]

    def _miss(self, match: Match, wanted: str, found: Any) -> None:
        if self.nearest is None or len(match.nodes) > len(self.nearest[0].nodes):
            self.nearest = match, wanted, found

    def _forms(self, value: Any) -> Iterator[Any]:
        """Yields a value, and then each value that it is only a copy or a cast of."""
        while value is not None:
            self._frame.spend(1)
            yield value
            producer = getattr(value, "producer", None)
            value = producer and self._looks_through(producer)

    def _value(self, pattern: Pattern, value: Any, match: Match) -> Iterator[Match]:
        self._frame.spend(1)
        if isinstance(pattern, Anything):
            if pattern.name == "_":
                yield match
            elif pattern.name not in match.names:
                yield match.with_name(pattern.name, value)
            elif self._same(match.names[pattern.name], value):
                yield match
            else:
                self._miss(match, f"{pattern.name} again", value)
        elif isinstance(pattern, Literal):
            if equal(_plain(value, listed=False), pattern.value) is True:
                yield match
            else:
                self._miss(match, repr(pattern.value), value)
        elif isinstance(pattern, Items):
            items = _plain(value, listed=True)
            if isinstance(items, list) and len(items) == len(pattern.items):
                yield from self._all(list(zip(pattern.items, items, strict=True)), match)
            else:
                self._miss(match, f"a list of {len(pattern.items)}", value)
        elif isinstance(pattern, Either):
            for choice in pattern.choices:
                yield from self._value(choice, value, match)
        else:
            form = value
            for form in self._forms(value):
                if (producer := getattr(form, "producer", None)) is not None and str(producer.op) in pattern.ops:
                    yield from self._op(pattern, producer, form, match)
            self._miss(match, pattern.text, form)

    def _op(self, pattern: Op, node: Node, result: Any, match: Match) -> Iterator[Match]:
        match, declared = Match(match.names, (*match.nodes, node), (*match.parts, pattern.text)), node.parameter_names
        named = [*declared[: len(pattern.args)], *pattern.kwargs]
        if len(pattern.args) > len(declared) or any(name not in declared for name in pattern.kwargs):
            self._miss(match, pattern.text, f"{node.op}, which has other arguments")
            return
        for name in () if pattern.open else declared:
            if name not in named and not node.has_default(name):
                self._miss(match, f"the default {name}", node.argument(name))
                return
        given = [node.argument(name) for name in named]
        own = [(Anything(pattern.name), result)] if pattern.name else []
        for args in (pattern.args, pattern.args[::-1])[: 1 + pattern.commutes]:
            yield from self._all([*own, *zip([*args, *pattern.kwargs.values()], given, strict=True)], match)

    def _all(self, pairs: list[tuple[Any, Any]], match: Match) -> Iterator[Match]:
        if not pairs:
            yield match
            return
        for further in self._value(*pairs[0], match):
            yield from self._all(pairs[1:], further)

    def _same(self, first: Any, second: Any) -> bool:
        if not (isinstance(first, Facts) and isinstance(second, Facts)):
            return equal(first, second) is True
        # Two unsqueezes of one tensor hold the same numbers, but broadcast differently.
        alike = equal(getattr(first, "shape", None), getattr(second, "shape", None)) is not False
        return alike and list(self._forms(first))[-1] == list(self._forms(second))[-1]


def can_match(pattern: Pattern, present: Collection[str]) -> bool:
    """False if the pattern needs an op that is not among those present in the graph."""
    if isinstance(pattern, Either):
        return any(can_match(choice, present) for choice in pattern.choices)
    if isinstance(pattern, Op):
        inner = [*pattern.args, *pattern.kwargs.values()]
        return not pattern.ops.isdisjoint(present) and all(can_match(each, present) for each in inner)
    return True


def _plain(value: Any, listed: bool) -> Any:
    """Converts a small constant tensor to a number or a list, to compare it with a literal."""
    tensor: Any = value
    if not isinstance(value, Facts) or not tensor.constant or not isinstance(values := tensor.values, list):
        return value
    return values if listed else values[0] if len(values) == 1 else value
