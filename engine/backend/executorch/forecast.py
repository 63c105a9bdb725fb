"""Predicts the plan of a graph that ExecuTorch has not decomposed yet.

The ops that a call decomposes into, its pieces, do not exist yet, so the graph is planned twice. The optimistic layout
assumes that all pieces convert. The conservative one leaves a call outside Core ML unless a preview shows that they do.
If both keep the same calls whole, the pieces cannot change the answer.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from engine import torch_internals
from engine.backend.coreml.conversion.trial import Trial
from engine.backend.coreml.conversion.validation import ConversionValidator
from engine.backend.executorch.preview import pieces_of
from engine.graph.facts.graph import Graph, GraphSource
from engine.graph.facts.nodes import Call
from engine.graph.planning import node_metadata
from engine.graph.planning.layout import Layout
from engine.graph.planning.planner import Options, lay_out
from engine.graph.planning.records import Finding
from engine.graph.planning.verdicts import REFUSING, RuleEvaluator, finding_of

_UNKNOWN_PIECES = Finding("", None, "cpu", "its pieces are not known yet")


@dataclass(frozen=True)
class Forecaster:
    evaluator: RuleEvaluator
    options: Options
    # None turns the trial conversion off.
    validator: ConversionValidator | None

    def lay_out(self, source: GraphSource, trusted: Collection[Any] = (), outside: Collection[Any] = ()) -> Layout:
        given = node_metadata.findings_in(source.fx_graph) | {fx: [_UNKNOWN_PIECES] for fx in outside}
        with Trial(source.environment.ios, self.validator, _worth_a_trial) as trial:
            options = replace(self.options, given=given, trusted=trusted, trial=trial if self.validator else None)
            return lay_out(source, self.evaluator, options)


class _Pieces(NamedTuple):
    all_convert: bool
    include_a_kept_op: bool


class Forecast:
    def __init__(self, forecaster: Forecaster, source: GraphSource) -> None:
        self._forecaster, self.source = forecaster, source
        self._pieces: dict[Any, _Pieces] = {}
        never_whole = {c.fx for c in Graph(source).calls if _is_never_whole(c)}
        first = forecaster.lay_out(source, never_whole)
        # The calls that are decomposed regardless of their neighbours, with the findings that say why.
        self.decomposed = _always_decomposed(first, forecaster.evaluator)
        self._refused = [fx for fx, findings in self.decomposed.items() if any(f.verdict == "cpu" for f in findings)]
        unchanged = not self._refused and self.decomposed.keys() == never_whole
        self.optimistic = first if unchanged else forecaster.lay_out(source, self.decomposed, self._refused)

    @functools.cached_property
    def conservative(self) -> Layout:
        uncertain = [fx for fx in self.decomposed if not self._preview(fx).all_convert]
        return (
            self._forecaster.lay_out(self.source, self.decomposed, self._refused + uncertain)
            if uncertain
            else self.optimistic
        )

    def kept(self, layout: Layout) -> set[Any]:
        """Returns the FX nodes that ExecuTorch must not decompose under this layout."""
        return {
            fx
            for fx, decision in layout.decisions.items()
            if decision.inside and fx not in self.decomposed and _needs_preserving(decision.call)
        }

    def kept_ops(self, layout: Layout) -> list[Any]:
        return sorted({fx.target for fx in self.kept(layout)}, key=str)

    def is_certain(self) -> bool:
        """Whether the optimistic layout keeps the right calls whole, whatever the pieces turn out to be."""
        kept = self.kept(self.optimistic)
        if not kept:
            return True
        for fx, decision in self.optimistic.decisions.items():
            # If a piece is an op that we keep, it stays whole too, so it must be certain to run in Core ML.
            if decision.call.decomposes and fx not in kept and (pieces := self._preview(fx)).include_a_kept_op:
                sure = pieces.all_convert and decision.inside and fx in self.decomposed
                if not sure:
                    return False
        return kept == self.kept(self.conservative)

    def outside(self) -> set[Any]:
        """Returns the FX nodes that are sure to run outside Core ML, whole or in pieces."""
        rules = self._forecaster.evaluator
        return {
            fx
            for fx, decision in self.optimistic.decisions.items()
            if not (decision.inside or fx in self.decomposed)
            or any(firing.verdict == "cpu" for firing in rules.node(decision.call, decision.signature))
        }

    def splits_a_size(self) -> bool:
        """Whether some consumer of a dynamic size is outside Core ML, or in a partition that is too large."""
        layout = self.optimistic
        too_large = {layout.of(call).partition for call in layout.size_findings}
        parted = (d for d in layout.decisions.values() if not d.inside or d.partition in too_large)
        return any(value.is_size for decision in parted for value in decision.call.reads)

    def attach_findings(self) -> None:
        """Attaches each decomposed call's findings to its node, so that the plan can say why it was decomposed."""
        for fx, decision in self.optimistic.decisions.items():
            if fx in self.decomposed:
                node_metadata.attach(fx, self.decomposed[fx])
            elif decision.call.decomposes:
                # It was refused because of its neighbours, which may not affect its pieces.
                own = [
                    finding
                    for finding in decision.findings
                    if not finding.decomposed_from and finding.verdict != "warn"
                ]
                node_metadata.attach(fx, [replace(finding, verdict="decompose", cause=None) for finding in own])

    @functools.cached_property
    def _optimistic_ops(self) -> list[Any]:
        return self.kept_ops(self.optimistic)

    def _preview(self, fx: Any) -> _Pieces:
        decision = self.optimistic.decisions[fx]
        if decision.call.is_view:
            return _Pieces(all_convert=True, include_a_kept_op=False)
        if decision.signature not in self._pieces:
            pieces = _Pieces(all_convert=False, include_a_kept_op=True)  # Assume the worst without a preview.
            if (graph := pieces_of(decision.call, self._optimistic_ops)) is not None:
                layout = self._forecaster.lay_out(GraphSource(graph, self.source.environment, self.source.support))
                inside = [piece.inside for piece in layout.decisions.values()]
                pieces = _Pieces(all(inside), any(piece.target in self._optimistic_ops for piece in layout.decisions))
            self._pieces[decision.signature] = pieces
        return self._pieces[decision.signature]


