"""Foresees the plan of a graph that ExecuTorch has yet to decompose.

The pieces of a call do not exist yet, so the graph is planned twice. The hopeful layout takes all pieces to convert.
The cautious one leaves a call outside unless a preview shows that they do. Where the two agree on which calls to keep
whole, the pieces cannot change the answer.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from engine.coreml.conversion.trial import Trial
from engine.executorch import internals
from engine.executorch.preview import pieces_of
from engine.facts import torch_internals
from engine.facts.graph import Graph, GraphSource
from engine.facts.nodes import Call
from engine.planning import carried
from engine.planning.layout import Layout
from engine.planning.planner import Options, lay_out
from engine.planning.records import Finding
from engine.planning.verdicts import REFUSING, RuleEvaluator, finding_of

_UNSEEN = Finding("", None, "cpu", "its pieces are not known yet")


@dataclass(frozen=True)
class Forecaster:
    judge: RuleEvaluator
    options: Options
    trial: bool

    def lay_out(self, source: GraphSource, trusted: Collection[Any] = (), outside: Collection[Any] = ()) -> Layout:
        given = carried.findings_in(source.fx_graph) | {fx: [_UNSEEN] for fx in outside}
        with Trial(source.environment.ios, _worth_a_trial) as trial:
            options = replace(self.options, given=given, trusted=trusted, trial=trial if self.trial else None)
            return lay_out(source, self.judge, options)


class _Pieces(NamedTuple):
    all_convert: bool
    include_a_kept_op: bool


class Forecast:
    def __init__(self, forecaster: Forecaster, source: GraphSource) -> None:
        self._forecaster, self.source = forecaster, source
        self._pieces: dict[Any, _Pieces] = {}
        never_whole = {c.fx for c in Graph(source).calls if _is_never_whole(c)}
        first = forecaster.lay_out(source, never_whole)
        # The calls that are decomposed whatever happens around them, with the findings that say so.
        self.decomposed = _decomposed_for_themselves(first, forecaster.judge)
        self._refused = [fx for fx, findings in self.decomposed.items() if any(f.verdict == "cpu" for f in findings)]
        unchanged = not self._refused and self.decomposed.keys() == never_whole
        self.hopeful = first if unchanged else forecaster.lay_out(source, self.decomposed, self._refused)

    @functools.cached_property
    def cautious(self) -> Layout:
        doubtful = [fx for fx in self.decomposed if not self._preview(fx).all_convert]
        return (
            self._forecaster.lay_out(self.source, self.decomposed, self._refused + doubtful)
            if doubtful
            else self.hopeful
        )

    def kept(self, layout: Layout) -> set[Any]:
        """The FX nodes that must be asked for whole, if this layout comes true."""
        return {
            fx
            for fx, decision in layout.decisions.items()
            if is_foreign(decision.call)
            or (decision.inside and fx not in self.decomposed and _must_be_asked_for(decision.call))
        }

    def kept_ops(self, layout: Layout) -> list[Any]:
        return sorted({fx.target for fx in self.kept(layout)}, key=str)

    def is_certain(self) -> bool:
        """Whether the hopeful layout names the calls to keep, whatever the pieces turn out to be."""
        kept = self.kept(self.hopeful)
        if not kept:
            return True
        for fx, decision in self.hopeful.decisions.items():
            # A piece that is an op which we keep would stay whole too, and must then be sure to stay in Core ML.
            if decision.call.decomposes and fx not in kept and (pieces := self._preview(fx)).include_a_kept_op:
                sure = pieces.all_convert and decision.inside and fx in self.decomposed
                if not sure:
                    return False
        return kept == self.kept(self.cautious)

    def splits_a_size(self) -> bool:
        """Whether some reader of a dynamic size is left outside."""
        return any(not d.inside and any(v.is_size for v in d.call.reads) for d in self.hopeful.decisions.values())

    def hand_findings_to_pieces(self) -> None:
        """The plan is made of the pieces, and must still say why the call was not kept whole."""
        for fx, decision in self.hopeful.decisions.items():
            if fx in self.decomposed:
                carried.attach(fx, self.decomposed[fx])
            elif decision.call.decomposes:
                # Refused for what is around it, which its pieces may escape.
                own = [finding for finding in decision.findings if not finding.decomposed_from]
                carried.attach(fx, [replace(finding, verdict="decompose", cause=None) for finding in own])

    @functools.cached_property
    def _hoped_ops(self) -> list[Any]:
        return self.kept_ops(self.hopeful)

    def _preview(self, fx: Any) -> _Pieces:
        decision = self.hopeful.decisions[fx]
        if decision.call.is_view:
            return _Pieces(all_convert=True, include_a_kept_op=False)
        if decision.signature not in self._pieces:
            pieces = _Pieces(all_convert=False, include_a_kept_op=True)  # The worst, if they cannot be seen.
            if (graph := pieces_of(decision.call, self._hoped_ops)) is not None:
                layout = self._forecaster.lay_out(GraphSource(graph, self.source.environment, self.source.support))
                inside = [piece.inside for piece in layout.decisions.values()]
                pieces = _Pieces(all(inside), any(piece.target in self._hoped_ops for piece in layout.decisions))
            self._pieces[decision.signature] = pieces
        return self._pieces[decision.signature]


def _is_never_whole(call: Call) -> bool:
    return _writes_in_place(call) or (call.decomposes and (call.is_view or not call.has_converter))


def _writes_in_place(call: Call) -> bool:
    """Such calls are gone before a partitioner is asked, but `explain` may be given a fresh export's."""
    overload = torch_internals.overload_of(call.fx.target)
    return bool(overload) and overload.namespace == "aten" and torch_internals.schema(overload).is_mutable


def _decomposed_for_themselves(layout: Layout, judge: RuleEvaluator) -> dict[Any, list[Finding]]:
    found: dict[Any, list[Finding]] = {}
    for fx, decision in layout.decisions.items():
        if _writes_in_place(decision.call):
            found[fx] = []
        elif decision.call.decomposes:
            firings = judge.node(decision.call, decision.signature)
            failed = [f for f in decision.findings if f.verdict == "decompose" and not f.decomposed_from]
            if decision.call.is_view or failed or any(firing.verdict in REFUSING for firing in firings):
                # A rule for every op will see the pieces itself.
                named = [firing for firing in firings if firing.rule.ops and firing.verdict != "repair"]
                found[fx] = [*map(finding_of, named), *failed]
    return found


def _worth_a_trial(call: Call) -> bool:
    """In a static graph nothing carries over from call to call, and the others are tried in `partition()`."""
    return call.graph.is_dynamic or _must_be_asked_for(call)


def _must_be_asked_for(call: Call) -> bool:
    """Whether the call reaches the edge graph only if a partitioner asks for it."""
    overload = torch_internals.overload_of(call.fx.target)
    return bool(overload) and not call.is_view and (call.decomposes or is_foreign(call))


def is_foreign(call: Call) -> bool:
    """An op outside Core ATen that has no decomposition."""
    overload = torch_internals.overload_of(call.fx.target)
    if overload is None or call.decomposes or internals.passes_edge_verifier(overload):
        return False
    # ExecuTorch's stand-in for a kept op cannot make a size, or a shape that depends on data.
    return bool(call.makes) and not any(value.is_size or value.data_dependent for value in call.makes)
