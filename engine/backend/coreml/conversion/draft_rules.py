"""Drafts a rule and an example from a call that failed to convert, for a contributor to generalize."""

from __future__ import annotations

from typing import Any

from engine.graph import ops
from engine.graph.facts.nodes import Call, Value
from engine.language.expressions.unknowns import Size
from engine.language.rules.format import Example
from engine.numerics import notation

_NOT_WRITTEN = ("device", "layout", "pin_memory", "memory_format")


def draft_rule(call: Call, verdict: str, problem: str) -> dict[str, Any]:
    inputs: dict[str, str] = {}
    tests, arguments = [], {}
    for parameter in ops.parameters(call.target_name):
        value = call.lookup(parameter.name)
        if parameter.name in call.written and parameter.keyword not in _NOT_WRITTEN:
            tests += _tests(parameter.name, value)
            arguments[parameter.name] = _written(parameter.name, value, inputs)
    environment = call.graph.environment
    written = notation.write_call(call.target_name, arguments)
    example = notation.write_example(written, inputs, environment.ios, environment.precision)
    return {
        "id": "-".join(call.target_name.split(".")[1].strip("_").split("_")) + "-fails-to-convert",
        "summary": f"{call.target_name} does not convert with these arguments",
        "ops": [call.target_name],
        "when": " and ".join(tests) or "True",
        "verdict": verdict,
        "reason": problem.replace("{", "{{").replace("}", "}}"),
        "evidence": [{"grade": "reproduced", "note": f"Seen on coremltools {environment.coremltools}."}],
        "examples": [example | {"fires": True}],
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
        return notation.write_list(_written(f"{name}{i}", item, inputs) for i, item in enumerate(value))
    if not isinstance(value, Value | Size):
        return repr(value)
    key = f"{name}_" if name in Example.model_fields else name
    if isinstance(value, Size):
        inputs[key] = notation.write_input("float32", [_size(value)])
        return f"{key}.shape[0]"
    known = value.values if value.constant and value.numel <= notation.DRAFTED_VALUES else None
    listed = known if isinstance(known, list) else []
    inputs[key] = notation.write_drafted_input(value.dtype, map(_size, value.shape), value.constant, listed)
    return key


def _size(size: Any) -> Any:
    return notation.write_range(max(int(size.example), 2)) if isinstance(size, Size) else size
