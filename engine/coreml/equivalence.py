"""Some ops of a MIL function as a function of the values that they read, to compare with another."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from engine.coreml import facts as mil
from engine.coreml import internals
from engine.interpreter.execution import Interpreter, NotChecked
from engine.numerics.distributions import Operand
from engine.numerics.equivalence import CannotRun, EquivalenceCheck, Mismatch, Rewrite
from engine.numerics.perturbation import Float16Rounding, Perturbation
from engine.numerics.refinement import Run
from engine.numerics.thresholds import SMALL_CONSTANT_ELEMENTS

# What every dynamic size is taken to be. MIL does not say which of them are equal at run time.
_DYNAMIC_SIZES = (3, 6)
_DTYPES = ("bool", "int8", "uint8", "int16", "int32", "fp16", "fp32")


def ops_behind(results: Iterable[Any], is_inner: Callable[[Any], bool]) -> tuple[list[Any], list[Any]]:
    """The inner ops that the results come from, in an order to run them in, and the other values that those read."""
    ops: dict[Any, None] = {}
    inputs: dict[Any, None] = {}
    pending = [(variable, False) for variable in results]
    while pending:
        variable, is_ready = pending.pop()
        op = variable.op
        if is_ready:
            ops[op] = None
        elif op is None or not (mil.is_constant(variable) or is_inner(op)):
            inputs[variable] = None
        elif op not in ops and op.op_type != "const":
            pending += [(variable, True), *((source, False) for source in op.get_flattened_inputs())]
    return list(ops), list(inputs)


def interpreted(function: Any, results: Sequence[Any], inputs: Sequence[Any]) -> Run:
    """Computes the results from values for the inputs."""
    given = set(inputs)
    ops, _ = ops_behind(results, lambda op: given.isdisjoint(op.outputs))
    # What coremltools has computed while it built the ops is what it will store, whatever a kernel would give.
    ops, folded = _without_folded(ops)

    def run(values: list[Any], rounding: Perturbation | None) -> list[Any]:
        in_float16 = isinstance(rounding, Float16Rounding)
        interpreter = Interpreter(
            function,
            wide=not in_float16,
            perturbation=None if in_float16 else rounding,
            keep_constants=False,
            float16_ops=_runs_in_float16 if in_float16 else None,
        )
        try:
            return interpreter.run_ops(
                ops, folded | dict(zip(inputs, map(torch.as_tensor, values), strict=True)), results
            )
        except NotChecked as error:
            raise CannotRun from error

    return run


def _runs_in_float16(op: Any) -> bool:
    """Arithmetic on constants does not, since coremltools folds it in float32 before it casts anything."""
    return internals.narrows(op) and any(variable.val is None for variable in op.outputs)


def _without_folded(ops: Sequence[Any]) -> tuple[list[Any], dict[Any, torch.Tensor]]:
    """The ops that are left to run, and the results of those that compute known integers."""
    known = [op for op in ops if all(mil.dtype_of(v) == "int32" and v.val is not None for v in op.outputs)]
    folded = {v: torch.as_tensor(np.array(v.val, dtype=np.int32)) for op in known for v in op.outputs}
    return [op for op in ops if op.outputs[0] not in folded], folded


def operands_for(variables: Sequence[Any]) -> list[list[Operand]]:
    """One list for each choice of the dynamic sizes."""
    choices = [[_operand(variable, size) for variable in variables] for size in _DYNAMIC_SIZES]
    return choices[:1] if choices[0] == choices[1] else choices


def _operand(variable: Any, dynamic_size: int) -> Operand:
    shape = [int(size) if isinstance(size, int | np.integer) else dynamic_size for size in variable.shape]
    return Operand(variable.name, shape, getattr(torch, mil.dtype_of(variable)))


class MilReplacementCheck:
    """Compares a guard's `replace:` with the op that it replaces, once for each distinct match."""

    def __init__(self, precision: str) -> None:
        self._check = EquivalenceCheck(precision)
        self._known: dict[Any, Mismatch | None] = {}

    def __call__(self, function: Any, old: Any, new: Any, matched: Container[Any], earlier: Container[Any]) -> Any:
        """`matched` are the ops that the rule matched, and `earlier` all that were there before it built `new`."""
        ops, inputs = ops_behind([old, new], lambda op: op is old.op or op in matched or op not in earlier)
        if not all(any(map(variable.is_tensor_or_scalar_of, _DTYPES)) for variable in inputs):
            return None
        if (key := _structure(ops, inputs)) not in self._known:
            sides = interpreted(function, [old], inputs), interpreted(function, [new], inputs)
            sizes = (_operand(variable, 1).shape for op in ops for variable in op.outputs)
            elements = max(map(math.prod, sizes), default=0)
            self._known[key] = self._check.mismatch([Rewrite(each, *sides, elements) for each in operands_for(inputs)])
        return self._known[key]


def _structure(ops: Sequence[Any], inputs: Sequence[Any]) -> str:
    numbers = {variable: n for n, variable in enumerate([*inputs, *(v for op in ops for v in op.outputs)])}

    def described(variable: Any) -> Any:
        form = mil.dtype_of(variable), [size if isinstance(size, int) else None for size in variable.shape]
        is_small = variable.val is not None and np.size(variable.val) <= SMALL_CONSTANT_ELEMENTS
        return numbers.get(variable), form, np.asarray(variable.val).tolist() if is_small else None

    return repr([(op.op_type, list(op.inputs), list(map(described, op.get_flattened_inputs()))) for op in ops])
