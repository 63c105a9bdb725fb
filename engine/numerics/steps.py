"""Quantized activations. Where rounding decides between two steps, either is right, so one run follows the other's.

Without this, each flipped step would flip more in the next layer, until the noise hid any fault.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor

from engine.facts import ops, torch_internals
from engine.numerics.roles import ops_in_group
from engine.numerics.thresholds import STEP_TIE


class StepRecorder:
    """An interpreter inspector that keeps the codes that each quantize op gives."""

    def __init__(self, quantizers: Container[str]) -> None:
        self._quantizers = quantizers
        self.codes: dict[Any, Tensor] = {}

    def __call__(self, op: Any, arguments: Mapping[str, Any], results: list[Tensor]) -> None:
        if f"mil.{op.op_type}" in self._quantizers:
            self.codes[op] = results[0].to(torch.int16)

    def follow(self, op: Any, arguments: Mapping[str, Any], results: list[Tensor]) -> None:
        """An inspector for another run of the same function. It takes recorded codes that are one step away."""
        if (codes := self.codes.get(op)) is not None and codes.shape == results[0].shape:
            results[0] = torch.where((results[0] - codes).abs() <= 1, codes, results[0])


class FollowingSteps(torch.overrides.TorchFunctionMode):
    """Makes eager's quantize ops take the recorded codes wherever the activation is at a tie."""

    def __init__(self, recorder: StepRecorder) -> None:
        super().__init__()
        self._recorded = list(recorder.codes.values())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch_internals.overload_of(func) or ops.name_of(func) not in ops_in_group("ACTIVATION_QUANTIZERS"):
            return result
        activation, own = args[0], result.to(torch.int16)
        # A pass may turn unsigned codes into signed ones, and a file does not say which op a recording is of.
        alike = [codes.reshape(own.shape) for codes in self._recorded if codes.numel() == own.numel() > 0]
        shifted = [codes + 128 * round(float((own - codes).median()) / 128) for codes in alike]
        if not shifted:
            return result
        theirs, margin = (
            min(shifted, key=lambda codes: int((codes - own).abs().sum())),
            STEP_TIE * activation.abs().max(),
        )
        low, high = (func(activation + change, *args[1:], **(kwargs or {})) for change in (-margin, margin))
        return torch.where((low <= theirs) & (theirs <= high), theirs, own).to(result.dtype)
