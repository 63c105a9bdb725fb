"""One method on its way through the stages: rewritten, kept whole, planned, tagged and converted.

ExecuTorch drives, so each stage runs when it calls. A stage's result is made once, and a later stage that knows more
makes a new plan.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from engine import hooks
from engine.backend.compression.format_selection import Compression
from engine.backend.compression.quantizers import Rounded
from engine.backend.compression.weight_codes import insert_compressed
from engine.backend.coreml import specs
from engine.backend.coreml.conversion.trial import Trial
from engine.backend.coreml.conversion.validation import ConversionValidator
from engine.backend.coreml.delegate import DelegateContext, DelegateConversion
from engine.backend.coreml.float16.overrides import Float16Overrides
from engine.backend.coreml.passes.guards import ConversionLog, OpLocation
from engine.backend.coreml.source_nodes import NodeFinder
from engine.backend.executorch import internals, node_tags, preserved_ops, refusals
from engine.backend.executorch.delegate_inputs import DelegateInputs, buffer_peaks
from engine.backend.executorch.forecast import Forecast, Forecaster
from engine.backend.executorch.samples import Sample
from engine.driver.pipeline.conversion import (
    describe_place,
    float16_overrides_for,
    with_conversion_log,
    with_float32_warning,
    with_quiet_guards,
)
from engine.driver.pipeline.request import Request
from engine.graph.evaluation.example_values import ExampleValues
from engine.graph.facts.edges import Partition
from engine.graph.inputs.probes import Probes
from engine.graph.planning import node_metadata
from engine.graph.planning.plan import Plan
from engine.graph.planning.planner import lay_out
from engine.graph.planning.recorder import quiet_rules, record_plan
from engine.graph.planning.records import FLOAT16_RANGE, FLOAT32_WORK, QuietRule
from engine.graph.planning.verdicts import RuleEvaluator
from engine.graph.rewriting.rewriter import Rewriter
from engine.graph.rewriting.validation import ReplacementValidator
from engine.numerics.equivalence import EquivalenceValidator
from engine.process_settings import collector_paused


class MethodStages:
    def __init__(self, name: str, request: Request, ios: int, shared: Collection[str], examples: ExampleValues) -> None:
        """`shared` names the buffers that it has in common with other methods."""
        self.name, self.request, self.ios, self.shared = name, request, ios, shared
        # Once it is planned: the plan, and the compile specs of each delegate.
        self.plan: Plan | None = None
        self.delegate_specs: list[list[Any]] = []
        # Filled in only for explanations, by node: the rules that did not fire, and the exported node that it came
        # from.
        self.quiet: dict[str, list[QuietRule]] = {}
        self.origins: dict[str, str | None] = {}
        # If weights are compressed: the whole program's choices, and this method's weights by name.
        self.compression = Compression()
        self.compressed: Mapping[str, Rounded] = {}
        # By position, the inputs that the example or a sample takes beyond float16's range, and to what magnitude.
        self.large_inputs: Mapping[int, float] = {}
        # Likewise the integer inputs, and their largest magnitudes.
        self.integer_inputs: Mapping[int, float] = {}
        self._rulebook = request.settings.book(ios)
        precision, validates = request.settings.precision, request.trial
        validator, self._examples = EquivalenceValidator(precision), examples
        self._validator = ConversionValidator(validator, examples) if validates else None
        self._replacement_validator = ReplacementValidator(validator, examples) if validates else None
        self._rewriter = Rewriter(self._rulebook, internals.libraries(), self._replacement_validator)
        self._answered: tuple[Any, preserved_ops.Answer] | None = None

    def ops_to_keep(self, program: Any, may_change: bool = True) -> preserved_ops.Answer:
        """Returns the ops not to decompose.

        ExecuTorch asks twice about the functional graph and, if it got a filter, again about the decomposed one.
        """
        if self._answered is None or self._answered[0]() is not program:
            if may_change:
                self._mark_inputs(program)
            forecaster = Forecaster(RuleEvaluator(self._rulebook), self.request.options, self._validator)
            if self._answered is not None:
                answer = preserved_ops.second_answer(program, forecaster, self._rewriter)
            else:
                if may_change:
                    self._rewriter.rewrite(program)
                    self._compress(program, forecaster)
                answer = preserved_ops.first_answer(program, forecaster, self._rewriter if may_change else None)
            self._answered = weakref.ref(program), answer
        return self._answered[1]

    def _mark_inputs(self, program: Any) -> None:
        node_metadata.mark_shared(program, self.shared)
        node_metadata.mark_inputs(program, self.large_inputs, self.integer_inputs)

    def _compress(self, program: Any, forecaster: Forecaster) -> None:
        if self.compressed:
            forecast = Forecast(forecaster, internals.source_of_program(program, self._rulebook.environment))
            insert_compressed(program, self.compressed, forecast.outside(), bool(forecast.optimistic.size_findings))

    @collector_paused()
    def plan_and_tag(self, program: Any, caller: internals.Caller, samples: list[Sample]) -> None:
        """`program` is the copy that ExecuTorch wants tagged, and `caller.edge` has every method with its weights."""
        edge, exported = caller.edge, caller.exported[self.name]
        self._mark_inputs(program)
        request, given = self.request, node_metadata.findings_in(program.graph)
        source = internals.source_of_program(program, self._rulebook.environment, edge[self.name])
        with Trial(self.ios, self._validator) as trial:
            options = replace(request.options, trial=trial if request.trial else None, given=given)
            if FLOAT16_RANGE not in self._rulebook.ignore:
                peaks = functools.cache(lambda: buffer_peaks(edge, samples))
                options = replace(options, buffer_peak=lambda name: peaks().get(name, 0.0))
            layout = lay_out(source, RuleEvaluator(self._rulebook), options)
        plan = refusals.with_missing_kernels(record_plan(layout, self.name), layout)
        self.plan = replace(
            plan, notes=plan.notes + self.compression.notes, chosen_formats=self.compression.chosen_formats
        )
        self._finish_validation()
        if request.explains:
            self.quiet = {d.call.label: quiet_rules(layout, d) for d in layout.decisions.values()}
            self.origins = {d.call.label: node_metadata.origin_of(fx) for fx, d in layout.decisions.items()}
        if request.full_graph:
            refusals.require_full_graph(plan, specs.is_enumerated(request.compile_specs))
        probes = functools.partial(
            Probes, exported, enumerated=specs.enumerated_inputs(request.compile_specs, exported)
        )
        inputs = DelegateInputs(layout, self.name, edge, samples, probes)
        conversions = [
            self._conversion(n, p, source.weights, inputs, float16_overrides_for(layout, p, len(edge) > 1))
            for n, p in enumerate(layout.partitions)
        ]
        node_tags.tag_program(program, layout, conversions)
        # A trial lowering measures the size, and is not held to it.
        if request.compression.max_size and request.decided is None:
            program.graph.output_node().meta[hooks.MAX_SIZE] = request.compression.max_size
        self.delegate_specs = [
            specs.delegate_specs(request.compile_specs, self.ios, p.skipped_passes, p.added_passes)
            for p in plan.partitions
        ]

    def _finish_validation(self) -> None:
        """Notes the repairs that could not be validated, and lets go of the values that the validators have kept."""
        if self._validator and self._replacement_validator:
            self.add_notes([*self._replacement_validator.notes.values(), *self._validator.notes.values()])
            self._validator.forget()
        self._examples.forget()

    def _conversion(
        self, number: int, partition: Partition, weights: Any, inputs: DelegateInputs, overrides: Float16Overrides
    ) -> DelegateConversion:
        finder = NodeFinder(call.fx for call in partition.calls)

        def describe(place: OpLocation) -> str:
            assert self.plan is not None
            return describe_place(self.plan, number, place, finder)

        def report(log: ConversionLog) -> None:
            assert self.plan is not None
            shares = overrides.shares_weights and specs.sharing_asked(self.delegate_specs[number]) is not False
            self.plan = with_conversion_log(self.plan, number, log, finder, shares)
            specs.remove_compute_units(self.delegate_specs[number], log.avoided)
            if specs.allows_neural_engine(self.delegate_specs[number]) and FLOAT32_WORK not in self._rulebook.ignore:
                self.plan = with_float32_warning(self.plan)
            self.add_notes([note for note in inputs.notes if note not in self.plan.notes])
            self.quiet = with_quiet_guards(self.quiet, log, finder)

        context = DelegateContext(weights, inputs.of, describe, report, overrides)
        return DelegateConversion(self._rulebook, context, self.request.trial, self.request.explains)

    def add_notes(self, notes: list[str]) -> None:
        if self.plan and notes:
            self.plan = replace(self.plan, notes=[*self.plan.notes, *notes])
