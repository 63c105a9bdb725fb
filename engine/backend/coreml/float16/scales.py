"""Scales values by a power of two, which changes neither the results nor their rounding.

Ops such as add and reshape need all operands at one scale, so they join values into a group that shares a scale. The
scale is introduced at a product, preferably by folding it into the weight, and propagates until a norm or a division
cancels it. Every other op gets its operands unscaled.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types

from engine.backend.coreml import internals
from engine.backend.coreml.float16.survey import ScaledValues, kind_of
from engine.graph.op_groups import ops_in_group
from engine.numerics.interpreter.execution import is_compressed

# A scaled weight stays between these, clear of float16's subnormals and of its limit.
_MIN_TYPICAL_WEIGHT, _LARGEST_WEIGHT = 2.0**-10, 2.0**14
_SMALL_CONSTANT = 4096


@dataclass(frozen=True)
class ScaleAlgebra:
    """How each class of ops propagates a scale, read from the op groups in the rule files."""

    # All float operands and the result share one scale.
    preserving: frozenset[str]
    # The first two operands' scales multiply, and a third is added to the result.
    products: frozenset[str]
    quotients: frozenset[str]
    # The first operand's scale cancels, provided that `epsilon` is scaled by its square.
    norms: frozenset[str]

    @classmethod
    def bundled(cls) -> ScaleAlgebra:
        return cls(*(ops_in_group(f"MIL_SCALE_{name}") for name in ("PRESERVING", "PRODUCTS", "QUOTIENTS", "NORMS")))


def is_float(variable: Any) -> bool:
    return not types.is_state(variable.sym_type) and any(map(variable.is_tensor_or_scalar_of, ("fp32", "fp16")))


def _number_like(variable: Any, number: float) -> Any:
    return types.nptype_from_builtin(variable.dtype)(number)


def _float_names(op: Any) -> list[str]:
    """Returns the names of the op's float operands, in the order of its definition."""
    given = [(name, op.inputs.get(name)) for name in op.input_spec.input_types]
    return [n for n, v in given if v is not None and all(map(is_float, v if isinstance(v, list | tuple) else [v]))]


def _variables(op: Any, name: str) -> list[Any]:
    return list(given) if isinstance(given := op.inputs[name], list | tuple) else [given]


def float_operands(op: Any) -> list[Any]:
    return [variable for name in _float_names(op) for variable in _variables(op, name)]


def is_stored(variable: Any) -> bool:
    return variable.val is not None or is_compressed(variable.op)


def folds_into(variable: Any, factor: float, keeps_weights: bool) -> bool:
    """Whether the variable is a constant that can be stored multiplied by the factor."""
    if variable.val is None:
        return False
    array = np.asarray(variable.val)
    if array.size > _SMALL_CONSTANT and (keeps_weights or len(variable.child_ops) > 1):
        return False  # The file would store it twice.
    typical = float(np.linalg.norm(array.ravel())) / math.sqrt(max(array.size, 1))
    largest = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    keeps_digits = factor > 1 or typical * factor >= _MIN_TYPICAL_WEIGHT or array.size == 1
    return keeps_digits and largest * factor <= _LARGEST_WEIGHT


def factors_of(op: Any) -> dict[int, Any]:
    """The operands that a sum of products is proportional to, by their position among its float operands."""
    operands = list(enumerate(float_operands(op)))
    return dict(operands[2:3] if kind_of(op) in ops_in_group("MIL_ATTENTIONS") else operands[:2])


@dataclass(frozen=True)
class InnerScale:
    """A scale of the sums inside one op, which leaves its result as it is."""

    op: Any
    # Which of `factors_of(op)` is multiplied.
    position: int
    scale: float


class ScaleGroups:
    """A union-find over the values that must share one scale."""

    def __init__(self, function: Any, algebra: ScaleAlgebra) -> None:
        self._parent: dict[Any, Any] = {}
        # The ops whose operands and results are in one group. A table lookup starts a group, but is not listed here.
        self.joining: set[Any] = set()
        for op in function.operations:
            computed = [v for v in float_operands(op) if not is_stored(v)]
            if computed and kind_of(op) in algebra.preserving and all(map(is_float, op.outputs)):
                self.joining.add(op)
                # A graph input keeps its scale, and is multiplied for the ops that need it scaled.
                for variable in [*op.outputs[1:], *(v for v in computed if v.op is not None)]:
                    self._parent[self.of(variable)] = self.of(op.outputs[0])

    def of(self, variable: Any) -> Any:
        """Returns the representative of the variable's group."""
        trail = []
        while self._parent.get(variable, variable) is not variable:
            trail.append(variable)
            variable = self._parent[variable]
        self._parent.update(dict.fromkeys(trail, variable))
        return variable


def rescale(
    function: Any, wanted: Mapping[Any, float], algebra: ScaleAlgebra, keeps_weights: bool
) -> tuple[dict[Any, Any], ScaledValues]:
    """Applies the `wanted` scales to computed values. With `keeps_weights`, methods can still share large weights.

    Returns each op that it touches with the value that caused it, and what each changed value now holds.
    """
    groups = ScaleGroups(function, algebra)
    # The smallest scale in a group comes last, and wins.
    causes = {groups.of(variable): variable for variable in sorted(wanted, key=wanted.__getitem__, reverse=True)}
    scaled = {v: causes[groups.of(v)] for op in function.operations for v in op.outputs if groups.of(v) in causes}
    touched = {
        op: scaled[variable]
        for op in function.operations
        for variable in (*op.get_flattened_inputs(), *op.outputs)
        if variable in scaled
    }
    rescaler = _Rescaler(function, algebra, groups, {v: wanted[cause] for v, cause in scaled.items()}, keeps_weights)
    rescaler.run()
    return touched, rescaler.values()


