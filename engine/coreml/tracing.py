"""Traces a MIL op back to the FX node that it was converted from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any


class NodeFinder:
    def __init__(self, nodes: Iterable[Any]) -> None:
        """`nodes` are the FX nodes of one delegate."""
        self._by_handle: dict[Any, list[str]] = defaultdict(list)
        for fx in nodes:
            self._by_handle[fx.meta.get("debug_handle")].append(fx.name)

    def find(self, name: str, handles: Iterable[int | None]) -> str | None:
        """Finds the op's node. The nodes of one decomposition share a debug handle, so the name breaks the tie."""
        nodes = [node for handle in handles if handle is not None for node in self._by_handle.get(handle, ())]
        return max(nodes, key=lambda node: len(node) * (node in name), default=None)

    def all_of(self, handle: int | None) -> list[str]:
        return [] if handle is None else self._by_handle.get(handle, [])
