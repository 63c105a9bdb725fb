"""Decides which buffers become Core ML state.

One that is also used outside would go stale, so it stays in the program.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from engine.graph.facts.edges import Buffer, Host, Partition
from engine.graph.facts.graph import Graph
from engine.graph.facts.nodes import Call, Value
from engine.graph.planning.records import Finding
from engine.graph.planning.verdicts import finding_of
from engine.language.rules.rulebook import Rulebook
from engine.numerics.dtypes import FLOAT16_MAX
from engine.numerics.thresholds import PROMISED_HEADROOM

_DECLINED = "take_over_mutable_buffer is off"


@dataclass(frozen=True)
class StateDecision:
    buffer: Value
    # The partition that owns it, or None when the program keeps it.
    partition: int | None
    reason: str
    findings: list[Finding]


def users_of_state(graph: Graph, buffer: Value) -> list[Call]:
    new_value = graph.writes[buffer]
    return list(dict.fromkeys(call for call in (*buffer.readers, new_value.made_by, *new_value.readers) if call))


def decide_state(
    graph: Graph,
    partitions: list[Partition],
    rulebook: Rulebook,
    take_over: bool,
    host_of: Callable[[Partition], Host],
    peak_of: Callable[[str], float],
) -> list[StateDecision]:
    if not graph.writes:
        return []
    partition_of = {call: number for number, partition in enumerate(partitions) for call in partition.calls}
    new_values = Counter(graph.writes.values())
    host = functools.cache(lambda number: host_of(partitions[number]))

    def decide(buffer: Value, states: int) -> StateDecision:
        obstacle = _obstacle(graph, partitions, partition_of, buffer, new_values) if take_over else _DECLINED
        new_value = graph.writes[buffer]
        leaving = partitions[partition_of[new_value.made_by]].leaving if new_value.made_by in partition_of else []
        outputs = [value for value in leaving if value not in new_values]
        own = Host() if obstacle else replace(host(partition_of[buffer.readers[0]]), states=states)
        subject = Buffer(graph.environment, buffer, obstacle is None, new_value, outputs, own)
        firings = rulebook.evaluate("state", subject)
        obstacle = obstacle or next((firing.reason for firing in firings if firing.verdict == "cpu"), None)
        obstacle = obstacle or _beyond_float16(peak_of(buffer.name))
        owner = None if obstacle else partition_of[buffer.readers[0]]
        reason = obstacle or "one delegate reads and writes it"
        return StateDecision(buffer, owner, reason, [finding_of(firing) for firing in firings])

    # A buffer that stays in the program for a reason of its own does not count among its partition's states.
    alone = [decide(buffer, 1) for buffer in graph.writes]
    counts = Counter(each.partition for each in alone if each.partition is not None)
    return [
        decide(each.buffer, counts[each.partition])
        if each.partition is not None and counts[each.partition] > 1
        else each
        for each in alone
    ]


def _beyond_float16(peak: float) -> str | None:
    is_near = PROMISED_HEADROOM * peak > FLOAT16_MAX
    return f"it reaches {peak:,.0f} on the sample inputs, and Core ML would store it as float16" if is_near else None


def _obstacle(
    graph: Graph, partitions: list[Partition], partition_of: dict[Call, int], buffer: Value, new_values: Counter[Value]
) -> str | None:
    new_value = graph.writes[buffer]
    places = {partition_of.get(call) for call in users_of_state(graph, buffer)}
    if not any(reader in partition_of for reader in buffer.readers):
        return "no op in Core ML reads it"
    if None in places or new_value.made_by is None:
        return "it is used both inside and outside Core ML"
    if len(places) > 1:
        return "several delegates use it"
    if new_value.returned or buffer.returned or buffer in new_values or new_values[new_value] > 1:
        return "its value is also returned or stored in another buffer"
    if all(value in new_values for value in partitions[places.pop() or 0].leaving):
        return "its delegate would have no output left"
    return None
