"""Runs a MIL function op by op, rounding every result to the type that the program declares for it."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from coremltools.converters.mil.mil import Block, Function, Operation, Var, types

from engine.language.rules.loader import bundled_group
from engine.numerics.interpreter.kernels import KERNELS
from engine.numerics.interpreter.kernels.registry import Kernel, Unsupported
from engine.numerics.interpreter.kernels.values import StateSlot, TensorList, fits, round_to, widen_constant
from engine.numerics.interpreter.products import SUMMING_KERNELS, Arithmetic
from engine.numerics.perturbation import Float64, Perturbation

__all__ = [
    "ArithmeticOf",
    "Inspector",
    "Interpreter",
    "InvalidProgram",
    "NotChecked",
    "Observer",
    "all_of",
    "decompressed",
    "is_compressed",
    "sums_floats",
]

Observer = Callable[[Operation, list[torch.Tensor]], None]
Inspector = Callable[[Operation, dict[str, Any], list[torch.Tensor]], None]
ArithmeticOf = Callable[[Operation], Arithmetic | None]

_FLOAT16_TINY = 2.0**-24
_SMALL_CONSTANT = 400
# For each compressed weight: the operands that it had, since a pass may replace them, and its results.
_DECOMPRESSED: weakref.WeakKeyDictionary[Operation, tuple[list[Any], list[torch.Tensor]]] = weakref.WeakKeyDictionary()


class InvalidProgram(Exception):
    """The program contradicts its own declarations, or does something that MIL leaves undefined."""

    def __init__(self, op: Operation, reason: str) -> None:
        super().__init__(f"{op.op_type} '{op.name}': {reason}")
        self.op = op


class NotChecked(Exception):
    """The interpreter cannot tell what the program computes. The program may be right or wrong."""

    def __init__(self, op_type: str, reason: str = "no reference kernel") -> None:
        super().__init__(f"{op_type}: {reason}")
        self.op_type = op_type


@dataclass(frozen=True)
class _Step:
    op: Operation
    last_uses: list[Var]


class Interpreter:
    """Executes one MIL function. Floats are stored as float32, and integers as int64."""

    def __init__(
        self,
        function: Function,
        *,
        wide: bool = False,
        perturbation: Perturbation | None = None,
        keep_constants: bool = True,
        float16_ops: Callable[[Operation], bool] | None = None,
    ) -> None:
        """wide: keeps run-time values in float32 instead of rounding them to float16.
        perturbation: perturbs every float constant, input and result, to measure sensitivity to rounding.
        keep_constants: caches the float32 copies of weights between runs, at the cost of their memory.
        float16_ops: selects the ops to run as if they had been cast to float16.
        """
        self._function, self._keeps_float32, self._keeps_constants = function, wide, keep_constants
        self._float16_ops, self._perturbation = float16_ops, perturbation
        # Called with each op, its kernel's arguments, and its results before rounding, which it may replace.
        self.inspector: Inspector | None = None
        # Gives the arithmetic that computes an op's sums of products, or None for the ordinary one.
        self.arithmetic: ArithmeticOf | None = None
        # Kernels for ops that have no reference.
        self.stand_ins: Mapping[str, Kernel] = {}
        self._schedules: dict[Block, list[_Step]] = {}
        self._constants: dict[Var, Any] = {}
        # coremltools works a shape and a dtype out anew on each read, which takes longer than most small ops.
        self._type_of = cache(lambda var: (var.shape, var.dtype))
        self.state: dict[str, torch.Tensor] = {}
        for name, var in function.inputs.items():
            if types.is_state(var.sym_type):
                state_type = var.sym_type.wrapped_type()
                self.state[name] = round_to(torch.zeros(tuple(state_type.get_shape())), state_type.get_primitive())

    def run(self, inputs: Mapping[str, torch.Tensor], observe: Observer | None = None) -> list[torch.Tensor]:
        """The function's outputs, in order. `observe` sees the results of every op but `const`; it must not edit them.

        Raises ValueError if an input is missing or has a shape that the function does not accept.
        """
        with torch.no_grad():
            live = {var: self._input(name, var, inputs) for name, var in self._function.inputs.items()}
            # Copied because an output may be a view of an input, a constant or the state.
            return [_as_tensor(value).clone() for value in self._run_block(self._function, live, observe)]

    def run_ops(self, ops: Sequence[Operation], given: Mapping[Var, Any], results: Sequence[Var]) -> list[torch.Tensor]:
        """Runs some of the function's ops, in order. `given` has what they read from the others, but for constants."""
        with torch.no_grad():
            live = {var: self._stored(value, var) for var, value in given.items()}
            for op in ops:
                self._run_op(op, live, None)
            return [_as_tensor(self._value(var, live)) for var in results]

    def _input(self, name: str, var: Var, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor | StateSlot:
        if types.is_state(var.sym_type):
            return StateSlot(self.state, name)
        if name not in inputs:
            raise ValueError(f"input '{name}' is missing; got {sorted(inputs)}")
        given = inputs[name].detach()
        if not fits(given.shape, var.shape):
            raise ValueError(f"input '{name}' has shape {tuple(given.shape)}, but is declared {var.shape}")
        try:
            return self._stored(given, var)
        except Unsupported as error:
            raise NotChecked("input", str(error)) from error

    def _run_block(self, block: Block, live: dict[Var, Any], observe: Observer | None) -> list[Any]:
        if block not in self._schedules:
            self._schedules[block] = _schedule(block)
        for step in self._schedules[block]:
            self._run_op(step.op, live, observe)
            for var in step.last_uses:
                del live[var]
        return [self._value(var, live) for var in block.outputs]

    def _run_nested(self, block: Block, outer: dict[Var, Any], observe: Observer | None, *values: Any) -> list[Any]:
        return self._run_block(block, outer | dict(zip(block.inputs, values, strict=True)), observe)

    def _run_op(self, op: Operation, live: dict[Var, Any], observe: Observer | None) -> None:
        if _narrows_a_constant(op):
            results = [widen_constant(op.outputs[0])]
        elif not is_compressed(op):
            results = self._compute(op, live, observe)
        elif op.outputs[0] in self._constants:
            results = [self._constants[var] for var in op.outputs]
        else:
            results = [self._as_weight(each, op) for each in decompressed(op)]
            self._constants.update(zip(op.outputs, results, strict=True) if self._keeps_constants else ())
        live.update(zip(op.outputs, results, strict=True))
        if observe is not None:
            observe(op, [_as_tensor(result) for result in results])

    def _as_weight(self, value: torch.Tensor, op: Operation) -> torch.Tensor:
        if not value.is_floating_point():
            return value
        value = _in_float16(value) if self._float16_ops and self._float16_ops(op) else value
        return self._perturbation.weight(value) if self._perturbation else value

    def _compute(self, op: Operation, live: dict[Var, Any], observe: Observer | None) -> list[Any]:
        kernel = KERNELS.get(op.op_type) or self.stand_ins.get(op.op_type)
        if kernel is None:
            raise NotChecked(op.op_type)
        in_float16 = self._float16_ops is not None and self._float16_ops(op)
        read = partial(self._value_in_float16 if in_float16 else self._value, live=live)
        arguments = {
            name: [read(var) for var in given] if isinstance(given, list | tuple) else read(given)
            for name, given in op.inputs.items()
        }
        if op.blocks:
            arguments["blocks"] = [partial(self._run_nested, block, live, observe) for block in op.blocks]
        if kernel.takes("opset"):
            arguments["opset"] = op.opset_version
        if self.arithmetic and sums_floats(op) and (arithmetic := self.arithmetic(op)):
            kernel, arguments["arithmetic"] = SUMMING_KERNELS[op.op_type], arithmetic
        try:
            results = [_in_float16(result) if in_float16 else result for result in kernel(arguments)]
            if len(results) != len(op.outputs):
                raise InvalidProgram(op, f"computes {len(results)} results, but declares {len(op.outputs)}")
            if self.inspector:
                self.inspector(op, arguments, results)
            return [self._as_declared(result, var, op) for result, var in zip(results, op.outputs, strict=True)]
        except Unsupported as error:
            raise NotChecked(op.op_type, str(error)) from error
        except (RuntimeError, ValueError, IndexError, ZeroDivisionError) as error:
            if op.blocks:
                raise  # The nested ops have reported their own faults, so this one is the observer's.
            if isinstance(error, NotImplementedError) or "allocate memory" in str(error):
                raise NotChecked(op.op_type, str(error)) from error  # A limit of torch or of this machine.
            raise InvalidProgram(op, str(error)) from error

    def _value_in_float16(self, var: Var, live: dict[Var, Any]) -> Any:
        value = self._value(var, live)
        if (
            var.val is not None
            and torch.is_tensor(value)
            and value.is_floating_point()
            and value.numel() < _SMALL_CONSTANT
        ):
            # coremltools keeps a small constant, such as an epsilon, from vanishing.
            value = torch.where(value.abs() < _FLOAT16_TINY, value.sign() * _FLOAT16_TINY, value)
        return _in_float16(value)

    def _value(self, var: Var, live: dict[Var, Any]) -> Any:
        if var in live:
            return live[var]
        if var in self._constants:
            return self._constants[var]
        if var.op is None or var.op.op_type != "const":
            raise InvalidProgram(var.op or var.child_ops[0], f"'{var.name}' is read where it is not defined")
        try:
            value = widen_constant(var)
        except Unsupported as error:
            raise NotChecked("const", str(error)) from error
        if self._perturbation:
            value = self._perturbation.weight(value)
        if self._keeps_constants:
            self._constants[var] = value
        return value

    def _as_declared(self, result: Any, var: Var, op: Operation) -> Any:
        if isinstance(result, TensorList | str):
            return result
        if not fits(result.shape, self._type_of(var)[0]):
            raise InvalidProgram(op, f"'{var.name}' has shape {tuple(result.shape)}, but is declared {var.shape}")
        return self._stored(result, var)

    def _stored(self, value: torch.Tensor, var: Var) -> torch.Tensor:
        keeps_float32 = self._keeps_float32 and types.is_float(var.dtype) and var.val is None
        if keeps_float32 and isinstance(self._perturbation, Float64):
            return self._perturbation(value.double())
        value = value.float() if keeps_float32 else round_to(value, self._type_of(var)[1])
        return self._perturbation(value) if self._perturbation else value


def all_of(*inspectors: Inspector | None) -> Inspector:
    def inspect(op: Operation, arguments: dict[str, Any], results: list[torch.Tensor]) -> None:
        for inspector in filter(None, inspectors):
            inspector(op, arguments, results)

    return inspect


def sums_floats(op: Operation) -> bool:
    """Whether the op sums products of floats. The Neural Engine sums those of two quantized operands as integers."""
    if op.op_type not in SUMMING_KERNELS or not types.is_float(op.outputs[0].dtype):
        return False
    factors = [op.inputs[name] for name in list(op.input_spec.input_types)[:2]]
    makers = (getattr(factor, "op", None) for factor in factors)
    return not all(maker and f"mil.{maker.op_type}" in bundled_group("MIL_FROM_INTEGERS") for maker in makers)


def is_compressed(op: Operation | None) -> bool:
    """Whether the op is a compressed weight, which Core ML expands when it loads the model."""
    return op is not None and op.op_type.startswith("constexpr_")


def decompressed(op: Operation) -> list[torch.Tensor]:
    """The results of a compressed weight. Expanding one takes longer than using it, so they are kept with the op."""
    operands = op.get_flattened_inputs()
    known, identity = _DECOMPRESSED.get(op), [(id(variable), variable.name) for variable in operands]
    if known is None or known[0] != identity:
        if op.op_type not in KERNELS:
            raise NotChecked(op.op_type)
        given = {v: decompressed(v.op)[v.op.outputs.index(v)] for v in operands if is_compressed(v.op)}
        given |= {v: widen_constant(v) for v in operands if _narrows_a_constant(v.op)}  # Until a pass folds the cast.
        results = Interpreter(Function({}), keep_constants=False)._compute(op, given, None)
        known = _DECOMPRESSED[op] = identity, results
    return known[1]


def _narrows_a_constant(op: Operation) -> bool:
    """Whether the op casts a constant to float16. coremltools precomputes that, and keeps an epsilon nonzero."""
    narrows = op.op_type == "cast" and (op.x.dtype, op.outputs[0].dtype) == (types.fp32, types.fp16)
    return narrows and op.outputs[0].val is not None


def _in_float16(value: Any) -> Any:
    return value.half().float() if torch.is_tensor(value) and value.is_floating_point() else value


def _as_tensor(value: Any) -> torch.Tensor:
    return value.flattened() if isinstance(value, TensorList) else value


def _schedule(block: Block) -> list[_Step]:
    """Returns the block's ops, each with the values that are dead after it. Constants are read on demand instead."""
    ops = [op for op in block.operations if op.op_type != "const"]
    inputs = block.inputs.values() if isinstance(block, Function) else block.inputs
    owned = {*inputs, *(var for op in ops for var in op.outputs)} - set(block.outputs)
    steps = []
    for op in reversed(ops):
        last_uses = owned.intersection([*_reads(op), *op.outputs])
        owned -= last_uses
        steps.append(_Step(op, list(last_uses)))
    return steps[::-1]


def _reads(op: Operation) -> Iterator[Var]:
    for given in op.inputs.values():
        yield from given if isinstance(given, Sequence) else [given]
    for block in op.blocks:
        yield from block.outputs
        for nested in block.operations:
            yield from _reads(nested)
