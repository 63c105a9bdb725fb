"""Finds few nodes to keep in float32, by narrowing ever shorter runs of them for as long as the results hold."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Sequence, Set

# Each try runs the whole delegate. What is still in doubt after these stays in float32.
_MOST_TRIES = 60


def fewest_wide(
    costly: Sequence[Hashable], cheap: Sequence[Hashable], holds: Callable[[Set[Hashable]], bool]
) -> set[Hashable]:
    """`holds` says whether the results are good with the given nodes in float32, as they are with all of them.

    The costly nodes are tried first, since they decide how much of the work stays in float16.
    """
    wide, runs = {*costly, *cheap}, deque(run for run in (list(costly), list(cheap)) if run)
    for _ in range(_MOST_TRIES):
        if not runs:
            break
        run = runs.popleft()
        if holds(wide.difference(run)):
            wide.difference_update(run)
        elif len(run) > 1:
            runs += [run[: len(run) // 2], run[len(run) // 2 :]]
    return wide
