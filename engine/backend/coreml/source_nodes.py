"""Traces a MIL op back to the FX node that it was converted from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from engine.graph import ops
from engine.graph.op_groups import ops_in_group


class NodeFinder:
    def __init__(self, nodes: Iterable[Any]) -> None:
        """`nodes` are the FX nodes of one delegate."""
        self._by_handle: dict[Any, list[str]] = defaultdict(list)
        self._decompressions: set[str] = set()
        for fx in nodes:
            self._by_handle[fx.meta.get("debug_handle")].append(fx.name)
            if ops.name_of(fx.target) in ops_in_group("DECOMPRESSIONS"):
                self._decompressions.add(fx.name)

    def find(self, name: str, handles: Iterable[int | None]) -> str | None:
        """Finds the op's node. The nodes of one decomposition share a debug handle, so the name breaks the tie.

        The expansion of a compressed weight has the handle of its reader, which is the one that does the work.
        """
        nodes = [node for handle in handles if handle is not None for node in self._by_handle.get(handle, ())]
        stem = f"_{name.partition('_')[0]}_"

        def likeness(node: str) -> tuple[int, bool, bool]:
            return len(node) * (node in name), node not in self._decompressions, stem in node

        return max(nodes, key=likeness, default=None)

    def all_of(self, handle: int | None) -> list[str]:
        return [] if handle is None else self._by_handle.get(handle, [])
