"""Carries findings from an op to its pieces, through node metadata that survives decomposition."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from engine import hooks
from engine.graph import ops
from engine.graph.planning.records import Evidence, Finding
from engine.graph.program import user_inputs


def _mark(fx: Any, key: str, text: str) -> None:
    # A new dict, since the old one may be the user's.
    fx.meta["custom"] = {**fx.meta.get("custom", {}), key: text}


def attach(fx: Any, findings: Iterable[Finding], op: str | None = None) -> None:
    """Stores findings in the node's metadata. `op` is the op that they were found on, if that is not the node's."""
    earlier = json.loads(fx.meta.get("custom", {}).get(hooks.FINDINGS, "[]"))
    stored = [dataclasses.asdict(finding) | {"decomposed_from": op or ops.name_of(fx.target)} for finding in findings]
    if added := [finding for finding in stored if finding not in earlier]:
        _mark(fx, hooks.FINDINGS, json.dumps(earlier + added))


def _nodes(graph: torch.fx.Graph) -> list[Any]:
    """Returns all nodes, including those in control-flow subgraphs."""
    modules = graph.owning_module.modules() if graph.owning_module else ()
    graphs = dict.fromkeys([graph, *(m.graph for m in modules if isinstance(m, torch.fx.GraphModule))])
    return [fx for each in graphs for fx in each.nodes]


def findings_in(graph: torch.fx.Graph) -> dict[Any, list[Finding]]:
    return {
        fx: [Finding(**f | {"evidence": [Evidence(**e) for e in f["evidence"]]}) for f in json.loads(text)]
        for fx in _nodes(graph)
        if "custom" in fx.meta and (text := fx.meta["custom"].get(hooks.FINDINGS))
    }


def mark_shared(program: Any, buffers: Collection[str]) -> None:
    """Marks the buffers that another method also uses.

    They are not constants, even in a method that only reads them.
    """
    targets = program.graph_signature.inputs_to_buffers
    for fx in program.graph.find_nodes(op="placeholder") if buffers else ():
        if targets.get(fx.name) in buffers:
            _mark(fx, hooks.SHARED_BUFFER, "yes")


def mark_inputs(program: Any, large: Mapping[int, float], integers: Mapping[int, float]) -> None:
    """Marks the user inputs, by position, with the magnitudes that their samples have."""
    inputs = user_inputs(program)
    for key, sizes in ((hooks.LARGE_INPUT, large), (hooks.INTEGER_INPUT, integers)):
        for position, size in sizes.items():
            _mark(inputs[position], key, str(size))


@contextlib.contextmanager
def origins_marked(graph: torch.fx.Graph) -> Iterator[dict[Any, str]]:
    """Temporarily gives each node a mark that all nodes derived from it inherit. The graph is restored on exit."""
    metas = {fx: fx.meta for fx in _nodes(graph)}
    marks = {fx: str(number) for number, fx in enumerate(metas)}
    try:
        for fx, meta in metas.items():
            fx.meta = dict(meta)
            # torch copies the marks of an op to a buffer placeholder of the same name, and raises if that has its own.
            if fx.op != "placeholder":
                _mark(fx, hooks.ORIGIN, marks[fx])
        yield marks
    finally:
        for fx, meta in metas.items():
            fx.meta = meta


def origin_of(fx: Any) -> str | None:
    return fx.meta.get("custom", {}).get(hooks.ORIGIN)


def rules_on(fx: Any, verdict: str | None = None) -> set[str]:
    """The ids of the rules whose findings the node carries: all, or those with this verdict."""
    findings = json.loads(fx.meta.get("custom", {}).get(hooks.FINDINGS, "[]"))
    return {finding["rule"] for finding in findings if verdict in (None, finding["verdict"])}
