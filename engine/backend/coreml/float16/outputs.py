"""Lets a delegate's output stay in float32 with the op that makes it.

coremltools casts every float output to float16, which would undo what that op was kept in float32 for.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import coremltools as ct
import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types

from engine.backend.coreml import internals


class OutputCasts:
    """Until `settle`, these casts are declared as float32, so that a run rounds them only if it is asked to."""

    def __init__(self, function: Any, positions: Container[int]) -> None:
        """`positions` are those of the outputs that are wider than float16 in torch."""
        self._function = function
        makers = dict.fromkeys(variable.op for n, variable in enumerate(function.outputs) if n in positions)
        self.ops = [op for op in makers if op and _narrows_an_output(op)]
        for op in self.ops:
            internals.retype(op.outputs[0], types.fp32)

    def settle(self, stays_float32: Callable[[Any], bool]) -> None:
        for op in self.ops:
            if not stays_float32(op):
                internals.retype(op.outputs[0], types.fp16)
                continue
            with internals.building(self._function, like=op):
                internals.set_operands(op, {"dtype": mb.const(val="fp32", before_op=op)})
            for position, variable in enumerate(self._function.outputs):
                if variable.op is op:
                    self._function.output_types[position] = ct.TensorType(dtype=np.float32)
        self.ops = []


def _narrows_an_output(op: Any) -> bool:
    result = op.outputs[0]
    is_cast = op.op_type == "cast" and result.dtype == types.fp16 and op.x.dtype != types.fp16
    return is_cast and result.val is None and not result.child_ops
