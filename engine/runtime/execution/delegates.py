"""A Core ML delegate as ExecuTorch's runtime calls it, with the MIL interpreter in place of Core ML."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.backend.coreml.packages import SavedFunction
from engine.backend.coreml.specs import QUANTIZER_KEY
from engine.numerics.dtypes import dtype_name
from engine.numerics.interpreter.execution import ArithmeticOf, Interpreter, is_compressed
from engine.numerics.perturbation import Perturbation

# The dtypes that the real delegate can pass to Core ML and back.
_EDGE_DTYPES = (torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.half, torch.float, torch.double)


class EdgeFault(Exception):
    """The runtime is known to reject a delegate's inputs or outputs, or to return wrong bytes for them."""


class EmptyResult(EdgeFault):
    """An output has no elements. Unlike other edge faults, this may depend on the input values."""


@dataclass(frozen=True)
class DeclaredResult:
    """A delegate's result as the program around it expects it. The dtype is None for a size, which is no tensor."""

    name: str
    dtype: torch.dtype | None
    rank: int = 0
    contiguous: bool = True


@dataclass(eq=False)
class SavedDelegate:
    saved: SavedFunction
    compile_specs: Sequence[Any]
    results: list[DeclaredResult]
    # The graph that it was converted from. None when only the file is available.
    program: Any = None

    @property
    def quantized(self) -> bool:
        """Whether the backend quantized weights that eager holds as floats."""
        asked = any(spec.key == QUANTIZER_KEY for spec in self.compile_specs)
        return asked and any(map(is_compressed, self.saved.function.operations))

    def faults(self) -> list[str]:
        """What goes wrong on the real delegate in every call, whatever the inputs are."""
        inputs, outputs, faults = self.saved.inputs, self.saved.outputs, []
        for result in self.results:
            if result.dtype and result.dtype not in _EDGE_DTYPES:
                faults.append(f"`{result.name}` is {dtype_name(result.dtype)}, which the runtime cannot return")
            if not result.contiguous:
                faults.append(f"`{result.name}` is declared in another dim order, so the runtime scrambles it")
        if len(set(outputs)) < len(outputs):
            faults.append("one value is returned twice, and the runtime fills only one of the two outputs")
        if len(outputs) > 1 and set(outputs) & set(inputs):
            faults.append("an input is returned beside other outputs, which the runtime does not fill")
        return faults

    def require_no_faults(self) -> None:
        if faults := self.faults():
            raise EdgeFault(faults[0])

    def as_declared(self, results: Sequence[Tensor]) -> list[Tensor]:
        """The MIL function's results in the order, the dtypes and the ranks that the program expects."""
        by_name = {var.name: result for var, result in zip(self.saved.function.outputs, results, strict=False)}
        return [_as_declared(by_name[name], each) for name, each in zip(self.saved.outputs, self.results, strict=True)]


@dataclass
class DelegateCall:
    """One call of a delegate, with all that is needed to repeat it."""

    delegate: SavedDelegate
    args: list[Any]
    state_before: dict[str, Tensor]

    def interpret(
        self,
        function: Any = None,
        wide: bool = False,
        observe: Any = None,
        perturbation: Perturbation | None = None,
        arithmetic: ArithmeticOf | None = None,
    ) -> list[Tensor]:
        """Repeats the call, on the saved function or on another conversion. Returns the results and then the state."""
        saved = self.delegate.saved
        interpreter = Interpreter(
            function or saved.function, wide=wide, perturbation=perturbation, keep_constants=False
        )
        interpreter.arithmetic = arithmetic
        interpreter.state = dict(zip(interpreter.state, self.state_before.values(), strict=True))
        names = [name for name in function.inputs if name not in interpreter.state] if function else saved.inputs
        results = interpreter.run(_feed(function or saved.function, names, self.args), observe)
        return results + list(interpreter.state.values())


class LoadedDelegate:
    """A delegate with its Core ML state. The state is its own, even if it shares its weights with another method."""

    def __init__(self, delegate: SavedDelegate, wide: bool = False, keep_constants: bool = False) -> None:
        self.delegate = delegate
        self.interpreter = Interpreter(delegate.saved.function, wide=wide, keep_constants=keep_constants)

    def __call__(self, args: Sequence[Any], log: list[DelegateCall]) -> list[Tensor]:
        """Appends the call to `log`. Raises EdgeFault for arguments that the real delegate rejects."""
        saved, declared = self.delegate.saved, self.delegate.results
        if (len(args), len(declared)) != (len(saved.inputs), len(saved.outputs)):
            raise EdgeFault("the call and the Core ML model differ in their numbers of inputs or outputs")
        for name, argument in zip(saved.inputs, args, strict=True):
            if problem := _input_problem(saved, name, argument):
                raise EdgeFault(f"`{name}` {problem}")
        args = [argument.clone() for argument in args]
        log.append(DelegateCall(self.delegate, args, dict(self.interpreter.state)))
        try:
            results = self.interpreter.run(_feed(saved.function, saved.inputs, args))
        except ValueError as error:
            raise EdgeFault(str(error)) from None
        return self.delegate.as_declared(results)


def _input_problem(saved: SavedFunction, name: str, argument: Any) -> str | None:
    if not isinstance(argument, Tensor):
        return "is a number, and the runtime passes only tensors to Core ML"
    if argument.dtype not in _EDGE_DTYPES:
        return f"is {dtype_name(argument.dtype)}, which the runtime cannot pass to Core ML"
    shape = list(argument.shape)
    if name in saved.enumerated and shape not in saved.enumerated[name]:
        return f"is {shape}, and Core ML takes only {saved.enumerated[name]}"
    for dim, (size, (low, high)) in enumerate(zip(shape, saved.ranges.get(name, ()), strict=False)):
        if size < low or 0 <= high < size:
            allowed = f"{low} or more" if high < 0 else str(low) if low == high else f"{low} to {high}"
            return f"is {shape}, and Core ML takes a size of {allowed} in dim {dim}"
    return None


def _feed(function: Any, names: Sequence[str], args: Sequence[Tensor]) -> dict[str, Tensor]:
    """Core ML has no inputs of rank 0, so those arrive with one element."""
    return {name: t.reshape(t.shape or (1,) * function.inputs[name].rank) for name, t in zip(names, args, strict=True)}


def _as_declared(result: Tensor, declared: DeclaredResult) -> Tensor:
    if declared.dtype is None:
        raise EdgeFault("a size is returned, and the runtime returns only tensors")
    if result.numel() == 0:
        raise EmptyResult(f"`{declared.name}` is empty, and the runtime asserts that each size is at least 1")
    return (result.reshape(()) if declared.rank == 0 and result.numel() == 1 else result).to(declared.dtype)
