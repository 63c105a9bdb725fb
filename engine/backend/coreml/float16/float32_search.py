"""Searches for a small set of nodes to keep in float32, by bisecting the nodes that can run in float16."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any

from engine.backend.coreml import internals
from engine.backend.coreml.float16.measurement import Measurement
from engine.backend.coreml.float16.survey import all_ops, kind_of
from engine.graph.op_groups import ops_in_group
from engine.numerics.thresholds import FIX_TARGET_DB, FIX_TARGET_TIE_SHARE

# Each try runs the whole delegate. Nodes that are still undecided after this many stay in float32.
_MAX_TRIES = 60


def ops_needing_float32(
    function: Any, measured: Measurement, in_float16: Callable[[Any], bool], stays_float32: Callable[[Any], bool]
) -> list[Any] | None:
    """One op of each node that accurate results need in float32. None if even all the nodes would not be enough."""
    peaks, narrowed = measured.survey.peaks, filter(in_float16, all_ops(function))
    floats = [op for op in narrowed if any(v in peaks for v in (*op.outputs, *op.get_flattened_inputs()))]
    by_node = {internals.debug_handle(op): op for op in floats}
    costly = {internals.debug_handle(op) for op in floats if kind_of(op) in ops_in_group("MIL_COSTLY")}

    def is_accurate(nodes: Set[Any]) -> bool:
        return not measured.miss(
            lambda op: stays_float32(op) or internals.debug_handle(op) in nodes, FIX_TARGET_DB, FIX_TARGET_TIE_SHARE
        )

    if not is_accurate(by_node.keys()):
        return None
    needed = minimal_float32_set(
        [n for n in by_node if n in costly], [n for n in by_node if n not in costly], is_accurate
    )
    return [op for node, op in by_node.items() if node in needed]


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
