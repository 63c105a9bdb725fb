"""Holds large values at a power of two of themselves, which changes no result and no rounding.

Ops such as sums and reshapes need their operands at one scale, so they join values into streams, and a stream has one
scale. It is put in at a product, by preference in its weight, and carried until a norm or a quotient absorbs it.
Anything else is given its operands as they were.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types

from engine.coreml import internals
from engine.rules.rulebook import Rulebook

# A scaled weight stays between these, clear of float16's subnormals and of its limit.
_LEAST_TYPICAL_WEIGHT, _LARGEST_WEIGHT = 2.0**-10, 2.0**14
_SMALL_CONSTANT = 4096


@dataclass(frozen=True)
class ScaleAlgebra:
    """How ops treat a scale, from the groups of the rules."""

    # All float operands and the result share one scale.
    preserving: frozenset[str]
    # The first two operands' scales multiply, and a third is added to the result.
    products: frozenset[str]
    quotients: frozenset[str]
    # The first operand's scale is lost, if `epsilon` is scaled by its square.
    norms: frozenset[str]

    @classmethod
    def of(cls, book: Rulebook) -> ScaleAlgebra:
        return cls(*(book.group(f"MIL_SCALE_{name}") for name in ("PRESERVING", "PRODUCTS", "QUOTIENTS", "NORMS")))


def _is_float(variable: Any) -> bool:
    return not types.is_state(variable.sym_type) and variable.is_tensor_or_scalar_of("fp32")


def _float_operands(op: Any) -> list[str]:
    """In the order of the op's definition."""
    given = [(name, op.inputs.get(name)) for name in op.input_spec.input_types]
    return [n for n, v in given if v is not None and all(map(_is_float, v if isinstance(v, list | tuple) else [v]))]


def _variables(op: Any, name: str) -> list[Any]:
    return list(given) if isinstance(given := op.inputs[name], list | tuple) else [given]


def _is_stored(variable: Any) -> bool:
    return variable.val is not None or (variable.op is not None and variable.op.op_type.startswith("constexpr_"))


class ScaleGroups:
    def __init__(self, function: Any, algebra: ScaleAlgebra) -> None:
        self._leader: dict[Any, Any] = {}
        # The ops whose operands and results are one stream. A lookup in a table starts one, and is not in it.
        self.joining: set[Any] = set()
        for op in function.operations:
            computed = [v for name in _float_operands(op) for v in _variables(op, name) if not _is_stored(v)]
            if computed and f"mil.{op.op_type}" in algebra.preserving and all(map(_is_float, op.outputs)):
                self.joining.add(op)
                # An input stays as it is given, and is scaled for the ops that need it.
                for variable in [*op.outputs[1:], *(v for v in computed if v.op is not None)]:
                    self._leader[self.of(variable)] = self.of(op.outputs[0])

    def of(self, variable: Any) -> Any:
        """One value that stands for the whole stream."""
        trail = []
        while self._leader.get(variable, variable) is not variable:
            trail.append(variable)
            variable = self._leader[variable]
        self._leader.update(dict.fromkeys(trail, variable))
        return variable


def rescale(function: Any, wanted: Mapping[Any, float], algebra: ScaleAlgebra, keeps_weights: bool) -> None:
    """`wanted` has a scale for some computed values. With `keeps_weights`, which methods share, no weight changes."""
    streams, scales = ScaleGroups(function, algebra), dict[Any, float]()
    for variable, scale in wanted.items():
        scales[streams.of(variable)] = min(scale, scales.get(streams.of(variable), 1.0))
    held = {v: scales[streams.of(v)] for op in function.operations for v in op.outputs if streams.of(v) in scales}
    _Rescaler(function, algebra, streams, held, keeps_weights).run()


