"""Decides which ops ExecuTorch must not decompose.

An op that is kept whole and then left outside Core ML seldom has a kernel, so only calls that the planner
would keep inside are kept whole. What the other calls decompose into can change that. Most programs need
no more than a look at those pieces; the rest get one dry run of the decomposition.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from engine.conditions.frame import Frame
from engine.facts import ops, torch_internals
from engine.facts.graph import Graph
from engine.facts.nodes import Call
from engine.lowering import inheritance, internals
from engine.lowering.pieces import pieces_of
from engine.lowering.trial import Trial
from engine.planning.plan import Finding
from engine.planning.planner import Options, Planner
from engine.planning.verdicts import REFUSING, Judge, finding_of
from engine.rules.rulebook import Rulebook

NodeFilter = Callable[[torch.fx.Node], bool]
_UNSEEN = Finding("", None, "cpu", "its pieces are not known yet")


@dataclass(frozen=True)
class Keeping:
    ops: list[Any]
    # Set when some calls of an op are kept and others are not.
    filter: NodeFilter | None


def graph_of(program: Any, book: Rulebook, weights: Any = None) -> Graph:
    weights = {**program.constants, **(program.state_dict if weights is None else weights)}
    return Graph(program.graph, book.environment, internals.libraries(), program.graph_signature, weights)


class Keeper:
    def __init__(self, book: Rulebook, options: Options, trial: bool, may_change: bool) -> None:
        self.book, self.options, self.trial, self.may_change = book, options, trial, may_change
        self.judge = Judge(book)

    def decide(self, program: Any, decomposed: bool = False) -> Keeping:
        """`decomposed` says that only ops kept by an earlier answer are left to decide on."""
        survey = self._survey(program)
        if self.may_change and survey.sizes_are_split() and self._rewrite(survey.hopeful, program):
            survey = self._survey(program)
        if self.may_change:
            survey.bequeath()
        if decomposed:
            keeping = survey.answer(survey.cautious(), by_node=True)
            _copy_views(survey.graph, program)
            return keeping
        if survey.is_certain():
            return survey.answer(survey.hopeful)
        dry_run = self._survey(internals.decompose_except(program, survey.kept_ops(survey.hopeful)))
        if self.may_change and dry_run.sizes_are_split() and self._rewrite(survey.hopeful, program):
            # The dry run no longer describes the program, so the choice is left to the call after decomposition.
            return survey.answer(survey.hopeful, by_node=True)
        return dry_run.answer(dry_run.cautious())

    @internals.collector_paused()
    def _survey(self, program: Any) -> _Survey:
        return _Survey(self, graph_of(program, self.book))

    def _rewrite(self, planner: Planner, program: Any) -> bool:
        changed = False
        for call in planner.graph.calls:
            for firing in planner.node_firings[call.position]:
                if firing.applied and firing.rule.rewrite and not call.branch:
                    changes = {name: value(Frame(call)) for name, value in firing.rule.rewrite.items()}
                    call.fx.args, call.fx.kwargs = ops.with_arguments(
                        call.target_name, call.fx.args, call.fx.kwargs, changes
                    )
                    inheritance.bequeath(call, [finding_of(firing)])
                    changed = True
        if changed:
            for call in reversed(planner.graph.calls):
                if call.result and call.result.is_size and not call.fx.users and not call.branch:
                    program.graph.erase_node(call.fx)
            program.graph_module.recompile()
        return changed

    def plan(self, graph: Graph, trusted: Collection[Call] = (), unseen: Collection[Call] = ()) -> Planner:
        given = inheritance.inherited(graph) | {call: [_UNSEEN] for call in unseen}
        # In a static graph nothing carries over from call to call, and the others are tried in partition().
        with Trial(graph.environment.ios, lambda call: graph.is_dynamic or _needs_asking(call)) as trial:
            options = replace(self.options, given=given, trusted=trusted, trial=trial if self.trial else None)
            return Planner(graph, self.book, options, self.judge).run()


def _copy_views(graph: Graph, program: Any) -> None:
    """ExecuTorch is about to swap each kept call for a stand-in with other strides, on which a view may fail."""
    for call in graph.calls:
        if call.is_view and not call.branch:
            copies = [op for op in torch_internals.edge_forms(call.fx.target) if not graph.support.decomposes(op)]
            call.fx.target = copies[0] if copies else call.fx.target
    program.graph_module.recompile()


def _needs_asking(call: Call) -> bool:
    """Whether the call reaches the edge graph only if a partitioner asks for it."""
    overload = torch_internals.overload_of(call.fx.target)
    return bool(overload) and not call.is_view and (call.decomposes or _is_foreign(call))


def _is_foreign(call: Call) -> bool:
    """An op outside Core ATen that has no decomposition."""
    overload = torch_internals.overload_of(call.fx.target)
    if overload is None or call.decomposes or internals.passes_edge_verifier(overload):
        return False
    # ExecuTorch's stand-in for a kept op cannot make a size, or a shape that depends on data.
    return bool(call.makes) and not any(value.is_size or value.data_dependent for value in call.makes)


class _Survey:
    """One ATen graph, planned as if every piece that is still to come converts."""

    def __init__(self, keeper: Keeper, graph: Graph) -> None:
        self.keeper, self.graph = keeper, graph
        # The calls that will be decomposed whatever happens around them, and the findings that say so.
        self.broken: dict[Call, list[Finding]] = {}
        self._cautious: Planner | None = None
        self._doubtful: list[Call] | None = None
        self._pieces: dict[Any, tuple[bool, bool]] = {}
        first = keeper.plan(graph, {c for c in graph.calls if c.decomposes and (c.is_view or not c.has_converter)})
        self.hopeful = first
        for call in graph.calls:
            if call.decomposes:
                firings = first.node_firings[call.position] or keeper.judge.node(call, first.signatures[call.position])
                failed = [f for f in first.findings.get(call, []) if f.verdict == "decompose" and not f.decomposed_from]
                if call.is_view or failed or any(firing.verdict in REFUSING for firing in firings):
                    # A rule for every op will see the pieces itself.
                    named = [f for f in firings if f.rule.ops and f.verdict != "repair"]
                    self.broken[call] = [*map(finding_of, named), *failed]
        self.refused = [call for call, findings in self.broken.items() if any(f.verdict == "cpu" for f in findings)]
        if self.refused or self.broken.keys() != first.options.trusted:
            self.hopeful = keeper.plan(graph, self.broken, self.refused)

    def bequeath(self) -> None:
        for call, findings in self.broken.items():
            inheritance.bequeath(call, findings)
        for call, findings in self.hopeful.findings.items():
            if call.decomposes and call not in self.broken:
                # Refused for what is around it, which its pieces may escape.
                own = [finding for finding in findings if not finding.decomposed_from]
                inheritance.bequeath(call, [replace(finding, verdict="decompose", cause=None) for finding in own])

    def kept(self, planner: Planner) -> set[Call]:
        inside = {call for call in self.graph.calls if planner.inside[call.position] and call not in self.broken}
        return {call for call in self.graph.calls if _is_foreign(call) or (call in inside and _needs_asking(call))}

    def kept_ops(self, planner: Planner) -> list[Any]:
        return sorted({call.fx.target for call in self.kept(planner)}, key=str)

    def cautious(self) -> Planner:
        """The plan if every piece that might be refused is."""
        if self._cautious is None:
            doubtful = [call for call in self.broken if not self._look_at(call)[0]]
            self._cautious = (
                self.keeper.plan(self.graph, self.broken, self.refused + doubtful) if doubtful else self.hopeful
            )
        return self._cautious

    def sizes_are_split(self) -> bool:
        readers = [call for call in self.graph.calls if any(value.is_size for value in call.reads)]
        return not all(self.hopeful.inside[call.position] for call in readers)

    def is_certain(self) -> bool:
        kept = self.kept(self.hopeful)
        for call in self.graph.calls if kept else ():
            if call.decomposes and call not in kept:
                converts, holds_kept_op = self._look_at(call)
                if holds_kept_op and not (converts and self.hopeful.inside[call.position] and call in self.broken):
                    return False
        return not kept or kept == self.kept(self.cautious())

    def _look_at(self, call: Call) -> tuple[bool, bool]:
        """Whether all of a call's pieces convert, and whether one may be an op that is kept whole."""
        if call.is_view:
            return True, False
        signature = self.hopeful.signatures[call.position]
        if signature not in self._pieces:
            kept = self.kept_ops(self.hopeful)
            pieces = pieces_of(call, kept)
            self._pieces[signature] = False, True
            if pieces is not None:
                graph = Graph(pieces, self.graph.environment, self.graph.support)
                self._pieces[signature] = (
                    all(self.keeper.plan(graph).inside),
                    any(c.fx.target in kept for c in graph.calls),
                )
        return self._pieces[signature]

    def answer(self, planner: Planner, by_node: bool = False) -> Keeping:
        kept, targets = self.kept(planner), self.kept_ops(planner)
        mixed = any(call.fx.target in targets and call not in kept for call in self.graph.calls)
        # ExecuTorch's verifier lets a foreign op through only on the path that has a filter.
        if not (by_node or mixed or any(map(_is_foreign, kept))):
            return Keeping(targets, None)
        nodes = weakref.WeakSet(call.fx for call in kept)
        return Keeping(targets, nodes.__contains__)
