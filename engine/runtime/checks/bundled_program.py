"""Writes ExecuTorch's bundled program: a .pte with test cases in it, which an app on a phone can run."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from engine.backend.coreml.pte_files import PteFile
from engine.errors import EngineError
from engine.graph.input_writes import shared_buffers
from engine.graph.program import returned_nodes, user_inputs
from engine.runtime.checks.expectations import Checks


def require_bundlable(programs: Mapping[str, Any]) -> None:
    for method, names in shared_buffers(programs).items():
        if names:
            raise EngineError(
                f"a bundled program runs each method in its own memory, but {method} shares `{min(names)}` with "
                "another method; use a checks file alone"
            )
    for method, program in programs.items():
        inputs = [node.meta.get("val") for node in user_inputs(program)]
        outputs = [getattr(node, "meta", {}).get("val") for node in returned_nodes(program)]
        if not all(isinstance(v, torch.Tensor | int | float) for v in inputs) or not all(map(torch.is_tensor, outputs)):
            raise EngineError(
                f"a bundled program takes only tensors and numbers and returns only tensors, and {method} does not"
            )


def bundled_program(file: PteFile, checks: Checks) -> bytes:
    """Each method's calls become its test cases, in order. The format has no place for tolerances."""
    # Imported late, because `executorch.devtools` takes seconds to import.
    from executorch.devtools.bundled_program.config import MethodTestCase, MethodTestSuite
    from executorch.devtools.bundled_program.core import BundledProgram
    from executorch.devtools.bundled_program.serialize import serialize_from_bundled_program_to_flatbuffer

    cases: dict[str, list[Any]] = {}
    for call in checks.calls:
        inputs, outputs = [*map(_dense, call.inputs)], [_dense(each.value) for each in call.outputs]
        cases.setdefault(call.method, []).append(MethodTestCase(inputs, outputs))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "program.pte")).write_bytes(file.data)
        bundle = BundledProgram(None, [MethodTestSuite(*each) for each in cases.items()], str(path))
        return serialize_from_bundled_program_to_flatbuffer(bundle)


def _dense(value: Any) -> Any:
    """ExecuTorch copies a tensor's whole storage, so a view needs its own."""
    return value.detach().clone(memory_format=torch.contiguous_format) if torch.is_tensor(value) else value
