"""The bundled groups of ops, for the analyses that do not run inside a rule."""

from __future__ import annotations

import functools

from engine.facts import ops
from engine.rules.loading import bundled_definitions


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
