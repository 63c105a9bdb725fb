"""RulesPartitioner: adapts the stages to ExecuTorch's calls, and decides nothing itself."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable
from typing import Any

from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir.backend.partitioner import DelegationSpec, PartitionResult

from engine.backend.compression.format_selection import Compression
from engine.backend.coreml.packages import coreml_delegates
from engine.backend.coreml.specs import compute_units_of, is_enumerated
from engine.backend.executorch import internals, node_tags, refusals
from engine.backend.executorch.preserved_ops import NodeFilter
from engine.backend.executorch.samples import listed
from engine.backend.executorch.settings import Settings
from engine.driver.pipeline.method import MethodStages
from engine.driver.pipeline.program import ProgramStages
from engine.driver.pipeline.request import CalibrationSet, Request, compression_request
from engine.errors import EngineError
from engine.graph.planning.plan import Plan
from engine.graph.planning.planner import Options
from engine.graph.planning.records import FLOAT16_ERROR, NO_KERNEL
from engine.language.rules.chips import size_limit
from engine.language.rules.devices import Device
from engine.language.rules.loader import Rules
from engine.language.rules.weight_formats import parse_size
from engine.reports.neural_engine.op_support import judge_lowered
from engine.reports.neural_engine.result import NeuralEngineAnswer, answer_for
from engine.reports.saved_plan import MethodAnswers, SavedPlan


class RulesPartitioner(CoreMLPartitioner):
    """Takes every keyword of CoreMLPartitioner, and these:

    rules: a path, a bundled pack's name, a loaded rule set, or a list of them.
    fix: True, or the ids of the rules whose optional conversions are wanted.
    ignore: the ids of rules to turn off.
    trial: whether to try each conversion before relying on it. Float16 is measured and repaired either way.
    samples: calls to measure the model on, in order. Without them, the export's example inputs.
    chip, os: the device that Neural Engine findings and their fixes are for, such as "M4" or "iPhone 15 Pro", and 18.
    weights: the format to store large learned weights in, such as "int8", "int4", "palette4" or "palette6".
    max_size: the most bytes that the file may have, or a size such as "80MB". Formats are chosen on `samples`.
    max_delegate_size: the most bytes of weights in one delegate, or a size such as "1GB". Without it, the device's.
    """

    def __init__(
        self,
        rules: Rules = None,
        *,
        fix: bool | Collection[str] = False,
        ignore: Collection[str] = (),
        trial: bool = True,
        samples: Iterable[Any] | None = None,
        chip: str | None = None,
        os: str | None = None,
        weights: str | None = None,
        max_size: int | str | None = None,
        max_delegate_size: int | str | None = None,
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
        internals.allow_sym_min_and_max()
        self.trial, self.samples = trial, listed(samples)
        skipped, device = skip_ops_for_coreml_delegation or (), Device.named(chip, os)
        self.settings = Settings(rules, compile_specs or (), fix, ignore, skipped, device)
        self._compression = compression_request(weights, max_size, self.settings, self.delegation_spec.compile_specs)
        self.max_delegate_size = (
            None if max_delegate_size is None else parse_size(max_delegate_size, "max_delegate_size")
        )
        # An iPad has an iPhone's limit, whatever its chip.
        self._device_limit = size_limit(None if "ipad" in str(chip).lower() else device.chip)
        self._calibration: CalibrationSet | None = None
        self._decided: Compression | None = None
        self._explains = False
        # The latest lowering, which the partitioners of all its methods share, and the method being decomposed.
        self._stages: ProgramStages | None = None
        self._decomposing: MethodStages | None = None
        # The plans of the partitioner that this one was copied from.
        self._copied_plans: list[Plan] = []

    @property
    def plans(self) -> list[Plan]:
        """One for each method of the latest lowering."""
        return [method.plan for method in stages_of(self) if method.plan] if self._stages else self._copied_plans

    @property
    def plan(self) -> Plan:
        if not self.plans:
            raise AttributeError("there is no plan yet: lower a program with this partitioner first")
        return self.plans[-1]

    def neural_engine(self, lowered: Any) -> NeuralEngineAnswer:
        """The prediction of `engine ane` for the latest lowering. Its `summary()` is what `engine lower` prints.

        lowered: the edge program that this partitioner made, or the result of `to_executorch` on it.
        """
        if not self.plans or not all(plan.method in getattr(lowered, "methods", ()) for plan in self.plans):
            raise EngineError("neural_engine takes the edge or ExecuTorch program that this partitioner lowered last")
        methods = []
        for plan in self.plans:
            delegates = list(coreml_delegates(lowered.exported_program(plan.method)))
            if len(delegates) < len(plan.partitions):
                raise EngineError(f"{plan.method} of this program lacks the delegates that this partitioner made last")
            methods.append(MethodAnswers(plan, {}, judge_lowered(delegates, plan, self.settings)))
        return answer_for(SavedPlan("the model", {}, methods).neural_engine())

    @property
    def compresses(self) -> bool:
        return bool(self._compression)

    def transform_for_pre_decomposition(self, exported_program: Any) -> Any:
        # This is the user's own program. The next call brings ExecuTorch's copy, which may be changed.
        internals.allow_non_core_ops(RulesPartitioner)
        self._decomposing = self._join(internals.find_caller(self, exported_program), "decompose")[1]
        return exported_program

    def ops_to_not_decompose(self, ep: Any) -> tuple[list[Any], NodeFilter | None]:
        if ep.dialect == "EDGE":  # The last calls, on the lowered program.
            if self.plans and NO_KERNEL not in self.settings.ignore:
                refusals.require_kernels(ep, self.plans)
                refusals.require_bounded_sizes(ep)
            return [], None
        caller = internals.find_caller(self, ep)
        if self._decomposing and caller.is_executorch:
            answer = self._decomposing.ops_to_keep(ep)
        else:
            answer = ProgramStages(caller, [(caller.method, self._request())]).methods[0].ops_to_keep(ep, False)
        return list(answer.ops), answer.filter

    def partition(self, exported_program: Any) -> PartitionResult:
        caller = internals.find_caller(self, exported_program)
        stages, method = self._join(caller, "partition")
        stages.plan_and_tag(method, exported_program, caller)
        backend = self.delegation_spec.backend_id
        tags = {node_tags.tag_name(n): DelegationSpec(backend, own) for n, own in enumerate(method.delegate_specs)}
        return PartitionResult(tagged_exported_program=exported_program, partition_tags=tags)

    @property
    def max_size(self) -> int | None:
        """In bytes."""
        return self._compression.max_size if self._compression else None

    def for_trial(self, compression: Compression, searches_float32: bool) -> RulesPartitioner:
        """Returns a copy that stores weights this way, for a lowering that only measures the file's size."""
        trial = copy.copy(self)
        trial._decided, trial._explains, trial.samples = compression, False, self.samples and self.samples[:1]
        trial.settings = self.settings if searches_float32 else self.settings.ignoring(FLOAT16_ERROR)
        return trial

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stages": None, "_decomposing": None, "_copied_plans": self.plans}

    def _request(self) -> Request:
        specs = self.delegation_spec.compile_specs
        options = Options(
            self.take_over_constant_data,
            bool(self.take_over_mutable_buffer),
            internals.COPIES_LISTED_WEIGHTS,
            compute_units=compute_units_of(specs),
            has_enumerated_shapes=is_enumerated(specs),
            max_delegate_size=self.max_delegate_size or self._device_limit,
        )
        return Request(
            self.settings,
            specs,
            options,
            self.trial,
            self.samples,
            self.lower_full_graph,
            self._explains,
            self._compression,
            self._calibration,
            self._decided,
        )

    def _join(self, caller: internals.Caller, step: str) -> tuple[ProgramStages, MethodStages]:
        """Returns the lowering and the method that a call belongs to.

        A first call starts one for all methods' partitioners.
        """
        if self._stages and (method := self._stages.next_step(caller, self.settings, step)):
            return self._stages, method
        given = [(name, each) for name in caller.exported for each in caller.partitioners.get(name, ())]
        ours = [(name, each) for name, each in given if isinstance(each, RulesPartitioner)]
        if (caller.method, self) not in ours:  # Another partitioner wraps this one.
            ours += [(name, self) for name, each in given if each in caller.partitioners[caller.method][:1]]
        stages = ProgramStages(caller, [(name, each._request()) for name, each in ours])
        stages.compress_weights(caller)
        for _, each in ours:
            each._stages = stages
        method = stages.next_step(caller, self.settings, step)
        assert method is not None
        return stages, method


def stages_of(partitioner: RulesPartitioner) -> list[MethodStages]:
    """The methods of a partitioner's latest lowering."""
    return partitioner._stages.of(partitioner.settings) if partitioner._stages else []


def calibrating(partitioner: RulesPartitioner, calibration: CalibrationSet | None) -> RulesPartitioner:
    """Makes the partitioner measure its weights on other programs than those that it lowers."""
    partitioner._calibration = calibration
    return partitioner


def explaining(partitioner: RulesPartitioner) -> RulesPartitioner:
    """Makes the partitioner also record the data that only explanations need."""
    partitioner._explains = True
    return partitioner
