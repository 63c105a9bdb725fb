"""RulesPartitioner: the rules engine behind ExecuTorch's partitioner interface."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir.backend.partitioner import DelegationSpec, PartitionResult

from engine.lowering import inheritance, internals, refusals, specs, tagging
from engine.lowering.keeping import Keeper, Keeping, NodeFilter, graph_of
from engine.lowering.settings import STATEFUL_TARGET, Settings
from engine.lowering.trial import Trial
from engine.planning.plan import NO_KERNEL, Finding, Plan
from engine.planning.planner import Options, Planner
from engine.planning.recording import record_plan
from engine.rules.loading import Rules


class RulesPartitioner(CoreMLPartitioner):
    """Takes every keyword of CoreMLPartitioner, and these:

    rules: a path, a bundled pack's name, a loaded rule set, or a list of them.
    fix: True, or the ids of the rules whose optional conversions are wanted.
    ignore: the ids of rules to turn off.
    trial: whether to try each conversion before relying on it.
    """

    def __init__(
        self,
        rules: Rules = None,
        *,
        fix: bool | Collection[str] = False,
        ignore: Collection[str] = (),
        trial: bool = True,
        skip_ops_for_coreml_delegation: list[str] | None = None,
        compile_specs: list[Any] | None = None,
        take_over_mutable_buffer: bool | None = True,
        lower_full_graph: bool = False,
        take_over_constant_data: bool = True,
    ) -> None:
        super().__init__(
            skip_ops_for_coreml_delegation=skip_ops_for_coreml_delegation,
            compile_specs=compile_specs,
            take_over_mutable_buffer=take_over_mutable_buffer,
            lower_full_graph=lower_full_graph,
            take_over_constant_data=take_over_constant_data,
        )
        self.trial = trial
        self.settings = Settings(rules, compile_specs or (), fix, ignore, skip_ops_for_coreml_delegation or ())
        # One for each method of the latest lowering.
        self.plans: list[Plan] = []
        self._options = Options(
            take_over_constant_data, bool(take_over_mutable_buffer), internals.COPIES_LISTED_WEIGHTS
        )
        self._lowering: Any = None
        self._method_specs: list[list[Any]] = []
        self._answered: tuple[Any, Keeping] | None = None
        self._graph_is_ours = self._awaits_pieces = False
        internals.libraries()
        internals.hook_converter()

    @property
    def plan(self) -> Plan:
        if not self.plans:
            raise AttributeError("there is no plan yet: lower a program with this partitioner first")
        return self.plans[-1]

    def transform_for_pre_decomposition(self, exported_program: Any) -> Any:
        # What ops_to_not_decompose gets from here on is ExecuTorch's own copy, which may be marked.
        self._graph_is_ours, self._awaits_pieces = True, False
        return exported_program

    def ops_to_not_decompose(self, ep: Any) -> tuple[list[Any], NodeFilter | None]:
        if ep.dialect == "EDGE":  # The last calls, on the lowered program.
            if self.plans and NO_KERNEL not in self.settings.ignore:
                refusals.require_kernels(ep, self.plans)
            return [], None
        if self._answered is None or self._answered[0]() is not ep:
            book = self.settings.book(self.settings.target_for([ep], self._options.take_over_state))
            keeping = Keeper(book, self._options, self.trial, self._graph_is_ours).decide(ep, self._awaits_pieces)
            # Given a filter, ExecuTorch decomposes the other ops and asks again.
            self._awaits_pieces = self._graph_is_ours and keeping.filter is not None and not self._awaits_pieces
            self._answered = weakref.ref(ep), keeping
        return list(self._answered[1].ops), self._answered[1].filter

    @internals.collector_paused()
    def partition(self, exported_program: Any) -> PartitionResult:
        self._graph_is_ours = self._awaits_pieces = False
        caller = internals.find_caller() or internals.Caller("forward", {"forward": exported_program})
        ios = self.settings.target_for(caller.programs.values(), self._options.take_over_state)
        graph = graph_of(exported_program, self.settings.book(ios), caller.programs[caller.method].state_dict)
        with Trial(ios) as trial:
            options = replace(
                self._options, trial=trial if self.trial else None, given=self._given(graph, caller.method)
            )
            planner = Planner(graph, self.settings.book(ios), options).run()
        plan = record_plan(planner, caller.method)
        for call, node in zip(graph.calls, plan.nodes, strict=True):
            if node.placement == "cpu" and not call.has_kernel:
                node.findings.append(refusals.NO_KERNEL_FINDING)
        self._record(plan, caller)
        self._planned(planner, plan)
        if self.lower_full_graph:
            refusals.require_full_graph(plan)

        tagging.tag_program(exported_program, planner)
        given, backend = self.delegation_spec.compile_specs, self.delegation_spec.backend_id
        own_specs = [specs.delegate_specs(given, ios, p.skipped_passes, p.added_passes) for p in plan.partitions]
        self._method_specs += own_specs
        self._settle_sharing(ios)
        tags = {tagging.tag_name(number): DelegationSpec(backend, own) for number, own in enumerate(own_specs)}
        return PartitionResult(tagged_exported_program=exported_program, partition_tags=tags)

    def _given(self, graph: Any, method: str) -> dict[Any, list[Finding]]:
        """Findings made before this graph was planned."""
        return inheritance.inherited(graph)

    def _planned(self, planner: Planner, plan: Plan) -> None:
        """For subclasses that add to the plan or stop at it."""

    def _record(self, plan: Plan, caller: internals.Caller) -> None:
        first_program = next(iter(caller.programs.values()))
        same_lowering = self._lowering is not None and self._lowering() is first_program
        if not same_lowering or any(earlier.method == plan.method for earlier in self.plans):
            self.plans, self._method_specs, self._lowering = [], [], weakref.ref(first_program)
        self.plans.append(plan)

    def _settle_sharing(self, ios: int) -> None:
        """Turns weight sharing off where it would fail or raise the target. Specs are read after the last method."""
        counts = [len(plan.partitions) for plan in self.plans if plan.partitions]
        chosen = any(spec.key == specs.NO_SHARING.key for spec in self.delegation_spec.compile_specs)
        if len(counts) < 2 or chosen or (len(set(counts)) == 1 and ios >= STATEFUL_TARGET):
            return
        why = f"sharing needs iOS{STATEFUL_TARGET}" if len(set(counts)) == 1 else "their numbers of delegates differ"
        for own in self._method_specs:
            own[:] = [spec for spec in own if spec.key != specs.NO_SHARING.key] + [specs.NO_SHARING]
        for plan in self.plans:
            plan.notes = [f"The methods do not share weights: {why}."]