def scale_inside(function: Any, scales: Iterable[InnerScale], algebra: ScaleAlgebra) -> ScaledValues:
    rescaler = _Rescaler(function, algebra, ScaleGroups(function, algebra), {}, keeps_weights=True)
    with internals.editing(function):
        for each in scales:
            with internals.scope_of(each.op), mb.set_before_op(each.op):
                rescaler.scale_inside(each)
    rescaler.restore_outputs()
    return rescaler.values()


class _Rescaler:
    def __init__(
        self,
        function: Any,
        algebra: ScaleAlgebra,
        groups: ScaleGroups,
        value_scales: dict[Any, float],
        keeps_weights: bool,
    ) -> None:
        self._function, self._algebra, self._groups = function, algebra, groups
        self._scales, self._keeps_weights = value_scales, keeps_weights
        # For each new value, the old one that it is a multiple of.
        self._origins: dict[Any, Any] = {}

    def values(self) -> ScaledValues:
        return ScaledValues({v: (self._origins.get(v, v), scale) for v, scale in self._scales.items()})

    def run(self) -> None:
        for op in list(self._function.operations):
            if any(v in self._scales for v in (*op.get_flattened_inputs(), *op.outputs)):
                with internals.building(self._function, like=op), mb.set_before_op(op):
                    self._rebuild(op)
        self.restore_outputs()

    def scale_inside(self, inner: InnerScale) -> None:
        op, positions = inner.op, itertools.count()
        # A product's third operand is its bias.
        scaled = (inner.position, 2) if kind_of(op) in self._algebra.products else (inner.position,)
        changes = self._each(
            op, _float_names(op), lambda v: self._times(v, inner.scale) if next(positions) in scaled else v
        )
        internals.set_operands(op, changes)
        self._scale_after(op, op.outputs[0], inner.scale, 1.0)

    def restore_outputs(self) -> None:
        outputs = []
        for variable in self._function.outputs:
            with internals.building(self._function, like=variable.op):
                outputs.append(self._at(variable, 1.0))
            if outputs[-1] is not variable:
                outputs[-1].name, variable.name = variable.name, f"{variable.name}_scaled"
        self._function.set_outputs(outputs)

    def _scale(self, variable: Any) -> float:
        return self._scales.get(variable, 1.0)

    def _rebuild(self, op: Any) -> None:
        kind, names, wanted = kind_of(op), _float_names(op), self._scale(op.outputs[0])
        result_scale, changes = wanted, dict[str, Any]()
        if op in self._groups.joining:
            changes = self._each(op, names, lambda v: self._at(v, wanted))
        elif kind in self._algebra.products | self._algebra.quotients and len(names) > 1:
            changes, result_scale = self._product(op, names, wanted, divides=kind in self._algebra.quotients)
        elif kind in self._algebra.norms and names and (scale := self._scale(op.inputs[names[0]])) != 1:
            changes, result_scale = {"epsilon": mb.const(val=np.float32(op.epsilon.val * scale**2))}, 1.0
        else:
            changes, result_scale = self._each(op, names, lambda v: self._at(v, 1.0)), 1.0
        internals.set_operands(op, changes)
        for result in op.outputs:
            if (scale := self._scale(result)) != result_scale and is_float(result):
                self._scale_after(op, result, result_scale, scale)

    def _each(self, op: Any, names: list[str], change: Callable[[Any], Any]) -> dict[str, Any]:
        listed = {name: isinstance(op.inputs[name], list | tuple) for name in names}
        return {n: [change(v) for v in op.inputs[n]] if listed[n] else change(op.inputs[n]) for n in names}

    def _product(self, op: Any, names: list[str], wanted: float, divides: bool) -> tuple[dict[str, Any], float]:
        """Returns the operands to replace, and the scale of the result."""
        first, second = (op.inputs[name] for name in names[:2])
        natural = self._scale(first) * self._scale(second) ** (-1 if divides else 1)
        factor, changes = wanted / natural, {}
        factors = names[:1] if divides else names[:2]
        if factor == 1:
            result_scale = wanted
        elif weight := next(
            (n for n in reversed(factors) if folds_into(op.inputs[n], factor, self._keeps_weights)), None
        ):
            changes[weight], result_scale = self._times(op.inputs[weight], factor), wanted
        elif factor < 1:
            # Scale an operand, since the unscaled result would overflow.
            name = next((n for n in factors if not is_stored(op.inputs[n])), factors[0])
            changes[name], result_scale = self._times(op.inputs[name], factor), wanted
        else:
            result_scale = natural
        return changes | self._each(op, names[2:], lambda v: self._at(v, result_scale)), result_scale

    def _at(self, variable: Any, scale: float) -> Any:
        current = self._scale(variable)
        return variable if current == scale else self._times(variable, scale / current)

    def _times(self, variable: Any, factor: float) -> Any:
        if variable.val is not None:
            return mb.const(val=variable.val * _number_like(variable, factor))
        return self._multiple(variable, factor)

    def _multiple(self, variable: Any, factor: float, **place: Any) -> Any:
        made = mb.mul(x=variable, y=_number_like(variable, factor), **place)
        self._scales[made], self._origins[made] = self._scale(variable) * factor, self._origins.get(variable, variable)
        return made

    def _scale_after(self, op: Any, result: Any, result_scale: float, scale: float) -> None:
        self._scales[result] = result_scale
        if not (readers := list(dict.fromkeys(result.child_ops))):
            return  # It is only returned, and the outputs are restored at the end.
        scaled = self._multiple(result, scale / result_scale, before_op=internals.op_after(op))
        for reader in readers:
            names = [name for name in reader.inputs if any(v is result for v in _variables(reader, name))]
            internals.set_operands(reader, self._each(reader, names, lambda v: scaled if v is result else v))
