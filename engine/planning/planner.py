"""Node, boundary, partition and state rules, repeated until nothing changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from engine.facts.edges import Crossing, Partition
from engine.facts.graph import Graph
from engine.facts.nodes import Call
from engine.facts.values import Value
from engine.planning.plan import Finding
from engine.planning.stages import assign_stages
from engine.planning.state import StateDecision, decide_state, users_of_state
from engine.planning.verdicts import REFUSING, Judge, finding_of
from engine.rules.rulebook import Firing, Rulebook


@dataclass(frozen=True)
class Options:
    take_over_constants: bool = True
    take_over_state: bool = True
    # Whether ExecuTorch can copy a weight for a user that reads it from a list.
    copies_listed_weights: bool = True
    # Converts what is inside and returns the calls that failed.
    trial: Callable[[Planner], Mapping[Call, Finding]] | None = None
    # Findings made elsewhere. A `cpu` one keeps its call outside.
    given: Mapping[Call, list[Finding]] = field(default_factory=dict)
    # Calls that stand for pieces not yet seen, and are taken to convert.
    trusted: Collection[Call] = ()
    # Whether a `decompose` verdict can still be carried out, so that the call need not go outside.
    decomposes_later: bool = False


class Planner:
    """Nodes only ever move out of Core ML, and values only ever stop being constants, so the loop ends."""

    def __init__(self, graph: Graph, book: Rulebook, options: Options, judge: Judge | None = None) -> None:
        self.graph, self.book, self.options = graph, book, options
        self._judge = judge or Judge(book)
        calls = graph.calls
        self.inside = [True] * len(calls)
        self.stage: list[int | None] = [0] * len(calls)
        self.signatures: list[Any] = [None] * len(calls)
        self.node_firings: list[list[Firing]] = [[] for _ in calls]
        # What boundary and partition rules said of the calls that stay, in the latest round.
        self.edge_firings: dict[Call, list[Firing]] = {}
        self.findings: dict[Call, list[Finding]] = defaultdict(list)
        self.partitions: list[Partition] = []
        self.state: list[StateDecision] = []
        self.sources = [list(dict.fromkeys(v.made_by.position for v in call.reads if v.made_by)) for call in calls]
        self._unfolded: set[Value] = set()
        self._refusals = 0
        self._fresh: list[Call] = []

    def run(self) -> Planner:
        for value in self.graph.values.values():
            value.folds = False
        for call, findings in self.options.given.items():
            self.findings[call] += findings
            if any(finding.verdict == "cpu" for finding in findings):
                self._refuse(call)
        while True:
            before = self._refusals, len(self._unfolded)
            self._judge_nodes()
            self._spread_refusals()
            if self._refusals > before[0] and self._judge_nodes():
                continue
            before = self._refusals, len(self._unfolded)
            self._cut()
            self._judge_edges()
            if (self._refusals, len(self._unfolded)) == before:
                self._judge_partitions()
            if (self._refusals, len(self._unfolded)) == before:
                self.state = decide_state(self)
                for call, finding in (self.options.trial(self) if self.options.trial else {}).items():
                    self._refuse(call, finding)
            if (self._refusals, len(self._unfolded)) == before:
                return self

    def firings(self, call: Call) -> list[Firing]:
        return self.node_firings[call.position] + self.edge_firings.get(call, [])

    def _refuse(self, call: Call, finding: Finding | None = None) -> None:
        if finding and finding not in self.findings[call]:
            self.findings[call].append(finding)
        if self.inside[call.position]:
            self.inside[call.position] = False
            self._refusals += 1
            self._fresh.append(call)

    def _judge_nodes(self) -> bool:
        """Judges each call that is new or whose inputs stopped being constants. Says whether one was refused."""
        before, stale = self._refusals, set()

        def set_folds(value: Value, folds: bool) -> None:
            if value.folds != folds:
                value.folds = folds
                stale.update(value.readers)

        for value in self.graph.inputs:
            set_folds(
                value, value.role == "weight" and self.options.take_over_constants and value not in self._unfolded
            )
        for call in self.graph.calls:
            position = call.position
            if self.signatures[position] is None or (call in stale and self.inside[position]):
                self.signatures[position] = call.signature()
                if call not in self.options.trusted:
                    self.node_firings[position] = self._judge.node(call, self.signatures[position])
                refusing = ("cpu",) if self.options.decomposes_later and call.decomposes else REFUSING
                if (firings := self.node_firings[position]) and any(firing.verdict in refusing for firing in firings):
                    self._refuse(call)
            folds = self.inside[position] and all(v.folds for v in call.reads) and _can_fold(call)
            for value in call.makes:
                set_folds(value, folds and value not in self._unfolded)
        return self._refusals > before

    def _spread_refusals(self) -> None:
        """Follows boundary rules outward from the inputs and from each refusal, without cutting the graph each time."""
        if not self.partitions:
            for value in self.graph.inputs:
                if not value.folds and value.role != "state":
                    self._enter(value, value.readers)
        while self._fresh:
            call = self._fresh.pop()
            for value in call.makes:
                self._enter(value, value.readers)
            for value in call.reads:
                if value.made_by and self.inside[value.made_by.position]:
                    self._cross(value, value.made_by, call)

    def _enter(self, value: Value, readers: Iterable[Call]) -> None:
        outside = value.made_by if value.made_by and not self.inside[value.made_by.position] else None
        for reader in readers:
            if self.inside[reader.position]:
                self._cross(value, reader, outside)

    def _cross(self, value: Value, call: Call, outside: Call | None) -> None:
        crossing = Crossing(self.graph.environment, value, call, outside is not None and value.made_by is call)
        for firing in self._judge.crossing(crossing, self.signatures[call.position]):
            if firing.verdict == "cpu":
                self._refuse(call, finding_of(firing, outside.label if outside else None))
            elif firing not in (firings := self.edge_firings.setdefault(call, [])):
                firings.append(firing)

    def _cut(self) -> None:
        graph = self.graph
        groups = [[call.position for call in users_of_state(graph, buffer)] for buffer in graph.writes]
        late = {call.position for call in graph.calls if call.makes and call.makes[0].folds}
        self.stage = assign_stages(self.sources, self.inside, [g for g in groups + self._size_groups() if g], late)
        count = max((stage for stage in self.stage if stage is not None), default=-1) + 1
        self.partitions = [Partition(graph.environment, [], [], []) for _ in range(count)]
        for call, stage in zip(graph.calls, self.stage, strict=True):
            if stage is not None:
                self.partitions[stage].calls.append(call)

    def _size_groups(self) -> list[list[int]]:
        """A size cannot cross an edge, so it belongs with all that reads it."""
        sizes = [value for value in self.graph.values.values() if value.is_size and value.made_by]
        return [[call.position for call in (size.made_by, *size.readers) if call] for size in sizes]

    def _judge_edges(self) -> None:
        self.edge_firings = {}
        stage, written = self.stage, set(self.graph.writes.values())
        for value in dict.fromkeys(self.graph.values.values()):
            maker = value.made_by
            home = stage[maker.position] if maker else None
            elsewhere = [reader for reader in value.readers if stage[reader.position] != home]
            if value.folds and (self._weight_is_stuck(value) if maker is None else elsewhere):
                self._unfolded.add(value)
            if elsewhere and (maker or not value.folds):
                for partition in {stage[reader.position] for reader in elsewhere}:
                    if partition is not None:
                        self.partitions[partition].entering.append(value)
                self._enter(value, elsewhere)
            if maker and home is not None and (elsewhere or value.returned or value in written):
                self.partitions[home].leaving.append(value)
                self._cross(value, maker, next((r for r in elsewhere if stage[r.position] is None), None))

    def _weight_is_stuck(self, weight: Value) -> bool:
        """Whether it has users in several places and cannot be copied for each, so that it stays in the program."""
        if not weight.returned and len({self.stage[reader.position] for reader in weight.readers}) < 2:
            return False
        listed = weight.returned or any(weight.fx not in reader.fx.args for reader in weight.readers)
        return bool(weight.fx.meta.get("no_copy")) or (listed and not self.options.copies_listed_weights)

    def _judge_partitions(self) -> None:
        for partition in self.partitions:
            for firing in self.book.judge("partition", partition):
                if firing.verdict == "cpu":
                    for call in partition.calls:
                        self._refuse(call, finding_of(firing))
                else:
                    self.edge_firings.setdefault(partition.calls[-1], []).append(firing)


def _can_fold(call: Call) -> bool:
    return not call.branch and torch.Tag.nondeterministic_seeded not in getattr(call.fx.target, "tags", ())