class _Rescaler:
    def __init__(
        self, function: Any, algebra: ScaleAlgebra, streams: ScaleGroups, held: dict[Any, float], keeps_weights: bool
    ) -> None:
        self._function, self._algebra, self._streams = function, algebra, streams
        self._held, self._keeps_weights = held, keeps_weights

    def run(self) -> None:
        for op in list(self._function.operations):
            if any(v in self._held for v in (*op.get_flattened_inputs(), *op.outputs)):
                with internals.building(self._function, like=op), mb.set_before_op(op):
                    self._rebuild(op)
        outputs = []
        for variable in self._function.outputs:
            with internals.building(self._function, like=variable.op):
                outputs.append(self._at(variable, 1.0))
            if outputs[-1] is not variable:
                outputs[-1].name, variable.name = variable.name, f"{variable.name}_scaled"
        self._function.set_outputs(outputs)

    def _scale(self, variable: Any) -> float:
        return self._held.get(variable, 1.0)

    def _rebuild(self, op: Any) -> None:
        kind, names, wanted = f"mil.{op.op_type}", _float_operands(op), self._scale(op.outputs[0])
        gives, changes = wanted, dict[str, Any]()
        if op in self._streams.joining:
            changes = self._each(op, names, lambda v: self._at(v, wanted))
        elif kind in self._algebra.products | self._algebra.quotients and len(names) > 1:
            changes, gives = self._product(op, names, wanted, divides=kind in self._algebra.quotients)
        elif kind in self._algebra.norms and names and (scale := self._scale(op.inputs[names[0]])) != 1:
            changes, gives = {"epsilon": mb.const(val=np.float32(op.epsilon.val * scale**2))}, 1.0
        else:
            changes, gives = self._each(op, names, lambda v: self._at(v, 1.0)), 1.0
        internals.set_operands(op, changes)
        for result in op.outputs:
            if (scale := self._scale(result)) != gives and _is_float(result):
                self._scale_after(op, result, gives, scale)

    def _each(self, op: Any, names: list[str], change: Callable[[Any], Any]) -> dict[str, Any]:
        listed = {name: isinstance(op.inputs[name], list | tuple) for name in names}
        return {n: [change(v) for v in op.inputs[n]] if listed[n] else change(op.inputs[n]) for n in names}

    def _product(self, op: Any, names: list[str], wanted: float, divides: bool) -> tuple[dict[str, Any], float]:
        """The operands to change, and the scale of the result."""
        first, second = (op.inputs[name] for name in names[:2])
        natural = self._scale(first) * self._scale(second) ** (-1 if divides else 1)
        factor, changes = wanted / natural, {}
        factors = names[:1] if divides else names[:2]
        if factor == 1:
            gives = wanted
        elif weight := next((n for n in reversed(factors) if self._can_scale(op.inputs[n], factor)), None):
            changes[weight], gives = self._times(op.inputs[weight], factor), wanted
        elif factor < 1:
            # Before the op, whose result would overflow.
            name = next((n for n in factors if not _is_stored(op.inputs[n])), factors[0])
            changes[name], gives = self._times(op.inputs[name], factor), wanted
        else:
            gives = natural
        return changes | self._each(op, names[2:], lambda v: self._at(v, gives)), gives

    def _can_scale(self, variable: Any, factor: float) -> bool:
        if variable.val is None:
            return False
        array = np.asarray(variable.val)
        if array.size > _SMALL_CONSTANT and (self._keeps_weights or len(variable.child_ops) > 1):
            return False  # The file would hold it twice.
        typical = float(np.linalg.norm(array.ravel())) / math.sqrt(max(array.size, 1))
        largest = max(float(array.max(initial=0)), -float(array.min(initial=0)))
        return (typical * factor >= _LEAST_TYPICAL_WEIGHT or array.size == 1) and largest * factor <= _LARGEST_WEIGHT

    def _at(self, variable: Any, scale: float) -> Any:
        own = self._scale(variable)
        return variable if own == scale else self._times(variable, scale / own)

    def _times(self, variable: Any, factor: float) -> Any:
        if variable.val is not None:
            return mb.const(val=variable.val * np.float32(factor))
        return mb.mul(x=variable, y=np.float32(factor))

    def _scale_after(self, op: Any, result: Any, gives: float, scale: float) -> None:
        readers = list(dict.fromkeys(result.child_ops))
        scaled = mb.mul(x=result, y=np.float32(scale / gives), before_op=internals.op_after(op))
        for reader in readers:
            names = [name for name in reader.inputs if any(v is result for v in _variables(reader, name))]
            internals.set_operands(reader, self._each(reader, names, lambda v: scaled if v is result else v))
        self._held[result], self._held[scaled] = gives, scale
