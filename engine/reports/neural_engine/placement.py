"""Core ML's choice of backends: the shortest path through the ops, taken in the order of the file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from engine.language.rules.format import Backend
from engine.reports.neural_engine.eligibility import Charges

# Times are summed as whole picoseconds, so that paths of equal cost tie exactly.
_TICKS = 1_000_000


class Path(NamedTuple):
    microseconds: float
    backends: list[Backend]


def shortest_path(ops: Sequence[Mapping[Backend, float]], charges: Charges) -> Path:
    """Returns the fastest assignment of ops to backends, given each op's time on the backends that support it.

    Ties go to the path that switches least often, and then latest.
    """
    switch = round(charges.switch * _TICKS)
    # By the backend of the latest op: the cost and the number of switches of the best path that ends there.
    best: dict[Backend | None, tuple[int, int]] = {None: (0, 0)}
    came_from: list[dict[Backend | None, Backend | None]] = []
    for times in ops:
        reached: dict[Backend | None, tuple[int, int]] = {}
        came_from.append({})
        for backend, time in times.items():
            launch = round(charges.launch.get(backend, 0) * _TICKS)
            ways = {
                before: (cost + launch + switch * bool(before), switches + bool(before))
                for before, (cost, switches) in best.items()
                if before != backend
            }
            if backend in best:
                ways[backend] = best[backend]
            came_from[-1][backend] = before = min(ways, key=ways.__getitem__)
            reached[backend] = ways[before][0] + round(time * _TICKS), ways[before][1]
        best = reached
    # On a tie, prefer to end on a backend without a launch cost.
    ends = {
        end: (cost + round(charges.finish.get(end, 0) * _TICKS), switches, charges.launch.get(end, 0))
        for end, (cost, switches) in best.items()
        if end
    }
    if not ends:
        return Path(0, [])
    backends = [min(ends, key=ends.__getitem__)]
    for step in reversed(came_from[1:]):
        backends.append(step[backends[-1]] or backends[-1])
    return Path(ends[backends[0]][0] / _TICKS, backends[::-1])
