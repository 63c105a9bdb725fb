"""Reads what a device measured for a model: Core ML's analytics.mil, Xcode's performance report, or a compute plan.

Only the device's chip and OS version are kept. Xcode's report also holds the serial number and the name that the owner
gave the device, which is in the file's name too.
"""

from __future__ import annotations

import contextlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasPath, BaseModel, Field, ValidationError

from engine import limits
from engine.errors import EngineError
from engine.language.rules.devices import Device, parse_chip, parse_os
from engine.reports.neural_engine.compute_plans import COMPUTE_PLAN, ComputePlan, is_compute_plan, read_compute_plan
from engine.reports.neural_engine.eligibility import MeasuredOp
from engine.terminal import plain

ANALYTICS, XCODE = "Core ML's analytics.mil", "Xcode's performance report"
_LONGEST_REFUSAL = 300


@dataclass(frozen=True)
class ReportedOp:
    # The name of its first result, followed by any other names that the report has for the op.
    names: list[str]
    op: str
    measured: MeasuredOp
    # Its first result's sizes, with -1 for a dynamic one, if the report has them.
    shape: list[int] | None = None


@dataclass(frozen=True)
class DeviceReport:
    path: Path
    kind: str
    functions: dict[str, list[ReportedOp]]
    device: Device = field(default_factory=Device)
    # False if the model was loaded with compute units that exclude the Neural Engine.
    had_neural_engine: bool = True


def read_report(given: Path) -> DeviceReport | ComputePlan:
    """`given` is the file, or the .mlperf or .bundle folder that holds it."""
    inside = [given / name for name in ("report.json", "analytics.mil") if (given / name).is_file()]
    path = inside[0] if inside else given
    if not path.is_file():
        problem = "holds no report.json or analytics.mil" if path.is_dir() else "is not a file"
        raise EngineError(f"{given} {problem}" if path.exists() else f"{given}: no such file")
    try:
        if path.stat().st_size > limits.REPORT_BYTES:
            raise EngineError(f"{path}: a report may have {limits.REPORT_BYTES:,} bytes")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise EngineError(f"{path}: not UTF-8 text (byte {error.start}), so neither {ANALYTICS} nor {XCODE}") from None
    except OSError as error:
        raise EngineError(f"{path}: {error.strerror}") from None
    if is_compute_plan(text):
        return read_compute_plan(path, text)
    report = _read_xcode(path, text) if path.suffix.lower() == ".json" else _read_analytics(path, text)
    if not any(report.functions.values()):
        kinds = f"{ANALYTICS}, the report.json of {XCODE}, or {COMPUTE_PLAN}"
        raise EngineError(f"{path} gives no op a device; it must be {kinds}")
    return report


_FUNCTION = re.compile(r"\s*func (\w+)")
_FIRST_RESULT = re.compile(r"(?:^\w+|>) (\w+)(?:,|$)")
_SHAPE = re.compile(r"tensor<\w+, \[((?:\d{1,18}|\?|, )*)\]>")
_OP = re.compile(r"(?:\w+\.)?(\w+)[(<]")
_SUPPORT = re.compile(r"[^(]*\(([^)]*)\)")
_SELECTED = re.compile(r'SelectedBackend = [^"]{0,40}"(\w+)"')
_REFUSAL = re.compile(r'\{"ane", "((?:[^"\\]++|\\.)*+)"')
_NAME = re.compile(r', name = [^"]{0,40}"(\w+)"')
# The compiler wraps the model's inputs and outputs in ops of its own, and adds this suffix to the inner values.
_WRAPPERS, _WRAPPED = ("tensor_buffer_to_tensor", "tensor_to_tensor_buffer"), "_4D454D5F4F5054"