def _is_never_whole(call: Call) -> bool:
    return _writes_in_place(call) or (call.decomposes and (call.is_view or not call.has_converter))


def _writes_in_place(call: Call) -> bool:
    """Whether the op mutates a tensor. A partitioner never sees such calls, but `explain` may get a fresh export."""
    overload = torch_internals.overload_of(call.fx.target)
    return bool(overload) and overload.namespace == "aten" and torch_internals.schema(overload).is_mutable


def _always_decomposed(layout: Layout, evaluator: RuleEvaluator) -> dict[Any, list[Finding]]:
    found: dict[Any, list[Finding]] = {}
    for fx, decision in layout.decisions.items():
        if _writes_in_place(decision.call):
            found[fx] = []
        elif decision.call.decomposes:
            firings = evaluator.node(decision.call, decision.signature)
            failed = [f for f in decision.findings if f.verdict == "decompose" and not f.decomposed_from]
            failed += [f for f in decision.findings if failed and f.kind == "repair_rejected"]
            if decision.call.is_view or failed or any(firing.verdict in REFUSING for firing in firings):
                # A rule that applies to every op will be evaluated on the pieces anyway.
                named = [firing for firing in firings if firing.rule.ops and firing.verdict != "repair"]
                found[fx] = [*map(finding_of, named), *failed]
    return found


def _worth_a_trial(call: Call) -> bool:
    """In a static graph, calls convert independently, so only those to keep whole are tried before `partition()`."""
    return call.graph.is_dynamic or _needs_preserving(call)


def _needs_preserving(call: Call) -> bool:
    """Whether the call reaches the edge graph only if a partitioner asks for it."""
    overload = torch_internals.overload_of(call.fx.target)
    return bool(overload) and not call.is_view and call.decomposes
