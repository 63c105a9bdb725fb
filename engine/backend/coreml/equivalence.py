"""Some ops of a MIL function as a function of the values that they read, to compare with another."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from coremltools.converters.mil.mil import types

from engine.backend.coreml import facts as mil
from engine.backend.coreml import internals
from engine.graph.evaluation.known_values import KnownValues
from engine.language.rules.format import Assumptions
from engine.numerics.criterion import Run
from engine.numerics.distributions import Operand
from engine.numerics.equivalence import (
    CannotRun,
    EquivalenceValidator,
    Mismatch,
    Outcome,
    Rewrite,
    Unvalidated,
    combined,
    fingerprint,
)
from engine.numerics.interpreter.execution import Interpreter, NotChecked
from engine.numerics.perturbation import Float16Rounding, Perturbation
from engine.numerics.thresholds import SMALL_CONSTANT_ELEMENTS

# What every dynamic size is taken to be. MIL does not say which of them are equal at run time.
_DYNAMIC_SIZES = (3, 6)
_DTYPES = ("bool", "int8", "uint8", "int16", "int32", "fp16", "fp32")
# The operand that each op on state gives back.
_STATE_OPS = {"read_state": "input", "coreml_update_state": "value"}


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
            raise CannotRun(f"the interpreter cannot run {error}") from error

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
    return Operand(variable.name, _dims(variable, dynamic_size), getattr(torch, mil.dtype_of(variable)))


def _dims(variable: Any, dynamic_size: int) -> list[int]:
    return [int(size) if isinstance(size, int | np.integer) else dynamic_size for size in variable.shape]


def mil_numbers(ops: Iterable[Any]) -> set[float]:
    """The values of the small float constants that these ops read. Integers are mostly axes and sizes."""
    constants = {v for op in ops for v in op.get_flattened_inputs() if v.val is not None and types.is_float(v.dtype)}
    small = (v.val for v in constants if np.size(v.val) <= SMALL_CONSTANT_ELEMENTS)
    return {float(number) for values in small for number in np.ravel(values)}


def rewrite_between(function: Any, old: Sequence[Any], inputs: Sequence[Any], replacement: Run) -> Rewrite:
    """A rewrite of the ops from `inputs` to `old`, without operands."""
    ops, _ = ops_behind(old, lambda op: set(inputs).isdisjoint(op.outputs))
    variables = [*inputs, *(variable for op in ops for variable in op.outputs)]
    sizes = [{size for v in each for size in v.shape if not isinstance(size, int)} for each in (variables, inputs)]
    return Rewrite(
        [],
        interpreted(function, old, inputs),
        replacement,
        dtypes={torch.float16 for variable in variables if variable.is_tensor_or_scalar_of("fp16")},
        elements=max((math.prod(_dims(variable, 1)) for variable in variables), default=0),
        is_sized_by_data=sizes[0] > sizes[1],
    )


def known_values(function: Any, given: Mapping[Any, Any]) -> KnownValues:
    """The results of a function's ops, by op. `given` has its inputs and its state, by variable."""
    interpreter = Interpreter(function, wide=True, keep_constants=False)

    def computed(op: Any) -> list[Any]:
        return [v for v in op.get_flattened_inputs() if v.op is not None and v.op.op_type != "const"]

    def compute(op: Any, results_of: Callable[[Any], Any]) -> Any:
        values = {v: given[v] for v in op.get_flattened_inputs() if v.op is None}
        values |= {v: results_of(v.op)[v.op.outputs.index(v)] for v in computed(op)}
        if op.op_type in _STATE_OPS:
            return [values[op.inputs[_STATE_OPS[op.op_type]]]]
        return interpreter.run_ops([op], values, op.outputs)

    return KnownValues(lambda op: [variable.op for variable in computed(op)], compute)


class MilReplacementValidator:
    """Compares a guard's `replace:` with the op that it replaces.

    Each match is compared on the model's own values, and each distinct one on generated values.
    """

    def __init__(self, precision: str) -> None:
        self._validator = EquivalenceValidator(precision)
        self._known: dict[Any, Outcome] = {}
        self._example: tuple[Mapping[Any, Any], KnownValues] | None = None

    @contextlib.contextmanager
    def on_example(self, function: Any, given: Mapping[Any, Any] | None) -> Iterator[None]:
        """`given` has the function's inputs and state on the model's own call, by variable, if those are known."""
        self._example = None if given is None else (given, known_values(function, given))
        try:
            yield
        finally:
            self._example = None

    def __call__(
        self, function: Any, old: Any, new: Any, matched: Container[Any], earlier: Container[Any], assumes: Assumptions
    ) -> Outcome:
        """`matched` are the ops that the rule matched, and `earlier` all that were there before it built `new`."""
        ops, inputs = ops_behind([old, new], lambda op: op is old.op or op in matched or op not in earlier)
        if unknown := [v for v in inputs if not any(map(v.is_tensor_or_scalar_of, _DTYPES))]:
            return Unvalidated(f"no values of the type of {unknown[0].name} can be generated")
        rewrite = rewrite_between(function, [old], inputs, interpreted(function, [new], inputs))
        rewrite = replace(rewrite, assumes=assumes, constants=mil_numbers(ops))
        variants = [replace(rewrite, operands=operands) for operands in operands_for(inputs)]
        if (key := (_structure(ops, inputs), str(assumes))) not in self._known:
            self._known[key] = self._validator.on_generated(variants)
        if isinstance(self._known[key], Mismatch) or (values := self._example_values(inputs)) is None:
            return self._known[key]
        return combined([self._known[key], self._validator.on_values(variants[0], values, "the example's values")])

    def _example_values(self, variables: Sequence[Any]) -> list[Any] | None:
        if self._example is None:
            return None
        given, known = self._example
        ops = [variable.op for variable in variables if variable.op]
        if (results := known.of(ops)) is None:
            return None
        by_op = dict(zip(ops, results, strict=True))
        return [by_op[v.op][v.op.outputs.index(v)] if v.op else given[v] for v in variables]


def _structure(ops: Sequence[Any], inputs: Sequence[Any]) -> str:
    numbers = {variable: n for n, variable in enumerate([*inputs, *(v for op in ops for v in op.outputs)])}

    def described(variable: Any) -> Any:
        form = mil.dtype_of(variable), [size if isinstance(size, int) else None for size in variable.shape]
        if variable.val is None or isinstance(variable.val, str):
            return numbers.get(variable), form, variable.val
        return form, fingerprint(variable.val)

    return repr([(op.op_type, list(op.inputs), list(map(described, op.get_flattened_inputs()))) for op in ops])
