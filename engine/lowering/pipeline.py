"""From exported programs to a plan, an edge program or a .pte, as the command line does it."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

from engine.errors import LoweringError, first_line
from engine.lowering import internals, specs
from engine.lowering.partitioner import RulesPartitioner
from engine.planning.plan import PASS_CRASH, Evidence, Finding, Plan
from engine.planning.planner import Planner

_MOST_RECOVERIES = 12
# Without these the program would be invalid, or not in the precision asked for.
_ESSENTIAL_PASSES = re.compile(
    "lower_complex|add_fp16_cast|dead_code|const_elimination|dedup_op|sanitize|output_dtypes"
)


class _Planned(Exception):
    """Ends a lowering that only the plan was wanted of."""


class _PlanOnly(RulesPartitioner):
    planner: Planner

    def _planned(self, planner: Planner, plan: Plan) -> None:
        self.planner = planner
        raise _Planned


def plan_program(program: Any, **options: Any) -> tuple[Plan, Planner]:
    """What RulesPartitioner(**options) would do, without converting."""
    partitioner = _PlanOnly(**options)
    with contextlib.suppress(_Planned):
        to_edge_transform_and_lower(program, partitioner=[partitioner])
    return partitioner.plan, partitioner.planner


class RecoveringPartitioner(RulesPartitioner):
    """Learns from a crash in a MIL pass: the pass is skipped or, if it is essential, the op is left outside."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._learned: dict[str, list[Finding]] = defaultdict(list)
        self._skipped: dict[str, list[str]] = defaultdict(list)
        self.handles: dict[str, int | None] = {}

    def _given(self, graph: Any, method: str) -> dict[Any, list[Finding]]:
        given = super()._given(graph, method)
        for call in graph.calls:
            self.handles[call.label] = call.fx.meta.get("debug_handle")
            if call.label in self._learned:
                given[call] = given.get(call, []) + self._learned[call.label]
        return given

    def _planned(self, planner: Planner, plan: Plan) -> None:
        for partition in plan.partitions:
            partition.skipped_passes += [name for node in partition.nodes for name in self._skipped.get(node, [])]

    def learn(self, error: Exception) -> bool:
        crash = internals.find_pass_crash(error) if self.trial else None
        nodes = [name for name in crash.nodes if name in self.handles] if crash else []
        if crash is None or not nodes:
            return False
        blamed = [name for name in nodes if crash.handle is not None and self.handles[name] == crash.handle]
        reason = f"{crash.pass_name or 'coremltools'} crashed ({first_line(error)})"
        skippable = crash.pass_name in specs.passes_in(self.delegation_spec.compile_specs)
        if crash.pass_name and skippable and not _ESSENTIAL_PASSES.search(crash.pass_name):
            name = (blamed or nodes)[0]
            self._skipped[name].append(crash.pass_name)
            findings = {
                name: Finding(PASS_CRASH, None, "repair", f"{reason}, so it is skipped", None, [Evidence("reproduced")])
            }
        else:
            findings = dict.fromkeys(
                blamed or nodes, Finding(PASS_CRASH, None, "cpu", reason, None, [Evidence("reproduced")])
            )
        for name, finding in findings.items():
            self._learned[name].append(finding)
        return True


def lower_program(programs: Any | Mapping[str, Any], **options: Any) -> tuple[Any, RecoveringPartitioner]:
    """The EdgeProgramManager, and the partitioner with its plans."""
    partitioner = RecoveringPartitioner(**options)
    for _ in range(_MOST_RECOVERIES):
        try:
            return to_edge_transform_and_lower(programs, partitioner=[partitioner]), partitioner
        except Exception as error:
            if not partitioner.learn(error):
                raise
            last = first_line(error)
    raise LoweringError(f"coremltools still crashes after {_MOST_RECOVERIES} recoveries: {last}")


def to_executorch(edge: Any) -> Any:
    """Also stores the initial values of the buffers that stay in the program, which ExecuTorch would drop."""
    import executorch.kernels.quantized  # noqa: F401 (out variants for quantized ops left on the CPU)

    names = []
    for program in map(edge.exported_program, edge.methods):
        data, signature = {**program.constants, **program.state_dict}, program.graph_signature
        written = set(signature.buffers_to_mutate.values())
        names += [
            name
            for name, target in signature.inputs_to_buffers.items()
            if target in written and torch.any(data[target])
        ]
    return edge.to_executorch(ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(names)] if names else []))
