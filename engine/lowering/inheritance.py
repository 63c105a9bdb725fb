"""Carries findings from an op to its pieces, through node metadata that survives decomposition."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable

from engine.facts.graph import Graph
from engine.facts.nodes import Call
from engine.planning.plan import Evidence, Finding

_KEY = "coreml_rules"


def bequeath(call: Call, findings: Iterable[Finding]) -> None:
    custom = call.fx.meta.get("custom", {})
    earlier = json.loads(custom.get(_KEY, "[]"))
    stored = [dataclasses.asdict(finding) | {"decomposed_from": call.target_name} for finding in findings]
    if added := [finding for finding in stored if finding not in earlier]:
        # A new dict, since the old one may be the user's.
        call.fx.meta["custom"] = {**custom, _KEY: json.dumps(earlier + added)}


def inherited(graph: Graph) -> dict[Call, list[Finding]]:
    found = {}
    for call in graph.calls:
        if text := call.fx.meta.get("custom", {}).get(_KEY):
            found[call] = [
                Finding(**f | {"evidence": [Evidence(**e) for e in f["evidence"]]}) for f in json.loads(text)
            ]
    return found
