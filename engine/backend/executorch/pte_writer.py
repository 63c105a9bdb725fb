"""Turns a lowered program into a .pte whose mutable buffers behave as they do in PyTorch."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

from engine import hooks
from engine.errors import LoweringError
from engine.graph.input_writes import shared_buffers
from engine.graph.program import weights_of


def to_executorch(edge: Any, config: Any = None) -> Any:
    """Like `edge.to_executorch(config)`, with three changes for the mutable buffers that stay outside Core ML.

    Their initial values are stored, which ExecuTorch would drop. They get memory that no other method overwrites.
    Methods that have a buffer in common get the same address for it.

    It raises LoweringError if the file is larger than the partitioner's `max_size`.
    """
    import executorch.kernels.quantized  # noqa: F401 (out variants for quantized ops left on the CPU)

    programs = {method: edge.exported_program(method) for method in sorted(edge.methods)}
    config, nonzero, written = copy.copy(config or ExecutorchBackendConfig()), set(), False
    for program in programs.values():
        data, signature = weights_of(program), program.graph_signature
        own = set(signature.buffers_to_mutate.values())
        nonzero |= {name for name, key in signature.inputs_to_buffers.items() if key in own and torch.any(data[key])}
        written |= bool(own)
    if nonzero:
        config.passes = [*config.passes, _InitializeUsedBuffers(nonzero)]
    if written and len(programs) > 1:
        config.memory_planning_pass = _with_buffer_arena(config.memory_planning_pass, programs)
    max_size = _max_size(programs.values())
    with warnings.catch_warnings():
        # It says that initial values are dropped, which the pass above prevents.
        warnings.filterwarnings("ignore", "Mutation on a buffer")
        pte = edge.to_executorch(config)
    if max_size and (size := len(pte.buffer)) > max_size:
        raise LoweringError(
            f"the file has {size:,} bytes, which is over max_size, since it turned out larger than in the trial "
            f"lowering; ask for {size - max_size:,} bytes less"
        )
    return pte


def _max_size(programs: Iterable[Any]) -> int | None:
    """The smallest `max_size` of the partitioners that lowered these programs."""
    limits = (program.graph.output_node().meta.get(hooks.MAX_SIZE) for program in programs)
    return min(filter(None, limits), default=None)


class _InitializeUsedBuffers(InitializedMutableBufferPass):
    """Loading a method writes its buffers' initial values. One that it never uses must keep its current value."""

    def __init__(self, placeholders: set[str]) -> None:
        super().__init__([])
        self._placeholders = placeholders

    def call(self, graph_module: Any) -> Any:
        self._used = {node.name for node in graph_module.graph.find_nodes(op="placeholder") if node.users}
        return super().call(graph_module)

    def placeholder(self, name: str, arg: Any, meta: Any) -> Any:
        self.patterns = [name] if name in self._placeholders and name in self._used else []
        return super().placeholder(name, arg, meta)


def _with_buffer_arena(given: Any, programs: Mapping[str, Any]) -> Any:
    """The memory planning passes, changed to put mutable buffers into an arena of their own.

    Loaders that share arenas between methods let every method's temporaries overwrite the default arena.
    """
    planners = {m: given.get(m, MemoryPlanningPass()) if isinstance(given, dict) else given for m in programs}
    if not any(shared_buffers(programs).values()):
        if not all(type(each) is MemoryPlanningPass and each.alloc_mutable_buffers for each in planners.values()):
            return given  # The user has taken charge of where buffers go.
    elif not all(isinstance(each, MemoryPlanningPass) for each in planners.values()):
        raise LoweringError("methods can share buffers only if memory_planning_pass is a MemoryPlanningPass")
    state, first = MemoryPlanningPass().state, next(iter(programs))
    return {
        method: _BufferArenaPlanner(planner, state, weights_of(programs[method]), places_buffers=method == first)
        for method, planner in planners.items()
    }


class _BufferArenaPlanner:
    """Runs one method's MemoryPlanningPass with `share_mutable_buffers`. All methods collect buffers in one `state`."""

    # ExecuTorch sets this from its config.
    enable_non_cpu_memory_planning = False

    def __init__(self, planner: Any, state: Any, data: Mapping[str, Any], places_buffers: bool) -> None:
        self._planner, self._data, self._places_buffers = copy.copy(planner), data, places_buffers
        self._planner.share_mutable_buffers = self._planner.alloc_mutable_buffers = True
        self._planner.state = state

    def run(self, graph_module: Any, signature: Any) -> Any:
        """ExecuTorch gives buffers of one name one address, so it is shown names that include the shape and dtype."""
        keys = {name: f"{name} {self._data[name].shape} {self._data[name].dtype}" for name in signature.buffers}
        inputs, outputs = (
            [replace(spec, target=keys[spec.target]) if "BUFFER" in spec.kind.name else spec for spec in specs]
            for specs in (signature.input_specs, signature.output_specs)
        )
        self._planner.enable_non_cpu_memory_planning = self.enable_non_cpu_memory_planning
        return self._planner.run(graph_module, replace(signature, input_specs=inputs, output_specs=outputs))

    def run_multimethod(self) -> None:
        if self._places_buffers:
            self._planner.run_multimethod()