def _read_analytics(path: Path, text: str) -> DeviceReport:
    functions: dict[str, list[ReportedOp]] = {}
    function = "main"
    for number, line in enumerate(text.split("\n"), start=1):
        if opened := _FUNCTION.match(line):
            function = opened[1]
        statement, _, attributes = line.strip().partition("BackendSupport = ")
        results, _, call = statement.partition(" = ")
        if not attributes or "(" in results:  # A write to state has no result that would identify it.
            continue
        name, op = _FIRST_RESULT.search(results), _OP.match(call)
        support, selected = _SUPPORT.match(attributes), _SELECTED.search(attributes)
        if not (name and op and support and selected and attributes.endswith(("];", "{"))):
            raise EngineError(f"{path}:{number}: this op is cut short, or is not written as in {ANALYTICS}")
        if op[1] not in _WRAPPERS and not op[1].startswith("const"):
            names = [name[1].removesuffix(_WRAPPED), *_NAME.findall(attributes)[-1:]]
            measured = MeasuredOp('"ane"' in support[1], _processor(selected[1]), _refusal(attributes))
            functions.setdefault(function, []).append(ReportedOp(names, op[1], measured, _shape(results)))
    if functions and not text.rstrip().endswith("}"):
        raise EngineError(f"{path} is cut short: its program does not end")
    return DeviceReport(path, ANALYTICS, functions)


def _processor(backend: str) -> Literal["ane", "cpu", "gpu"]:
    return "ane" if backend in ("ane", "neuralEngine") else "gpu" if backend in ("mps_graph", "gpu") else "cpu"


def _refusal(attributes: str) -> str | None:
    found = _REFUSAL.search(attributes)
    return plain(re.sub(r'\\(["\\])', r"\1", found[1][:_LONGEST_REFUSAL])) if found else None


def _shape(results: str) -> list[int] | None:
    found = _SHAPE.match(results)
    return [-1 if size == "?" else int(size) for size in re.findall(r"\d{1,18}|\?", found[1])] if found else None


class _Processor(BaseModel):
    deviceType: dict[str, Any] = Field(min_length=1)


class _Usage(BaseModel):
    supported: list[_Processor]
    preferred: _Processor


class _Output(BaseModel):
    name: str


class _Operation(BaseModel):
    operatorName: str
    outputs: list[_Output] = []
    deviceUsage: _Usage | None = None


class _Function(BaseModel):
    operations: Annotated[list[_Operation], Field(validation_alias=AliasPath("block", "operations"))]


class _XcodeReport(BaseModel):
    functions: Annotated[
        dict[str, _Function],
        Field(validation_alias=AliasPath("deviceResults", "modelStructure", "program", "_0", "functions")),
    ]
    product: Any = Field(None, validation_alias=AliasPath("deviceInfo", "modelName"))
    os: Any = Field(None, validation_alias=AliasPath("deviceInfo", "osNameAndVersionWithoutBuildNumber"))
    computeUnit: Any = None


# MLComputeUnits' cpuOnly and cpuAndGPU.
_WITHOUT_NEURAL_ENGINE = (0, 1)


def _read_xcode(path: Path, text: str) -> DeviceReport:
    try:
        report = _XcodeReport.model_validate(json.loads(text))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the file"
        problem = "missing" if first["type"] == "missing" else "not as Xcode writes it"
        raise EngineError(f"{path} is not {XCODE} on an ML program ({place} is {problem})") from None
    except (ValueError, RecursionError) as error:
        raise EngineError(f"{path} is not JSON ({error})") from None
    functions = {
        name: [_reported(op, op.deviceUsage) for op in function.operations if op.deviceUsage and op.outputs]
        for name, function in report.functions.items()
    }
    chip = os = None
    with contextlib.suppress(ValueError):  # A Mac's name does not give its chip.
        chip = parse_chip(report.product)
    with contextlib.suppress(ValueError):
        os = parse_os(report.os)
    return DeviceReport(path, XCODE, functions, Device(chip, os), report.computeUnit not in _WITHOUT_NEURAL_ENGINE)


def _reported(op: _Operation, usage: _Usage) -> ReportedOp:
    supported = any("neuralEngine" in each.deviceType for each in usage.supported)
    measured = MeasuredOp(supported, _processor(next(iter(usage.preferred.deviceType))))
    return ReportedOp([op.outputs[0].name.replace("\n", " ")], op.operatorName.rpartition(".")[2], measured)
