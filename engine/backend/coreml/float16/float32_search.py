"""Searches for a small set of nodes to keep in float32, by bisecting the nodes that can run in float16."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Sequence, Set

# Each try runs the whole delegate. Nodes that are still undecided after this many stay in float32.
_MAX_TRIES = 60


def minimal_float32_set(
    costly: Sequence[Hashable], cheap: Sequence[Hashable], is_accurate: Callable[[Set[Hashable]], bool]
) -> set[Hashable]:
    """Returns the nodes to keep in float32.

    `is_accurate` tells whether the results are good with the given nodes in float32, and must be true for the full set.
    The costly nodes are tried first, since they decide how much of the work runs in float16.
    """
    float32, runs = {*costly, *cheap}, deque(run for run in (list(costly), list(cheap)) if run)
    for _ in range(_MAX_TRIES):
        if not runs:
            break
        run = runs.popleft()
        if is_accurate(float32.difference(run)):
            float32.difference_update(run)
        elif len(run) > 1:
            runs += [run[: len(run) // 2], run[len(run) // 2 :]]
    return float32
