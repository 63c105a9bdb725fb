"""Drafts a rule and an example from a call that failed to convert, for a contributor to generalize."""

from __future__ import annotations

from typing import Any

from engine.graph import ops
from engine.graph.facts.nodes import Call, Value
from engine.language.expressions.unknowns import Size
from engine.numerics.dtypes import short_dtype


def draft_rule(call: Call, verdict: str, problem: str) -> dict[str, Any]:
    inputs: dict[str, str] = {}
    tests, arguments = [], []
    for parameter in ops.parameters(call.target_name):
        value = call.lookup(parameter.name)
        if parameter.name in call.written and parameter.keyword not in (
            "device",
            "layout",
            "pin_memory",
            "memory_format",
        ):
            tests += _tests(parameter.name, value)
            arguments.append(f"{parameter.name}={_written(parameter.name, value, inputs)}")
    environment = call.graph.environment
    example = {"call": f"{call.target_name}({', '.join(arguments)})", **inputs}
    return {
        "id": "-".join(call.target_name.split(".")[1].strip("_").split("_")) + "-fails-to-convert",
        "summary": f"{call.target_name} does not convert with these arguments",
        "ops": [call.target_name],
        "when": " and ".join(tests) or "True",
        "verdict": verdict,
        "reason": problem.replace("{", "{{").replace("}", "}}"),
        "evidence": [{"grade": "reproduced", "note": f"Seen on coremltools {environment.coremltools}."}],
        "examples": [example | {"target": f"iOS{environment.ios}", "precision": environment.precision, "fires": True}],
    }


def _tests(name: str, value: Any) -> list[str]:
    if isinstance(value, Value):
        dynamic = [f"not static({name}.shape)"] * any(isinstance(size, Size) for size in value.shape)
        return [f"{name}.dtype == {value.dtype!r}", f"{name}.rank == {value.rank}", *dynamic]
    if isinstance(value, list) and any(isinstance(item, Value | Size) for item in value):
        return [f"len({name}) == {len(value)}"]
    return [] if isinstance(value, Size) else [f"{name} is None" if value is None else f"{name} == {value!r}"]


def _written(name: str, value: Any, inputs: dict[str, str]) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_written(f'{name}{i}', item, inputs) for i, item in enumerate(value))}]"
    if not isinstance(value, Value | Size):
        return repr(value)
    key = f"{name}_" if name in ("call", "fires", "target", "precision") else name
    if isinstance(value, Size):
        inputs[key] = f"f32[{_size(value)}]"
        return f"{key}.shape[0]"
    text = f"{'const ' * value.constant}{short_dtype(value.dtype)}[{','.join(map(_size, value.shape))}]"
    # Integers may be indices, and 0 is always in range.
    known = value.values if value.constant and value.numel <= 16 else None
    inputs[key] = text + (f" = {known}" if isinstance(known, list) else " = 0" * ("int" in value.dtype))
    return key


def _size(size: Any) -> str:
    return f"{max(int(size.example), 2)}.." if isinstance(size, Size) else str(size)
