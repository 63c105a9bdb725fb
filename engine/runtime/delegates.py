"""A Core ML delegate as ExecuTorch's runtime calls it, with the MIL interpreter in place of Core ML."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.coreml.packages import SavedFunction
from engine.interpreter.execution import Interpreter

_QUANTIZER_SPEC = "op_linear_quantizer_config"


class EdgeFault(Exception):
    """The runtime is known to fail at this delegate's edge, or to return wrong bytes."""


class EmptyResult(EdgeFault):
    """One that depends on the values of a call."""


@dataclass(frozen=True)
class DeclaredResult:
    """A delegate's result as the program around it expects it. A size has no dtype."""

    name: str
    dtype: torch.dtype | None
    rank: int = 0
    contiguous: bool = True


@dataclass(eq=False)
class SavedDelegate:
    saved: SavedFunction
    compile_specs: Sequence[Any]
    results: list[DeclaredResult]
    # The graph that it was converted from. A file alone does not have it.
    program: Any = None

    @property
    def quantized(self) -> bool:
        """Whether the backend quantized weights that eager holds as floats."""
        asked = any(spec.key == _QUANTIZER_SPEC for spec in self.compile_specs)
        return asked and any(op.op_type.startswith("constexpr_") for op in self.saved.function.operations)

    def faults(self) -> list[str]:
        inputs, outputs, faults = self.saved.inputs, self.saved.outputs, []
        for result in self.results:
            if result.dtype == torch.int8:
                faults.append(f"`{result.name}` is int8, which the runtime cannot return")
            if not result.contiguous:
                faults.append(f"`{result.name}` is declared in another dim order, so the runtime scrambles it")
        if len(set(outputs)) < len(outputs):
            faults.append("one value is returned twice, and the runtime fills only one of the two outputs")
        if len(outputs) > 1 and set(outputs) & set(inputs):
            faults.append("an input is returned beside other outputs, which the runtime does not fill")
        return faults


@dataclass
class DelegateCall:
    delegate: SavedDelegate
    args: list[Any]
    state_before: dict[str, Tensor]

    def interpret(self, function: Any = None, wide: bool = False, observe: Any = None) -> list[Tensor]:
        """The same call again, on the saved function or on another conversion. The state follows the results."""
        saved = self.delegate.saved
        interpreter = Interpreter(function or saved.function, wide=wide, keep_constants=False)
        interpreter.state = dict(zip(interpreter.state, self.state_before.values(), strict=True))
        names = [name for name in function.inputs if name not in interpreter.state] if function else saved.inputs
        results = interpreter.run(_feed(function or saved.function, names, self.args), observe)
        return results + list(interpreter.state.values())


class LoadedDelegate:
    """Each has a state of its own, even if it shares its weights with another method's."""

    def __init__(self, delegate: SavedDelegate, wide: bool) -> None:
        self.delegate = delegate
        self.interpreter = Interpreter(delegate.saved.function, wide=wide, keep_constants=False)

    def __call__(self, args: Sequence[Any], log: list[DelegateCall]) -> list[Tensor]:
        saved, declared = self.delegate.saved, self.delegate.results
        if (len(args), len(declared)) != (len(saved.inputs), len(saved.outputs)):
            raise EdgeFault("the call and the Core ML model differ in their numbers of inputs or outputs")
        args = [torch.as_tensor(argument).clone() for argument in args]
        log.append(DelegateCall(self.delegate, args, dict(self.interpreter.state)))
        for name, argument in zip(saved.inputs, args, strict=True):
            if name in saved.enumerated and list(argument.shape) not in saved.enumerated[name]:
                raise EdgeFault(f"`{name}` is {list(argument.shape)}, and Core ML takes only {saved.enumerated[name]}")
        try:
            results = self.interpreter.run(_feed(saved.function, saved.inputs, args))
        except ValueError as error:
            raise EdgeFault(str(error)) from None
        by_name = {var.name: result for var, result in zip(saved.function.outputs, results, strict=True)}
        return [_as_declared(by_name[name], each) for name, each in zip(saved.outputs, declared, strict=True)]


def _feed(function: Any, names: Sequence[str], args: Sequence[Tensor]) -> dict[str, Tensor]:
    """Core ML has no inputs of rank 0, so those arrive with one element."""
    return {name: t.reshape(t.shape or (1,) * function.inputs[name].rank) for name, t in zip(names, args, strict=True)}


def _as_declared(result: Tensor, declared: DeclaredResult) -> Tensor:
    if declared.dtype is None:
        raise EdgeFault("a size is returned, and the runtime returns only tensors")
    if result.numel() == 0:
        raise EmptyResult(f"`{declared.name}` is empty, and the runtime asserts that each size is at least 1")
    return (result.reshape(()) if declared.rank == 0 and result.numel() == 1 else result).to(declared.dtype)
