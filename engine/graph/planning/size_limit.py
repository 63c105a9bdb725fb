"""Cuts a partition whose weights are over the size limit into several, with no op outside Core ML.

The cuts lie between neighbours in the model's own order of ops, so a part reads only from earlier parts.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine.graph.facts.graph import Graph
from engine.graph.facts.nodes import Call, Value
from engine.graph.planning.records import DELEGATE_SIZE, Evidence, Finding
from engine.graph.planning.segments import choose_cuts
from engine.graph.planning.state import users_of_state
from engine.graph.planning.weight_sizes import (
    WIDEST_BYTES,
    StoredSizes,
    WeightSizes,
    bytes_of,
    elements_of,
    makes_constants,
)
from engine.language.expressions.unknowns import Size
from engine.language.rules.chips import MODEL_SIZE
from engine.terminal import counted, size_in_bytes

# ExecuTorch enumerates the shapes of these dtypes only, and of several inputs only from this target.
_ENUMERABLE = ("float16", "float32", "int32", "int64")
_SEVERAL_ENUMERATED = 18
# Parting the users of a buffer costs more than any data that crosses.
_PARTED_BUFFER = 1 << 62
_EVIDENCE = [Evidence("reported", source) for source in MODEL_SIZE.sources]
_HELP = "Raise max_delegate_size (--max-delegate-size) if your devices take more, or compress the weights."


class Part(NamedTuple):
    calls: list[Call]
    findings: dict[Call, list[Finding]]


@dataclass(frozen=True)
class _Live:
    """A value that a cut before any of the steps from `first` to `last` would have to pass on."""

    value: Value
    first: int
    last: int
    # Why it cannot be passed on, if it cannot.
    obstacle: str | None


def may_exceed(constants: Iterable[Value], limit: int) -> bool:
    """A quick bound, which spares most models the exact count."""
    return WIDEST_BYTES * sum(map(elements_of, constants)) > limit


class SizeLimit:
    def __init__(
        self, graph: Graph, limit: int, is_enumerated: bool, refusal: Callable[[Value, Call], str | None]
    ) -> None:
        """`refusal` names the boundary rule, if any, that forbids a value to leave or to enter at a call."""
        self._graph, self._limit, self._is_enumerated, self._refusal = graph, limit, is_enumerated, refusal
        self._sizes = WeightSizes(graph)

    def cut(self, calls: list[Call]) -> list[Part]:
        steps = _steps(calls)
        stored = [self._stored_by(step) for step in steps]
        if (total := _size(stored)) <= self._limit:
            return [Part(calls, {})]
        live = self._live_values(steps)
        crossing = _sums(len(steps), ((each.first, each.last, bytes_of(each.value)) for each in live if each.first))
        parted = _sums(len(steps), self._buffer_spans(steps))
        places = [*self._allowed_places(len(steps), live), len(steps)]
        blocks = [_merged(stored[start:end]) for start, end in itertools.pairwise(places)]
        costs = [crossing[place] + _PARTED_BUFFER * parted[place] for place in places[:-1]]
        bounds = [0, *(places[n] for n in choose_cuts(blocks, costs, self._limit)), len(steps)]

        parts = []
        for start, end in itertools.pairwise(bounds):
            own = sorted(itertools.chain(*steps[start:end]), key=lambda call: call.position)
            parts.append(Part(own, {}))
            if start:
                parts[-1].findings[steps[start][-1]] = [self._cut_finding(total, len(bounds) - 1, crossing[start])]
            if (size := _size(stored[start:end])) > self._limit:
                heaviest = max(range(start, end), key=lambda n: sum(stored[n].values()))
                finding = self._excess_finding(size, sum(stored[heaviest].values()), live, start, end)
                parts[-1].findings.setdefault(steps[heaviest][-1], []).append(finding)
        return parts

    def _stored_by(self, step: list[Call]) -> StoredSizes:
        read = [value for call in step if not makes_constants(call) for value in call.reads if value.folds]
        made = [value for call in filter(makes_constants, step) for value in call.makes]
        passed_on = [value for value in made if value.returned or not value.folds]
        return _merged([self._sizes.stored_for(value) for value in read + passed_on])

    def _live_values(self, steps: list[list[Call]]) -> list[_Live]:
        step_of = {call: number for number, step in enumerate(steps) for call in step}
        found = []
        for value in dict.fromkeys(value for call in step_of for value in call.reads):
            maker = value.made_by if value.made_by in step_of else None
            if maker is None and value.folds:  # Each part gets a copy of a weight.
                continue
            made = step_of[maker] if maker else -1
            if later := [reader for reader in value.readers if step_of.get(reader, -1) > made]:
                obstacle = self._obstacle(value, [maker, *later]) if maker else None
                found.append(_Live(value, made + 1, max(step_of[reader] for reader in later), obstacle))
        return found

    def _obstacle(self, value: Value, users: list[Call]) -> str | None:
        if self._is_enumerated and value.dtype not in _ENUMERABLE:
            return f"with enumerated shapes, a delegate takes no {value.dtype} input"
        return next(filter(None, (self._refusal(value, call) for call in users)), None)

    def _allowed_places(self, count: int, live: list[_Live]) -> list[int]:
        blocked = _sums(count, ((each.first, each.last, 1) for each in live if each.obstacle))
        if self._is_enumerated and self._graph.environment.ios < _SEVERAL_ENUMERATED:
            dynamic = (each for each in live if any(isinstance(size, Size) for size in each.value.shape))
            flexible = _sums(count, ((each.first, each.last, 1) for each in dynamic))
            blocked = [own + (inputs > 1) for own, inputs in zip(blocked, flexible, strict=True)]
        return [place for place in range(count) if not (place and blocked[place])]

    def _buffer_spans(self, steps: list[list[Call]]) -> Iterable[tuple[int, int, int]]:
        step_of = {call: number for number, step in enumerate(steps) for call in step}
        for buffer in self._graph.writes:
            if own := [step_of[call] for call in users_of_state(self._graph, buffer) if call in step_of]:
                yield min(own) + 1, max(own), 1

    def _cut_finding(self, total: int, count: int, crossing: int) -> Finding:
        reason = (
            f"{size_in_bytes(total)} of weights are over the limit of {size_in_bytes(self._limit)} for one delegate, "
            f"so they are cut into {counted(count, 'delegate')}; one starts here, where {size_in_bytes(crossing)} cross"
        )
        return Finding(DELEGATE_SIZE, "cut", "repair", reason, _HELP, _EVIDENCE)

    def _excess_finding(self, size: int, heaviest: int, live: list[_Live], start: int, end: int) -> Finding:
        over = f"over the limit of {size_in_bytes(self._limit)}, so it may not load or not reach the Neural Engine"
        if heaviest > self._limit:
            reason = f"this op alone has {size_in_bytes(heaviest)} of weights, which puts its delegate {over}"
            help_text = "Compress its weight, or split the op into several smaller ones in the model."
            return Finding(DELEGATE_SIZE, "one-op", "warn", reason, help_text, _EVIDENCE)
        inside = [each for each in live if each.obstacle and each.first < end and each.last > start]
        if longest := max(inside, key=lambda each: each.last - each.first, default=None):
            why = f"`{longest.value.name}` cannot pass between delegates ({longest.obstacle})"
        else:
            why = f"before iOS {_SEVERAL_ENUMERATED}, only one input of a delegate can have enumerated shapes"
        reason = f"its delegate has {size_in_bytes(size)} of weights, {over}. It cannot be cut further, since {why}"
        help_text = "Compress the weights, or export the model in parts or with fixed sizes."
        return Finding(DELEGATE_SIZE, "no-cut", "warn", reason, help_text, _EVIDENCE)


def _steps(calls: list[Call]) -> list[list[Call]]:
    """Groups the calls, in an order that can run, so that no cut need be considered inside a group.

    A call on constants alone joins its first user, which ends the group. One that only finishes a buffer's new value,
    which export puts at the end of the graph, follows its operands.
    """
    inside, waiting = set(calls), set(filter(makes_constants, calls))
    rank: dict[Call, int] = {}
    for call in (call for call in calls if call not in waiting):
        only_writes = call.makes and all(v in call.graph.new_states and not v.readers for v in call.makes)
        earlier = [rank[producer] for producer in call.producers if producer in rank] if only_writes else []
        rank[call] = max(earlier, default=call.position)
    steps = []
    # A constant that no call of the partition reads has a step of its own.
    unread = [call for call in calls if call in waiting and inside.isdisjoint(call.users)]
    for call in (*sorted(rank, key=rank.__getitem__), *unread):
        step = [call]
        for member in step:
            step += (needed := [producer for producer in member.producers if producer in waiting])
            waiting.difference_update(needed)
        steps.append(step[::-1])
    return steps


def _sums(count: int, spans: Iterable[tuple[int, int, int]]) -> list[int]:
    """For each place, the total amount of the spans (first, last, amount) that include it."""
    changes = [0] * (count + 1)
    for first, last, amount in spans:
        changes[first] += amount
        changes[last + 1] -= amount
    return list(itertools.accumulate(changes[:count]))


def _merged(stored: Sequence[StoredSizes]) -> StoredSizes:
    return {key: size for each in stored for key, size in each.items()}


def _size(stored: Sequence[StoredSizes]) -> int:
    return sum(_merged(stored).values())
