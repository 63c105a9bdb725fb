"""From a lowered program to the file."""

from __future__ import annotations

import copy
from typing import Any

import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

from engine.errors import LoweringError
from engine.facts.writes import shared_buffers


def to_executorch(edge: Any, config: Any = None) -> Any:
    """As `edge.to_executorch(config)`, but for the buffers that stay in the program.

    Their initial values are stored, which ExecuTorch would drop, and methods share those that they have in common.
    """
    import executorch.kernels.quantized  # noqa: F401 (out variants for quantized ops left on the CPU)

    programs = {method: edge.exported_program(method) for method in sorted(edge.methods)}
    config, names = copy.copy(config or ExecutorchBackendConfig()), []
    for program in programs.values():
        data, signature = {**program.constants, **program.state_dict}, program.graph_signature
        written = set(signature.buffers_to_mutate.values())
        names += [name for name, own in signature.inputs_to_buffers.items() if own in written and torch.any(data[own])]
    if names:
        config.passes = [*config.passes, InitializedMutableBufferPass(names)]
    if any(shared_buffers(programs).values()):
        _require_one_shape_a_name(programs)
        if isinstance(config.memory_planning_pass, dict):
            raise LoweringError("methods can share buffers only if they have one memory_planning_pass, not one each")
        own = config.memory_planning_pass
        kept = {
            key: getattr(own, key)
            for key in ("memory_planning_algo", "alloc_graph_input", "alloc_graph_output", "alignment")
        }
        config.memory_planning_pass = MemoryPlanningPass(share_mutable_buffers=True, **kept)
    return edge.to_executorch(config)


def _require_one_shape_a_name(programs: dict[str, Any]) -> None:
    """Once it shares any buffer, ExecuTorch gives all that have one name the same memory."""
    written = {name for program in programs.values() for name in program.graph_signature.buffers_to_mutate.values()}
    seen: dict[str, tuple[str, Any]] = {}
    for method, program in programs.items():
        data = {**program.constants, **program.state_dict}
        for name in written.intersection(program.graph_signature.buffers):
            first, other = seen.setdefault(name, (method, data[name]))
            if (other.shape, other.dtype) != (data[name].shape, data[name].dtype):
                raise LoweringError(
                    f"{first} and {method} have different buffers that are both named `{name}`; rename one"
                )
