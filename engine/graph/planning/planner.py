"""Applies node, boundary, partition and state rules repeatedly until nothing changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.graph.facts.edges import Crossing, Host, Partition
from engine.graph.facts.graph import Graph, GraphSource
from engine.graph.facts.nodes import Call, Value
from engine.graph.planning.cut import assign_stages
from engine.graph.planning.layout import Decision, Layout
from engine.graph.planning.records import DELEGATE_SIZE, Finding
from engine.graph.planning.size_limit import SizeLimit, may_exceed
from engine.graph.planning.state import decide_state, users_of_state
from engine.graph.planning.verdicts import REFUSING, RuleEvaluator, finding_of
from engine.language.expressions.unknowns import UNKNOWN, Size
from engine.language.rules.rulebook import Firing


@dataclass(frozen=True)
class Options:
    take_over_constants: bool = True
    take_over_state: bool = True
    # Whether ExecuTorch can copy a weight for a user that reads it from a list.
    copies_listed_weights: bool = True
    # Converts what is inside and returns the calls that failed. A `warn` is about a rule's conversion alone.
    trial: Callable[[Layout], Mapping[Call, Finding]] | None = None
    # Findings made before planning, by FX node. A `cpu` one keeps its call outside.
    given: Mapping[Any, list[Finding]] = field(default_factory=dict)
    # The FX nodes that will be decomposed, and whose pieces are assumed to convert.
    trusted: Container[Any] = ()
    # What the compile specs say, for the rules on state.
    compute_units: str = "all"
    has_enumerated_shapes: bool = False
    # The most bytes of weights in one partition.
    max_delegate_size: int | None = None
    # A buffer's largest measured magnitude, by name. It is asked only of those that would become Core ML state.
    buffer_peak: Callable[[str], float] = field(default=lambda name: 0.0)


def lay_out(source: GraphSource, evaluator: RuleEvaluator, options: Options) -> Layout:
    return _Planner(source, evaluator, options).run()


class _Planner:
    """Nodes only ever move out of Core ML, and values only ever stop being constants, so the loop ends."""

    def __init__(self, source: GraphSource, evaluator: RuleEvaluator, options: Options) -> None:
        # Constant folding depends on placement, so the planner maintains the graph's set of constants itself.
        self.constants: set[Value] = set()
        self.graph, self.rulebook, self.options = Graph(source, self.constants), evaluator.rulebook, options
        self._evaluator = evaluator
        calls = self.graph.calls
        self.inside = [True] * len(calls)
        self.stage: list[int | None] = [0] * len(calls)
        self.signatures: list[Any] = [None] * len(calls)
        self.node_firings: list[list[Firing]] = [[] for _ in calls]
        # The boundary and partition rules that fired in the latest round on calls still in Core ML.
        self.edge_firings: dict[Call, list[Firing]] = {}
        self.findings: dict[Call, list[Finding]] = defaultdict(list)
        self.partitions: list[Partition] = []
        self.size_findings: dict[Call, list[Finding]] = {}
        self.sources = [[producer.position for producer in call.producers] for call in calls]
        self._unfolded: set[Value] = set()
        # For a call, the rules whose conversions have been found wrong.
        self._dropped: dict[Call, set[str]] = defaultdict(set)
        self._refusals = 0
        self._newly_refused: list[Call] = []

    def run(self) -> Layout:
        for call in self.graph.calls if self.options.given else ():
            if findings := self.options.given.get(call.fx):
                self.findings[call] += findings
                if any(finding.verdict == "cpu" for finding in findings):
                    self._refuse(call)
        while True:
            before = self._refusals, len(self._unfolded)
            self._apply_node_rules()
            self._propagate_refusals()
            if self._refusals > before[0] and self._apply_node_rules():
                continue
            before = self._refusals, len(self._unfolded)
            self._cut()
            self._apply_boundary_rules()
            if (self._refusals, len(self._unfolded)) == before:
                self._apply_partition_rules()
            if (self._refusals, len(self._unfolded)) == before:
                layout = self._layout()
                failures = self.options.trial(layout) if self.options.trial else {}
                if not failures:
                    return layout
                for call, finding in failures.items():
                    (self._drop_conversion if finding.verdict == "warn" else self._refuse)(call, finding)

    def _drop_conversion(self, call: Call, finding: Finding) -> None:
        """The rule's conversion is wrong, so the call is left to the others. If it was optional, the verdict stands."""
        self.findings[call].append(finding)
        self._dropped[call].add(finding.rule)
        for firing in (*self.node_firings[call.position], *self.edge_firings.get(call, ())):
            if firing.rule.rule.id == finding.rule and firing.rule.rule.spec.verdict == "cpu":
                self._refuse(call, finding_of(firing._replace(verdict="cpu", applied=False)))

    def _firings(self, call: Call) -> list[Firing]:
        firings = self.node_firings[call.position]
        if call in self.edge_firings:
            firings = firings + self.edge_firings[call]
        return [f for f in firings if f.rule.rule.id not in self._dropped[call]] if call in self._dropped else firings

    def _layout(self) -> Layout:
        decisions = {
            call.fx: Decision(
                call,
                stage,
                self._firings(call),
                self.findings.get(call, []),
                signature,
                call.fx in self.options.trusted,
            )
            for call, stage, signature in zip(self.graph.calls, self.stage, self.signatures, strict=True)
        }
        state = decide_state(
            self.graph,
            self.partitions,
            self.rulebook,
            self.options.take_over_state,
            self._host,
            self.options.buffer_peak,
        )
        return Layout(self.graph, self.rulebook, decisions, self.partitions, state, self.size_findings)

    def _host(self, partition: Partition) -> Host:
        flops = sum(self.rulebook.flops(c, c.target_name, c.result and c.result.numel) for c in partition.calls)
        is_fixed = not any(isinstance(size, Size) for value in partition.entering for size in value.shape)
        flexibility = "fixed" if is_fixed else "enumerated" if self.options.has_enumerated_shapes else "range"
        counts = (value.numel for call in partition.calls for value in (*call.inputs, *call.results))
        elements = sum(count.example if isinstance(count, Size) else count for count in counts if count is not UNKNOWN)
        return Host(self.options.compute_units, flexibility, flops, int(elements))

    def _refuse(self, call: Call, finding: Finding | None = None) -> None:
        if finding and finding not in self.findings[call]:
            self.findings[call].append(finding)
        if self.inside[call.position]:
            self.inside[call.position] = False
            self._refusals += 1
            self._newly_refused.append(call)

    def _apply_node_rules(self) -> bool:
        """Evaluates the rules on each call that is new or whose inputs stopped being constants.

        True if one was refused.
        """
        before, stale = self._refusals, set()

        def set_folds(value: Value, folds: bool) -> None:
            if (value in self.constants) != folds:
                (self.constants.add if folds else self.constants.remove)(value)
                stale.update(value.readers)

        for value in self.graph.inputs:
            set_folds(
                value, value.role == "weight" and self.options.take_over_constants and value not in self._unfolded
            )
        for call in self.graph.calls:
            position = call.position
            if self.signatures[position] is None or (call in stale and self.inside[position]):
                self.signatures[position] = call.signature()
                if call.fx not in self.options.trusted:
                    self.node_firings[position] = self._evaluator.node(call, self.signatures[position])
                if (firings := self.node_firings[position]) and any(firing.verdict in REFUSING for firing in firings):
                    self._refuse(call)
            folds = self.inside[position] and self.constants.issuperset(call.reads) and call.can_fold
            for value in call.makes:
                if folds or value in self.constants:
                    set_folds(value, folds and value not in self._unfolded)
        return self._refusals > before

    def _propagate_refusals(self) -> None:
        """Propagates boundary refusals from the inputs and each refused call, without repartitioning each time."""
        if not self.partitions:
            for value in self.graph.inputs:
                if not value.folds and value.role != "state":
                    self._enter(value, value.readers)
        while self._newly_refused:
            call = self._newly_refused.pop()
            for value in call.makes:
                self._enter(value, value.readers)
            for value in call.reads:
                if value.made_by and self.inside[value.made_by.position]:
                    self._cross(value, value.made_by, [call])

    def _enter(self, value: Value, readers: Iterable[Call]) -> None:
        outside = [value.made_by] if value.made_by and not self.inside[value.made_by.position] else []
        for reader in readers:
            if self.inside[reader.position]:
                self._cross(value, reader, outside)

    def _cross(self, value: Value, call: Call, outside: list[Call]) -> None:
        crossing = Crossing(self.graph.environment, value, call, tuple(sorted({each.target_name for each in outside})))
        for firing in self._evaluator.crossing(crossing, self.signatures[call.position]):
            if firing.verdict == "cpu":
                self._refuse(call, finding_of(firing, outside[0].label if outside else None))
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
        self._cut_for_size()

    def _cut_for_size(self) -> None:
        limit, self.size_findings = self.options.max_delegate_size, {}
        if limit is None or DELEGATE_SIZE in self.rulebook.ignore or not may_exceed(self.constants, limit):
            return
        cutter = SizeLimit(self.graph, limit, self.options.has_enumerated_shapes, self._boundary_refusal)
        parts = [part for partition in self.partitions for part in cutter.cut(partition.calls)]
        self.partitions = [Partition(self.graph.environment, part.calls, [], []) for part in parts]
        for number, part in enumerate(parts):
            self.size_findings |= part.findings
            for call in part.calls:
                self.stage[call.position] = number

    def _boundary_refusal(self, value: Value, call: Call) -> str | None:
        """The id of a rule that would put the call outside Core ML if the value crossed a boundary there."""
        firings = self._evaluator.crossing(
            Crossing(self.graph.environment, value, call), self.signatures[call.position]
        )
        return next((firing.rule.rule.id for firing in firings if firing.verdict == "cpu"), None)

    def _size_groups(self) -> list[list[int]]:
        """Groups each dynamic size with its consumers, since a size cannot cross a partition boundary."""
        sizes = [value for value in self.graph.values.values() if value.is_size and value.made_by]
        return [[call.position for call in (size.made_by, *size.readers) if call] for size in sizes]

    def _apply_boundary_rules(self) -> None:
        self.edge_firings = {}
        stage, written = self.stage, self.graph.new_states
        for value in dict.fromkeys(self.graph.values.values()):
            producer = value.made_by
            producer_stage = stage[producer.position] if producer else None
            elsewhere = [reader for reader in value.readers if stage[reader.position] != producer_stage]
            if producer and not (elsewhere or value.returned or value in written):
                continue
            if value.folds and (self._weight_cannot_be_copied(value) if producer is None else elsewhere):
                self._unfolded.add(value)
            if elsewhere and (producer or not value.folds):
                for partition in {stage[reader.position] for reader in elsewhere}:
                    if partition is not None:
                        self.partitions[partition].entering.append(value)
                self._enter(value, elsewhere)
            if producer and producer_stage is not None and (elsewhere or value.returned or value in written):
                self.partitions[producer_stage].leaving.append(value)
                self._cross(value, producer, [reader for reader in elsewhere if stage[reader.position] is None])

    def _weight_cannot_be_copied(self, weight: Value) -> bool:
        """Whether the weight is used in several places and cannot be copied for each, so it stays in the program."""
        if not weight.returned and len({self.stage[reader.position] for reader in weight.readers}) < 2:
            return False
        listed = weight.returned or any(weight.fx not in reader.fx.args for reader in weight.readers)
        return bool(weight.fx.meta.get("no_copy")) or (listed and not self.options.copies_listed_weights)

    def _apply_partition_rules(self) -> None:
        for partition in self.partitions:
            for firing in self.rulebook.evaluate("partition", partition):
                if firing.verdict == "cpu":
                    for call in partition.calls:
                        self._refuse(call, finding_of(firing))
                else:
                    self.edge_firings.setdefault(partition.calls[-1], []).append(firing)
