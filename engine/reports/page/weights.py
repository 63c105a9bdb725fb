"""The page's table of weights, in which each stored copy has one row."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from engine.graph.planning.plan import Plan
from engine.graph.planning.records import StoredWeight


@dataclass
class WeightRow:
    weight: StoredWeight
    # The methods that read this copy.
    methods: list[str]
    # How many other copies of the same values the file holds.
    copies: int = 0


def weight_rows(plans: list[Plan]) -> list[WeightRow]:
    """The largest comes first."""
    rows: dict[object, WeightRow] = {}
    for plan in plans:
        for position, weight in enumerate(plan.weights):
            key = (plan.method, position) if weight.shared_in is None else (weight.shared_in, *_content(weight))
            row = rows.setdefault(key, WeightRow(weight, []))
            row.methods += [plan.method] * (plan.method not in row.methods)
    counts = Counter(_content(row.weight) for row in rows.values())
    for row in rows.values():
        row.copies = 0 if row.weight.checksum is None else counts[_content(row.weight)] - 1
    return sorted(rows.values(), key=lambda row: -row.weight.bytes)


def _content(weight: StoredWeight) -> tuple[object, ...]:
    return weight.checksum, weight.format, *weight.shape
