"""The values that a graph's nodes have on one call, computed when they are first asked for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from engine import torch_internals
from engine.errors import LimitError
from engine.graph.evaluation.eager import repeatable

# Beyond this many bytes the oldest values are dropped, and computed again if they are needed.
_MOST_KEPT_BYTES = 1 << 30


class KnownValues:
    def __init__(self, sources_of: Callable[[Any], Iterable[Any]], compute: Callable[[Any, Any], Any]) -> None:
        """`compute` takes a node, and a function that gives the value of each of its sources."""
        self._sources_of, self._compute = sources_of, compute
        self._kept: dict[Any, Any] = {}
        self._bytes = 0
        self._failed: set[Any] = set()

    def of(self, nodes: Sequence[Any]) -> list[Any] | None:
        """None if one of them cannot be computed, as behind an op that has no eager kernel."""
        missing = self._missing(nodes)
        if not self._failed.isdisjoint(missing):
            return None
        uses = Counter([*nodes, *(source for node in missing for source in self._sources_of(node))])
        with repeatable():
            for node in missing:
                try:
                    self._kept[node] = value = self._compute(node, self._kept.__getitem__)
                except LimitError:
                    raise
                except Exception:
                    self._failed.add(node)
                    return None
                self._bytes += self._size(node, value)
                uses.subtract(self._sources_of(node))
                self._trim(uses)
        return [self._kept[node] for node in nodes]

    def _missing(self, nodes: Sequence[Any]) -> list[Any]:
        """The nodes that have yet to be computed for these, each after its sources."""
        order: dict[Any, None] = {}
        pending = [(node, False) for node in nodes]
        while pending:
            node, is_ready = pending.pop()
            if is_ready:
                order[node] = None
            elif node not in order and node not in self._kept:
                pending += [(node, True), *((source, False) for source in self._sources_of(node))]
        return list(order)

    def _trim(self, uses: Counter[Any]) -> None:
        for node in list(self._kept) if self._bytes > _MOST_KEPT_BYTES else ():
            if not uses[node] and self._bytes > _MOST_KEPT_BYTES // 2:
                self._bytes -= self._size(node, self._kept.pop(node))

    def _size(self, node: Any, value: Any) -> int:
        """A node without sources is an input or a weight, which is in memory anyway."""
        leaves = torch_internals.tree_leaves(value) if any(True for _ in self._sources_of(node)) else ()
        return sum(leaf.numel() * leaf.element_size() for leaf in leaves if torch.is_tensor(leaf))
