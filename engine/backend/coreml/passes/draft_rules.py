"""Drafts a guard rule and an example from a faulty pass, for a contributor to generalize."""

from __future__ import annotations

from typing import Any

import numpy as np
from coremltools.converters.mil.mil import types

from engine.backend.coreml.facts import dtype_of
from engine.backend.coreml.passes.validation import PassFault
from engine.language.rules.versions import Environment
from engine.numerics import notation

# A pattern covers the op and its producers, and goes deeper only through ops that the pass removed.
_DEPTH, _MAX_DEPTH = 2, 6


def draft_guard(fault: PassFault, environment: Environment) -> dict[str, Any]:
    short = fault.name.rpartition("::")[2].replace("_", "-")
    head = {
        "id": f"{short}-{'crashes' if fault.crashed else 'changes-values'}",
        "summary": f"{fault.name} {'crashes' if fault.crashed else 'changes values'} on these ops",
        "scope": "mil",
        "before": fault.name,
    }
    tail = {
        "verdict": "repair",
        "reason": fault.problem.replace("{", "{{").replace("}", "}}"),
        "evidence": [{"grade": "reproduced", "note": f"Seen on coremltools {environment.coremltools}."}],
    }
    if fault.op not in fault.structure:
        return head | tail  # Without a pattern, the pass is skipped for every program.
    writer = _Writer(fault)
    pattern, call = writer.op(fault.op, _DEPTH)
    example = notation.write_example(call, writer.inputs, environment.ios, environment.precision)
    when = {"when": " and ".join(writer.tests)} if writer.tests else {}
    return head | {"match": pattern} | when | tail | {"examples": [example]}


class _Writer:
    def __init__(self, fault: PassFault) -> None:
        self._structure = fault.structure
        self._names: dict[Any, str] = {}
        self.inputs: dict[str, str] = {}
        self.tests: list[str] = []

    def op(self, op: Any, depth: int) -> tuple[str, str]:
        """Returns the op written as a `match` pattern and as an example call."""
        parts = {name: self._argument(given, depth) for name, given in self._structure[op].items() if name[0] != "_"}
        pattern = {name: part[0] for name, part in parts.items() if part[0] != "_"}
        call = {name: part[1] for name, part in parts.items()}
        return notation.write_call(f"mil.{op.op_type}", pattern), notation.write_call(f"mil.{op.op_type}", call)

    def _argument(self, given: Any, depth: int) -> tuple[str, str]:
        if isinstance(given, list | tuple):
            patterns, calls = zip(*(self._argument(item, depth) for item in given), strict=True)
            return notation.write_list(patterns), notation.write_list(calls)
        data = given.val
        if isinstance(data, str):
            return repr(data), repr(data)
        if _is_listed(data) and not types.is_float(given.dtype) and given.rank < 2:
            return "_", repr(np.asarray(data).tolist())  # An attribute, such as an axis.
        was_fused = given.op and given.op.enclosing_block is None and depth > _DEPTH - _MAX_DEPTH
        if data is None and (depth > 1 or was_fused) and given.op in self._structure and _is_plain(given.op):
            return self.op(given.op, depth - 1)
        if given not in self._names:
            name = self._names[given] = f"t{len(self._names)}"
            self.inputs[name] = _written(given)
            self.tests += [f"{'not ' * (data is None)}{name}.known", f"{name}.rank == {given.rank}"]
        return self._names[given], self._names[given]


def _is_plain(op: Any) -> bool:
    """Whether an example can call it."""
    reads_state = any(types.is_state(variable.sym_type) for variable in op.get_flattened_inputs())
    return len(op.outputs) == 1 and not op.blocks and not reads_state and not op.op_type.startswith("const")


def _is_listed(data: Any) -> bool:
    return data is not None and np.size(data) <= notation.DRAFTED_VALUES


def _written(variable: Any) -> str:
    shape = [size if isinstance(size, int | np.integer) else notation.write_range(2) for size in variable.shape]
    values = np.ravel(variable.val).tolist() if _is_listed(variable.val) else []
    return notation.write_drafted_input(dtype_of(variable), shape, variable.val is not None, values)
