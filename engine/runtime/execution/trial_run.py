"""`engine run` without checks: calls methods on ExecuTorch's runtime, and describes what they return."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from engine.backend.coreml import specs
from engine.backend.coreml.pte_files import PteFile, reporting_damage
from engine.errors import EngineError, first_line
from engine.numerics.dtypes import dtype_name
from engine.output_files import require_file
from engine.runtime.execution.input_validation import checked_inputs, placeholder_inputs
from engine.runtime.execution.native import RUNTIME_DESCRIPTIONS, CoreMLKind, NativeProgram
from engine.runtime.execution.pte import PteRunner
from engine.terminal import plain

_SHOWN_VALUES = 6
_PLACEHOLDERS = "No --input was given, so float inputs were ones and other tensors were zeros."


@dataclass(frozen=True)
class TrialCall:
    method: str
    inputs: list[Any]
    outputs: list[Any]


@dataclass(frozen=True)
class TrialRun:
    coreml: CoreMLKind
    calls: list[TrialCall]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        calls = [
            {"method": call.method, "inputs": [*map(_summary, call.inputs)], "outputs": [*map(_summary, call.outputs)]}
            for call in self.calls
        ]
        return {
            "coreml": self.coreml,
            "calls": calls,
            "notes": self.notes,
            "meaning": RUNTIME_DESCRIPTIONS[self.coreml],
        }

    def __str__(self) -> str:
        lines = []
        for call in self.calls:
            lines.append(f"{call.method}({', '.join(map(_signature, call.inputs))})")
            lines += [f"  output {n}: {_signature(value)}{_preview(value)}" for n, value in enumerate(call.outputs)]
        return plain("\n".join([*lines, *self.notes, RUNTIME_DESCRIPTIONS[self.coreml]]))

    def save_outputs(self, file: IO[bytes]) -> None:
        """As an .npz with the keys METHOD.N. NumPy has no bfloat16, so that is saved as float32."""
        arrays: dict[str, Any] = {
            f"{call.method}.{n}": value.float() if getattr(value, "dtype", None) == torch.bfloat16 else value
            for call in self.calls
            for n, value in enumerate(call.outputs)
            if value is not None
        }
        np.savez(file, **arrays)


def run_methods(file: PteFile, methods: Sequence[str], input_files: Sequence[Path]) -> TrialRun:
    """Calls `methods` in order, or else every method once. `input_files` are the inputs of a single method."""
    if input_files and not methods and (len(file.plans) == 1 or "forward" in file.plans):
        methods = ["forward" if "forward" in file.plans else next(iter(file.plans))]
    if input_files and len(set(methods)) != 1:
        raise EngineError(f"--input is for one method; name one of {', '.join(file.plans)} with --method")
    methods, inputs = list(methods or file.plans), {}
    for method in dict.fromkeys(methods):
        file.require_method(method)
        if input_files:
            inputs[method] = checked_inputs(file, method, _given_inputs(file, method, input_files))
        else:
            inputs[method] = placeholder_inputs(file, method, _enumerated_shapes(file, method))
    program = NativeProgram(file, list(inputs))
    calls = [TrialCall(method, inputs[method], program(method, *inputs[method])) for method in methods]
    return TrialRun(program.coreml, calls, [_PLACEHOLDERS] * (not input_files and any(inputs.values())))


def _enumerated_shapes(file: PteFile, method: str) -> dict[int, list[list[int]]]:
    with reporting_damage(file.name):
        enumerated = any(specs.is_enumerated(delegate.compile_specs) for delegate in file.coreml_delegates(method))
    return PteRunner(file).enumerated(method) if enumerated else {}


def _given_inputs(file: PteFile, method: str, paths: Sequence[Path]) -> list[Any]:
    """The files give the tensors. Any other input has the one value that it was exported with."""
    inputs = placeholder_inputs(file, method, {})
    positions = [n for n, value in enumerate(inputs) if torch.is_tensor(value)]
    if len(paths) != len(positions):
        raise EngineError(f"{method} needs one --input for each of its tensors: {len(positions)}, not {len(paths)}")
    for position, path in zip(positions, paths, strict=True):
        given, narrow = _read_array(path), inputs[position].dtype == torch.bfloat16
        inputs[position] = given.bfloat16() if narrow and given.dtype == torch.float32 else given
    return inputs


def _read_array(path: Path) -> torch.Tensor:
    require_file(path)
    try:
        return torch.from_numpy(np.array(np.lib.format.open_memmap(path, mode="r"), order="C"))
    except Exception as error:
        raise EngineError(f"{path} is not an .npy file of numbers ({first_line(error, 120)})") from None


def _first_values(tensor: torch.Tensor) -> list[Any]:
    return tensor.flatten()[:_SHOWN_VALUES].tolist()


def _summary(value: Any) -> dict[str, Any]:
    if not torch.is_tensor(value):
        return {"value": _for_json(value)}
    first = [_for_json(each) for each in _first_values(value)]
    return {"dtype": dtype_name(value.dtype), "shape": list(value.shape), "first": first}


def _for_json(value: Any) -> Any:
    return (
        str(value) if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)) else value
    )


def _signature(value: Any) -> str:
    return f"{dtype_name(value.dtype)} {list(value.shape)}" if torch.is_tensor(value) else repr(value)


def _preview(value: Any) -> str:
    if not torch.is_tensor(value):
        return ""
    shown = [f"{each:.5g}" if isinstance(each, float | complex) else str(each) for each in _first_values(value)]
    return "  " + ", ".join(shown + ["..."] * (value.numel() > _SHOWN_VALUES))
