"""The bundled groups of ops, for the analyses that do not run inside a rule."""

from __future__ import annotations

import functools
from typing import Any

from engine.graph import ops
from engine.language.rules.loader import bundled_definitions


@functools.cache
def ops_in_group(name: str) -> frozenset[str]:
    """Returns an op group of rules/roles.yaml.

    Only bundled groups are used, since a saved file is verified without rules.
    """
    return (
        bundled_definitions()
        .definitions_for(bundled=True)
        .resolve(name, lambda op: {op} if op.startswith("mil.") else ops.resolve(op))
    )


def is_in_group(node: Any, group: str) -> bool:
    return node.op == "call_function" and ops.name_of(node.target) in ops_in_group(group)
