"""Cuts a graph into the fewest partitions, in linear time.

Nodes are numbers in topological order. A node's stage is the most times that any path to it leaves Core ML
and comes back. Nodes of one stage form one partition: no path between them passes outside, so there is no
cycle, and the longest such path shows that fewer partitions are impossible.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

Sources = Sequence[Sequence[int]]
# Holding one group together can pull another apart, so they are settled over a few passes.
_SETTLING_PASSES = 4


def count_partitions(sources: Sources, inside: Sequence[bool]) -> int:
    return max(_earliest(sources, inside, {}), default=-1) + 1


def assign_stages(
    sources: Sources, inside: Sequence[bool], groups: Sequence[Collection[int]] = (), late: Collection[int] = ()
) -> list[int | None]:
    """Returns each node's partition.

    If that adds no partition, each group shares one and `late` nodes join their users.
    """
    floors: dict[int, int] = {}
    stages = _earliest(sources, inside, floors)
    last = max(stages, default=-1)
    if last > 0:
        latest = _latest(sources, inside, last, {})
        for _ in range(_SETTLING_PASSES):
            raised = False
            for group in groups:
                wanted = max(stages[node] for node in group)
                if all(inside[node] and latest[node] >= wanted for node in group):
                    raised = raised or any(stages[node] < wanted for node in group)
                    floors.update({node: max(wanted, floors.get(node, 0)) for node in group})
            if not raised:
                break
            stages = _earliest(sources, inside, floors)
        fixed = {node: stage for node, stage in enumerate(stages) if inside[node] and node not in late}
        stages = _latest(sources, inside, last, fixed)
    numbers = {stage: n for n, stage in enumerate(sorted({s for s, kept in zip(stages, inside, strict=True) if kept}))}
    return [numbers[stage] if kept else None for stage, kept in zip(stages, inside, strict=True)]


def _earliest(sources: Sources, inside: Sequence[bool], floors: dict[int, int]) -> list[int]:
    """Returns each node's earliest stage. An outside node gets that of the last partition that it depends on, or -1."""
    stages: list[int] = []
    for node, kept in enumerate(inside):
        stage = floors.get(node, 0) if kept else -1
        for source in sources[node]:
            needed = stages[source] + (kept and not inside[source])
            if needed > stage:
                stage = needed
        stages.append(stage)
    return stages


def _latest(sources: Sources, inside: Sequence[bool], last: int, fixed: dict[int, int]) -> list[int]:
    stages = [fixed.get(node, last) for node in range(len(inside))]
    for node in reversed(range(len(inside))):
        for source in sources[node]:
            allowed = stages[node] - (inside[node] and not inside[source])
            if allowed < stages[source]:
                stages[source] = allowed
    return stages
