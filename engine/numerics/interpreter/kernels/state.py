"""Reading and replacing the tensors that persist between runs."""

from torch import Tensor

from engine.numerics.interpreter.kernels.registry import kernel
from engine.numerics.interpreter.kernels.values import StateSlot


@kernel
def read_state(input: StateSlot) -> Tensor:
    return input.store[input.name]


@kernel
def coreml_update_state(state: StateSlot, value: Tensor) -> Tensor:
    # Copied because the value may be one of the caller's inputs, which the caller is free to edit afterwards.
    state.store[state.name] = value.clone()
    return value
