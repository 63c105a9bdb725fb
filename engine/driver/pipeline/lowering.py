"""Drives a bare RulesPartitioner as a user's script would. The API and every command read their answers here."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, to_edge_transform_and_lower

from engine.backend.coreml import specs
from engine.backend.coreml.packages import coreml_delegates
from engine.backend.coreml.pte_files import read_pte
from engine.backend.executorch.pte_writer import to_executorch
from engine.driver.pipeline.partitioner import RulesPartitioner, calibrating, explaining, stages_of
from engine.driver.pipeline.request import CalibrationSet
from engine.driver.pipeline.shapes import Shapes, shape_specs
from engine.errors import EngineError, LibraryError, LoweringError, first_line
from engine.graph.planning.plan import Plan
from engine.graph.planning.records import QuietRule
from engine.language.rules.loader import Rules
from engine.numerics.tolerance import Tolerance
from engine.reports.neural_engine.eligibility import Eligibility
from engine.reports.neural_engine.op_support import judge_lowered
from engine.reports.saved_plan import MethodAnswers, SavedPlan
from engine.runtime.execution.edge import EdgeRunner
from engine.runtime.execution.pte import PteRunner
from engine.runtime.verification.compression.limits import LossOptions
from engine.runtime.verification.result import Verification
from engine.runtime.verification.verifier import verify_methods


class Lowering:
    """Each stage runs when it is first asked for, and only once."""

    def __init__(
        self,
        programs: Mapping[str, Any],
        partitioners: Any,
        fallbacks: Sequence[Any] = (),
        constants: Mapping[str, Any] | None = None,
        writes_in_place: bool = False,
    ) -> None:
        """`partitioners` is one for all methods, or one for each by name.

        `fallbacks` get the ops that Core ML does not take. `constants` become methods that return them.
        `writes_in_place` runs ExecuTorch's pass that spares an `index_put` outside Core ML its copy of the buffer.
        """
        self._config = ExecutorchBackendConfig(run_reinplace_pass=writes_in_place)
        self.exported, self.fallbacks, self.constants = dict(programs), list(fallbacks), dict(constants or {}) or None
        self.partitioners = partitioners if isinstance(partitioners, Mapping) else dict.fromkeys(programs, partitioners)

    @functools.cached_property
    def edge(self) -> Any:
        """The EdgeProgramManager. Making `pte` consumes its graphs, so read them first."""
        if all(program.dialect == "EDGE" for program in self.exported.values()):
            return EdgeProgramManager(self.exported, self.constants).to_backend(dict(self.partitioners))
        chains = {name: [ours, *self.fallbacks] for name, ours in self.partitioners.items()}
        return to_edge_transform_and_lower(self.exported, partitioner=chains, constant_methods=self.constants)

    @functools.cached_property
    def delegates(self) -> dict[str, list[Any]]:
        """Each method's lowered Core ML modules, in the order of its plan's partitions."""
        return {name: list(coreml_delegates(self.edge.exported_program(name))) for name in self.exported}

    @functools.cached_property
    def pte(self) -> Any:
        """The ExecutorchProgramManager."""
        self.delegates  # noqa: B018 (read while the graphs are whole)
        return to_executorch(self.edge, self._config)

    @property
    def plans(self) -> list[Plan]:
        """The plans of the methods that have been planned so far."""
        return [plan for name, ours in self.partitioners.items() for plan in ours.plans if plan.method == name]

    def eligibility(self, plan: Plan) -> Eligibility:
        return judge_lowered(self.delegates[plan.method], plan, self.partitioners[plan.method].settings)

    def verify(
        self, tolerance: Tolerance, samples: list[Any] | None = None, loss: LossOptions | None = None
    ) -> Verification:
        """Verifies the lowering.

        Several methods are run from the .pte, since only that shows which buffers they share.
        """
        if len(self.exported) > 1 or "pte" in vars(self):
            load: Any = functools.partial(PteRunner, read_pte(self.pte.buffer), self.delegates)
        else:
            load = functools.partial(EdgeRunner, {name: self.edge.exported_program(name) for name in self.exported})
        return verify_methods(self.exported, load, tolerance, samples, loss=loss)

    @functools.cached_property
    def failure(self) -> str | None:
        """Runs every stage. If the model has a plan but does not lower, returns the error so it can be explained."""
        try:
            self.pte  # noqa: B018
        except Exception as error:
            bad_input = isinstance(error, EngineError) and not isinstance(error, LoweringError)
            if bad_input or isinstance(error, LibraryError) or not self.plans:
                raise
            return str(error) if isinstance(error, LoweringError) else first_line(error)
        return None

    def answers(self, model: str, options: dict[str, Any]) -> SavedPlan:
        failure = self.failure
        quiet = {m.name: m.quiet for ours in self.partitioners.values() for m in stages_of(ours)}
        return SavedPlan(model, options, [self._answers_of(plan, quiet[plan.method]) for plan in self.plans], failure)

    def _answers_of(self, plan: Plan, quiet: dict[str, list[QuietRule]]) -> MethodAnswers:
        try:
            return MethodAnswers(plan, quiet, self.eligibility(plan) if "delegates" in vars(self) else None)
        except Exception as error:  # The file is good without a prediction, so this must not fail `lower`.
            return MethodAnswers(plan, quiet, None, error)


def configure_lowering(
    programs: Mapping[str, Any],
    rules: Rules,
    *,
    precision: str = "fp16",
    compute_units: str = "all",
    shapes: Shapes | None = None,
    fallback: str | None = None,
    constants: Mapping[str, Any] | None = None,
    writes_in_place: bool = False,
    explains: bool = False,
    stock: bool = False,
    calibration: CalibrationSet | None = None,
    **keywords: Any,
) -> Lowering:
    """The lowering for the commands' shared options. `keywords` are those of RulesPartitioner."""
    if fallback not in (None, "xnnpack"):
        raise EngineError(f"the only fallback is 'xnnpack', not {fallback!r}")
    if keywords.get("compile_specs") and (precision, compute_units) != ("fp16", "all"):
        raise EngineError("compile_specs already say the precision and the compute units; give only one or the other")
    given = keywords.pop("compile_specs", None) or specs.specs_for(precision, compute_units)
    whole, partitioners = keywords.pop("lower_full_graph", False), {}
    for method, enumerated in shape_specs(programs, shapes or {}).items():
        # ExecuTorch takes enumerated shapes for a whole model only.
        ours = RulesPartitioner(
            rules, compile_specs=given + enumerated, lower_full_graph=whole or bool(enumerated), **keywords
        )
        ours = calibrating(ours, calibration)
        partitioners[method] = stock_partitioner(ours) if stock else explaining(ours) if explains else ours
    return Lowering(programs, partitioners, [fallback_partitioner()] if fallback else [], constants, writes_in_place)


def stock_partitioner(ours: RulesPartitioner) -> Any:
    """Returns ExecuTorch's own partitioner, with the same keywords and the rules' target."""
    if ours.compresses:
        raise EngineError("ExecuTorch's own partitioner has no weights or max_size; leave them out, or leave out stock")
    if ours.max_delegate_size:
        raise EngineError("ExecuTorch's own partitioner has no max_delegate_size; leave it out, or leave out stock")
    given, target = ours.delegation_spec.compile_specs, ours.settings.target
    return CoreMLPartitioner(
        skip_ops_for_coreml_delegation=ours.skip_ops_for_coreml_delegation,
        compile_specs=specs.delegate_specs(given, target, [], []) if target else given,
        take_over_mutable_buffer=ours.take_over_mutable_buffer,
        lower_full_graph=ours.lower_full_graph,
        take_over_constant_data=ours.take_over_constant_data,
    )


def fallback_partitioner() -> Any:
    # Imported here because it takes seconds.
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return XnnpackPartitioner()
