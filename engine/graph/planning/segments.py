"""Cuts a row of blocks into the fewest segments that fit a limit, at the cheapest places, in linear time."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable, Mapping, Sequence

Block = Mapping[Hashable, int]
# A block that cannot fit keeps neighbours with up to this share of the limit, such as scalars.
_NEGLIGIBLE = 0.01


def choose_cuts(blocks: Sequence[Block], costs: Sequence[int], limit: int) -> list[int]:
    """Returns the first block of each segment after the first.

    A block gives the bytes of each array that it needs, and a segment holds an array once. `costs[n]` is that of a cut
    before block n. Of equally cheap cuts the last is taken, which leaves an activation with the layer before it.
    """
    # For each n, the segments and the cost of the best way to cut the blocks before it, and where its last one starts.
    best: list[tuple[int, int]] = [(0, 0)]
    starts = [0]
    # The starts that may still be the best, with rising totals.
    candidates: deque[int] = deque()
    for end, earliest in enumerate(_earliest_starts(blocks, limit)):
        while candidates and best[candidates[-1]] >= best[end]:
            candidates.pop()
        candidates.append(end)
        while candidates[0] < earliest:
            candidates.popleft()
        count, cost = best[candidates[0]]
        best.append((count + 1, cost + (costs[end + 1] if end + 1 < len(blocks) else 0)))
        starts.append(candidates[0])
    cuts = [len(blocks)]
    while start := starts[cuts[-1]]:
        cuts.append(start)
    return cuts[:0:-1]


def _earliest_starts(blocks: Sequence[Block], limit: int) -> list[int]:
    """For each block, the first one that a segment which ends with it may start at."""
    held: Counter[Hashable] = Counter()
    size, start, found = 0, 0, []
    oversized, allowance = -1, limit
    for end, block in enumerate(blocks):
        size += sum(own for key, own in block.items() if not held[key])
        held.update(block.keys())
        if (own_size := sum(block.values())) > limit:
            oversized, allowance = end, own_size + int(_NEGLIGIBLE * limit)
        while size > (allowance if oversized >= start else limit):
            held.subtract(blocks[start].keys())
            size -= sum(own for key, own in blocks[start].items() if not held[key])
            start += 1
        found.append(start)
    return found
