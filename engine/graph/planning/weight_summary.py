"""Sums up a plan's stored weights by format."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from engine.graph.planning.records import StoredWeight
from engine.terminal import counted, size_in_bytes, table

_FLOAT16_BITS = 16


@dataclass(frozen=True)
class FormatTotal:
    format: str
    neural_engine: str
    weights: list[StoredWeight]

    @property
    def bytes(self) -> int:
        return sum(weight.bytes for weight in self.weights)


def totals_by_format(weights: Sequence[StoredWeight]) -> list[FormatTotal]:
    """The format with the most bytes comes first."""
    groups: dict[tuple[str, str], list[StoredWeight]] = defaultdict(list)
    for weight in weights:
        groups[weight.format, weight.neural_engine].append(weight)
    return sorted((FormatTotal(*key, group) for key, group in groups.items()), key=lambda total: -total.bytes)


def describe_weights(weights: Sequence[StoredWeight], unfolded: bool) -> list[str]:
    """Unless `unfolded`, says nothing of a model without compressed weights, and gives each format one line."""
    if not any(unfolded or weight.bits < _FLOAT16_BITS for weight in weights):
        return []
    lines = [f"weights: {size_in_bytes(sum(weight.bytes for weight in weights))}"]
    for total in totals_by_format(weights):
        amount = f"{counted(len(total.weights), 'weight')}, {size_in_bytes(total.bytes)}"
        lines.append(f"  {total.format}: {amount}. {total.neural_engine}")
        rows = [[each.module or each.node or "", str(each.shape), f"{each.bytes:,} bytes"] for each in total.weights]
        lines += [table(rows, "    ")] * unfolded
    return lines
