"""The groups of ops in rules/analyses and rules/definitions.yaml, for the analyses that do not run inside a rule."""

from __future__ import annotations

import functools
from typing import Any

from engine.graph import ops
from engine.language.rules.loader import bundled_group


@functools.cache
def ops_in_group(name: str) -> frozenset[str]:
    """Returns every overload in a group. Users' rules cannot change it, since a file is verified without them."""
    return frozenset(
        each for op in bundled_group(name) for each in ({op} if op.startswith("mil.") else ops.resolve(op))
    )


def is_in_group(node: Any, group: str) -> bool:
    return node.op == "call_function" and ops.name_of(node.target) in ops_in_group(group)
