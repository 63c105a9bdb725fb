"""Opens what `verify` is given as `lowered=`, and checks that it was lowered from the same model."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import Any

import torch
from executorch.exir import EdgeProgramManager, ExecutorchProgramManager, schema

from engine.backend.coreml.packages import coreml_delegates
from engine.backend.coreml.pte_files import read_pte
from engine.backend.executorch.pte_writer import to_executorch
from engine.errors import EngineError
from engine.graph.program import user_inputs
from engine.runtime.execution.edge import EdgeRunner
from engine.runtime.execution.input_validation import declared_inputs
from engine.runtime.execution.memory import dtype_of
from engine.runtime.execution.pte import PteRunner
from engine.runtime.execution.runner import Runner

_FORMS = "a .pte's path or bytes, an ExecutorchProgramManager, an EdgeProgramManager or an edge program"


def runner_for(lowered: Any, programs: Mapping[str, Any]) -> Runner:
    runner = _open(lowered, programs)
    require_same_model(runner, programs)
    return runner


def require_same_model(runner: Runner, programs: Mapping[str, Any]) -> None:
    for method, program in programs.items():
        if method not in runner.delegates:
            raise EngineError(f"the lowered program has no method {method!r}; it has {', '.join(runner.delegates)}")
        _require_same_inputs(method, user_inputs(program), _inputs_of(runner, method))


def _open(lowered: Any, programs: Mapping[str, Any]) -> Runner:
    if isinstance(lowered, str | os.PathLike | bytes | bytearray | memoryview):
        return PteRunner(read_pte(lowered, "lowered"))
    if isinstance(lowered, ExecutorchProgramManager):
        return PteRunner(read_pte(lowered.buffer, "lowered"), _modules(lowered))
    if isinstance(lowered, EdgeProgramManager):
        if len(programs) > 1:  # Only a file shares buffers, and making one modifies the graphs.
            return PteRunner(read_pte(to_executorch(copy.deepcopy(lowered)).buffer, "lowered"), _modules(lowered))
        return _edge_runner({method: lowered.exported_program(method) for method in sorted(lowered.methods)})
    if not isinstance(lowered, torch.export.ExportedProgram):
        raise EngineError(f"lowered is {_FORMS}, not a {type(lowered).__name__}")
    if lowered.dialect != "EDGE":
        raise EngineError(f"lowered is a program that has not been lowered; it must be {_FORMS}")
    if len(programs) > 1:
        raise EngineError(f"lowered is one method, and the model has {', '.join(programs)}")
    return _edge_runner(dict.fromkeys(programs, lowered))


def _edge_runner(programs: Mapping[str, Any]) -> Runner:
    if any("spec" in node.meta for program in programs.values() for node in program.graph.find_nodes(op="output")):
        raise EngineError("to_executorch() has consumed this edge program; pass what it returned, or the .pte")
    return EdgeRunner(programs)


def _modules(manager: Any) -> dict[str, list[Any]]:
    return {method: list(coreml_delegates(manager.exported_program(method))) for method in manager.methods}


def _inputs_of(runner: Any, method: str) -> list[tuple[torch.dtype, list[int | None]] | None]:
    """The dtype and the sizes of each tensor input, with None for a dynamic size."""
    if isinstance(runner, PteRunner):
        return [
            (dtype_of(value), [None if value.shape_dynamism else size for size in value.sizes])
            if isinstance(value, schema.Tensor)
            else None
            for value in declared_inputs(runner.file, method)
        ]
    return [_described(node) for node in user_inputs(runner.programs[method])]


def _described(node: Any) -> tuple[torch.dtype, list[int | None]] | None:
    value = node.meta.get("val")
    return (value.dtype, [n if type(n) is int else None for n in value.shape]) if torch.is_tensor(value) else None


def _require_same_inputs(method: str, nodes: list[Any], theirs: list[Any]) -> None:
    other = "so it was lowered from another model"
    if len(nodes) != len(theirs):
        raise EngineError(f"the lowered {method} takes {len(theirs)} inputs and the model {len(nodes)}, {other}")
    for node, lowered in zip(nodes, theirs, strict=True):
        if (own := _described(node)) and lowered:
            differs = any(None not in sizes and sizes[0] != sizes[1] for sizes in zip(own[1], lowered[1], strict=False))
            if differs or own[0] != lowered[0] or len(own[1]) != len(lowered[1]):
                found, wanted = (f"{dtype} {sizes}".replace("None", "?") for dtype, sizes in (lowered, own))
                raise EngineError(
                    f"the lowered {method} takes {node.name} as {found} and the model as {wanted}, {other}"
                )
