"""Reuses the rules' answer for one call on every call that looks the same to them.

Calls with one signature differ only in their context: their producers, their users and the data of constants. An
evaluation logs each such fact that it reads. A later call is asked the same questions in the same order, and if it
gives the same answers, the rules would too. The logs of one signature form a decision tree.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from engine.graph.facts.declarations import ContextRead
from engine.graph.facts.nodes import Call, Value
from engine.language.patterns.matcher import Match
from engine.language.rules.compiled_rule import CompiledRule
from engine.language.rules.rulebook import Firing

# Asking more questions than this costs about as much as evaluating the rule.
_MAX_READS = 200


class _Neighbourhood:
    """The calls and values that have been reached from one call, numbered in that order."""

    def __init__(self, call: Call) -> None:
        self.objects: list[Any] = [call, *call.reads, *call.makes]
        self._numbers: dict[Any, int] = {}

    @property
    def numbers(self) -> dict[Any, int]:
        """Made on first use, since most answers are plain values."""
        self._numbers = self._numbers or {each: number for number, each in enumerate(self.objects)}
        return self._numbers

    def answer(self, found: Any) -> Any:
        """Returns a fact's value as a key that is equal wherever the rules cannot tell two places apart."""
        if found is None or found is True or found is False:
            return found
        if type(found) is Call:
            numbers, known = self.numbers, []
            if found in numbers:
                return numbers[found]
            for each in (found, *found.reads, *found.makes):
                known.append(number := numbers.setdefault(each, len(self.objects)))
                if number == len(self.objects):
                    self.objects.append(each)
            return found.signature(), _constant_results(found), *known
        if type(found) is list:
            return tuple(map(self.answer, found))
        return repr(found.item()) if torch.is_tensor(found) else found


@dataclass(slots=True)
class _Step:
    # The next question: which object, which fact, and its arguments. None at a leaf.
    question: tuple[int, Callable[..., Any], tuple[Any, ...]] | None = None
    branches: dict[Any, _Step] = field(default_factory=dict)
    # At a leaf: what fired, and the numbers of the objects that its matches name.
    firings: list[Firing] = field(default_factory=list)
    numbers: dict[Any, int] = field(default_factory=dict)


class RuleMemo:
    """Caches the results of the rules that apply to one signature."""

    def __init__(self, rules: Sequence[CompiledRule]) -> None:
        # Which modules a rule covers is no part of a signature.
        self._always = [rule for rule in rules if rule.rule.spec.modules]
        self._shared = [rule for rule in rules if not rule.rule.spec.modules]
        self._roots: dict[Any, _Step] = {}

    def firings(self, call: Call, apply: Callable[[CompiledRule], list[Firing]]) -> list[Firing]:
        """Returns the firings in no particular order. The list may be shared between calls, and must not be changed."""
        found = self._lookup(call)
        if found is None:
            found = self._evaluate(call, apply)
        if not self._always:
            return found
        return found + [f for rule in self._always if rule.covers_module(call.module_path) for f in apply(rule)]

    def _lookup(self, call: Call) -> list[Firing] | None:
        step = self._roots.get(_constant_results(call))
        if step is None or not (step.question or step.numbers):
            return None if step is None else step.firings
        neighbourhood = _Neighbourhood(call)
        while step is not None and step.question:
            number, read, args = step.question
            step = step.branches.get(neighbourhood.answer(read(neighbourhood.objects[number], *args)))
        if step is None or not step.numbers:
            return None if step is None else step.firings
        return [_relocated(firing, lambda each: neighbourhood.objects[step.numbers[each]]) for firing in step.firings]

    def _evaluate(self, call: Call, apply: Callable[[CompiledRule], list[Firing]]) -> list[Firing]:
        firings: list[Firing] = []
        reads: dict[ContextRead, None] = {}
        for rule in list(self._shared):
            log: dict[ContextRead, None] = {}
            call.graph.context_log = log
            try:
                own = apply(rule)
            finally:
                call.graph.context_log = None
            if len(log) <= _MAX_READS and all(read is not None for _, read, _ in log):
                firings += own
                reads |= log
            else:
                self._shared.remove(rule)
                self._always.append(rule)
                self._roots.clear()  # Their questions and firings include this rule's.
        neighbourhood, step = _Neighbourhood(call), self._roots.setdefault(_constant_results(call), _Step())
        for subject, read, args in reads:
            assert read is not None
            step.question = neighbourhood.numbers[subject], read, args
            step = step.branches.setdefault(neighbourhood.answer(read(subject, *args)), _Step())
        step.firings = firings
        step.numbers = neighbourhood.numbers if any(firing.match.nodes for firing in firings) else {}
        return firings


def _constant_results(call: Call) -> int:
    """Counts the constant results. This is not in the signature, since it is known only after the rules have run."""
    return len([value for value in call.makes if value in call.graph.constants])


def _relocated(firing: Firing, counterpart: Callable[[Any], Any]) -> Firing:
    """The same firing, with its match at another place of the graph."""

    def moved(each: Any) -> Any:
        if isinstance(each, list):
            return list(map(moved, each))
        return counterpart(each) if isinstance(each, Call | Value) else each

    if not firing.match.nodes:
        return firing
    names = {name: moved(value) for name, value in firing.match.names.items()}
    return firing._replace(match=Match(names, tuple(map(counterpart, firing.match.nodes)), firing.match.parts))
