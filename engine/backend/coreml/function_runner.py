"""Runs a MIL function that is still being converted, on one fixed set of inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from coremltools.converters.mil.mil import types

from engine.backend.coreml import internals
from engine.graph.inputs.generator import InputGenerator
from engine.numerics.comparison import CachedReruns
from engine.numerics.interpreter.execution import (
    ArithmeticOf,
    Inspector,
    Interpreter,
    InvalidProgram,
    NotChecked,
    Observer,
)
from engine.numerics.interpreter.kernels.random_ops import seeded_draws
from engine.numerics.perturbation import Perturbation

# By position: the outputs, and then the state.
Values = dict[int, torch.Tensor]


@dataclass(frozen=True)
class MilInputs:
    """Inputs and state, stored by position because passes rename them."""

    inputs: list[torch.Tensor]
    state: list[torch.Tensor]
    # Whether random ops give seeded values. Two runs then agree only if the ops keep their order.
    draws: bool = False

    @classmethod
    def of(cls, variables: Mapping[str, Any], given: Mapping[str, torch.Tensor], varied: bool = True) -> MilInputs:
        """`variables` are the function's inputs, under the delegate's names.

        Real values are used where given, to keep indices and masks valid. With `varied`, uniform floats get noise.
        """
        generator, found = InputGenerator(), cls([], [])
        for name, variable in variables.items():
            shape = [size if isinstance(size, int) else 2 for size in variable.shape]
            value = given.get(internals.delegate_input_name(name), torch.zeros(shape))
            value = value.reshape(value.shape or shape)
            if varied and types.is_float(variable.dtype):
                value = generator.varied(value)
            (found.state if types.is_state(variable.sym_type) else found.inputs).append(value)
        return found

    def by_variable(self, function: Any) -> dict[Any, torch.Tensor]:
        """The inputs, without the state."""
        variables = [variable for variable in function.inputs.values() if not types.is_state(variable.sym_type)]
        return dict(zip(variables, self.inputs, strict=True))

    def run(
        self,
        function: Any,
        perturbation: Perturbation | None = None,
        observe: Observer | None = None,
        float16_ops: Callable[[Any], bool] | None = None,
        inspector: Inspector | None = None,
        arithmetic: ArithmeticOf | None = None,
    ) -> Values:
        """Runs the function. Only the ops selected by `float16_ops` round to float16."""
        interpreter = Interpreter(
            function, wide=not float16_ops, perturbation=perturbation, keep_constants=False, float16_ops=float16_ops
        )
        interpreter.inspector, interpreter.stand_ins = inspector, seeded_draws() if self.draws else {}
        interpreter.arithmetic = arithmetic
        state = [perturbation.stored(value.float()) if perturbation else value.float() for value in self.state]
        interpreter.state = dict(zip(interpreter.state, state, strict=True))
        inputs = dict(zip([n for n in function.inputs if n not in interpreter.state], self.inputs, strict=True))
        results = interpreter.run(inputs, observe) + list(interpreter.state.values())
        # Core ML returns a result of rank 0 with one dim, which a late pass gives it.
        return {position: value.reshape(value.shape or (1,)) for position, value in enumerate(results)}

    def reruns(self, function: Any, precision: str, unrounded: Callable[[], Values] = dict) -> CachedReruns:
        """Returns lazy perturbed runs of this function. Each uses the function as it is when that run is made."""

        def run(perturbation: Perturbation) -> Values | None:
            try:
                return self.run(function, perturbation)
            except (InvalidProgram, NotChecked):  # A perturbed value may become an index that is out of range.
                return None

        return CachedReruns(run, precision, unrounded)


def precision_of(function: Any) -> str:
    variables = (variable for op in function.operations for variable in op.outputs)
    return "fp16" if any(v.is_tensor_or_scalar_of("fp16") for v in variables) else "fp32"
