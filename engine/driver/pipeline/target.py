"""The one deployment target of a program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from engine.backend.coreml import specs
from engine.backend.executorch.internals import source_of_program
from engine.backend.executorch.settings import OLDEST_TARGET
from engine.driver.pipeline.request import Request
from engine.errors import EngineError
from engine.graph.facts.edges import Crossing
from engine.graph.facts.graph import Graph
from engine.graph.input_writes import written_inputs
from engine.language.rules.versions import TARGETS

# The first target that supports state, models without inputs, and weights shared between methods.
STATEFUL_TARGET = 18


def choose_target(programs: Mapping[str, Any], requests: Sequence[tuple[str, Request]]) -> int:
    """Returns the target named for any method, or else the lowest that suits every method."""
    named = {request.settings.target: method for method, request in requests if request.settings.target}
    sharing = [specs.sharing_asked(request.compile_specs) for _, request in requests]
    several = len({method for method, _ in requests}) > 1
    # Methods that share nothing are separate Core ML models, and each may keep a target of its own.
    if len(named) > 1 and several and not all(asked is False for asked in sharing):
        both = " and ".join(f"iOS{target} for {method}" for target, method in named.items())
        raise EngineError(f"two deployment targets in one program: {both}")
    if several and any(sharing):
        if named and max(named) < STATEFUL_TARGET:
            raise EngineError(f"sharing weights between methods needs iOS{STATEFUL_TARGET}, not iOS{max(named)}")
        return max(named, default=STATEFUL_TARGET)
    if named:
        return max(named)
    least = max(
        lowest_target(programs[m].graph, programs[m].graph_signature, r.options.take_over_state) for m, r in requests
    )
    least = max(least, *(request.compression.best_target for _, request in requests))
    return next(
        ios for ios in TARGETS if ios >= least and not any(_is_too_old(ios, programs[m], r) for m, r in requests)
    )


def _is_too_old(ios: int, program: Any, request: Request) -> bool:
    """Whether a rule that a later target lifts would keep an op or an input's consumer outside Core ML."""
    rulebook = request.settings.book(ios)
    newest = replace(rulebook.environment, ios=TARGETS[-1])
    lifted_later = [
        r for r in rulebook.compiled if r.rule.spec.verdict == "cpu" and not r.rule.spec.applies.holds(newest)
    ]
    if not lifted_later:
        return False
    graph = Graph(source_of_program(program, rulebook.environment))
    entering = [(Crossing(rulebook.environment, v, c), c) for v in graph.inputs if v.role == "input" for c in v.readers]
    subjects: dict[str, list[tuple[Any, Any]]] = {"node": [(call, call) for call in graph.calls], "boundary": entering}
    return any(
        firing.verdict == "cpu" and firing.kind == "fired"
        for rule in lifted_later
        for subject, call in subjects.get(rule.scope, ())
        if rule.covers(call.target_name) and rule.covers_module(call.module_path)
        for firing in rulebook.apply(rule, subject, call.target_name)
    )


def lowest_target(graph: torch.fx.Graph, signature: Any, take_over_state: bool = True) -> int:
    """Returns the oldest target that can run the graph. Without a signature, placeholder names identify the weights."""
    names = [fx.name for fx in graph.find_nodes(op="placeholder")]
    buffers = signature.inputs_to_buffers if signature else [name for name in names if name.startswith("b_")]
    has_inputs = signature.user_inputs if signature else any(name[:2] not in ("p_", "b_", "c_") for name in names)
    has_state = (signature and signature.buffers_to_mutate) or any(fx.name in buffers for fx in written_inputs(graph))
    return STATEFUL_TARGET if not has_inputs or (has_state and take_over_state) else OLDEST_TARGET
