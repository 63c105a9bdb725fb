"""Turns the ops that a model itself computes in float16 into float32 ops, so that they can be repaired like any others.

The cast to float16 then narrows again all that is not kept. Inputs, outputs and state keep their dtypes.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types

from engine.backend.coreml import internals
from engine.numerics.interpreter.execution import is_compressed


def is_float16(variable: Any) -> bool:
    return not types.is_state(variable.sym_type) and variable.is_tensor_or_scalar_of("fp16")


def can_be_widened(op: Any) -> bool:
    """Whether the op computes in float16, and could in float32."""
    return not _keeps_dtypes(op) and any(map(is_float16, (*op.get_flattened_inputs(), *op.outputs)))


def widen(function: Any) -> None:
    ops, outputs = list(function.operations), list(function.outputs)
    widened = {op for op in ops if can_be_widened(op)}
    results = {result for op in widened for result in op.outputs if is_float16(result)}
    # The float32 form of a value, where that is another variable. A weight that several ops read is still stored once.
    copies: dict[Any, Any] = {}

    def wide(variable: Any) -> Any:
        if variable not in copies and is_float16(variable):
            is_known = variable.val is not None
            copies[variable] = mb.const(val=np.float32(variable.val)) if is_known else mb.cast(x=variable, dtype="fp32")
        return copies.get(variable, variable)

    def narrow(variable: Any) -> Any:
        """Returns the value in the dtype that it had."""
        if variable in results:
            return mb.cast(x=wide(variable), dtype="fp16")
        return variable if is_float16(variable) else wide(variable)

    idle = []
    with internals.editing(function):
        for op in ops:
            change = wide if op in widened else narrow
            with internals.scope_of(op), mb.set_before_op(op):
                operands = {
                    name: list(map(change, given)) if isinstance(given, list | tuple) else change(given)
                    for name, given in op.inputs.items()
                }
                if op.op_type == "cast" and op.outputs[0] in results:
                    operands["dtype"] = mb.const(val="fp32")
            internals.set_operands(op, operands)
            for result in results.intersection(op.outputs):
                internals.retype(result, types.fp32)
            # A cast that now changes nothing would stop a scale.
            if (
                op in widened
                and op.op_type == "cast"
                and op.x.dtype == op.outputs[0].dtype
                and op.outputs[0] not in outputs
            ):
                copies[op.outputs[0]] = op.x
                idle.append(op)
    function.remove_ops(idle)
    for position, variable in enumerate(outputs):
        if variable in results:
            with internals.building(function, like=variable.op):
                outputs[position] = narrow(variable)
            outputs[position].name, variable.name = variable.name, f"{variable.name}_float32"
    function.set_outputs(outputs)


def _keeps_dtypes(op: Any) -> bool:
    """Stored values and state have a fixed dtype, and so has all that a branch or a loop takes or gives."""
    is_stored = is_compressed(op) or any(result.val is not None for result in op.outputs)
    has_state = any(types.is_state(variable.sym_type) for variable in op.get_flattened_inputs())
    is_read_inside = any(
        reader.enclosing_block is not op.enclosing_block for result in op.outputs for reader in result.child_ops
    ) or any(block is not op.enclosing_block for result in op.outputs for block in result.consuming_blocks)
    return is_stored or has_state or is_read_inside or bool(op.blocks)
