"""Quantized activations. Where rounding decides between two steps, either is right, so one run follows the other's.

Without this, each flipped step would flip more in the next layer, until the noise hid any fault. Between two
runs of one MIL function, the same goes for a rare flip of another choice, such as a router's.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor

from engine import torch_internals
from engine.graph import ops
from engine.graph.evaluation.discrete_choices import Choice, mil_choice
from engine.graph.op_groups import ops_in_group
from engine.numerics.statistics import Scales, distance
from engine.numerics.thresholds import MASK_CONSTANT, MIN_SNR_DB, STEP_TIE


class StepRecorder:
    """An interpreter inspector that keeps the codes that each quantize op gives, and the choices of other ops."""

    def __init__(self, quantizers: Container[str]) -> None:
        self._quantizers = quantizers
        self.codes: dict[Any, Tensor] = {}
        self._choices: dict[Any, Choice] = {}

    def __call__(self, op: Any, arguments: Mapping[str, Any], results: list[Tensor]) -> None:
        self.record_codes(op, arguments, results)
        # The flips that reach an integer result are left in it, to be counted there with all that they lead to.
        if (choice := mil_choice(op, arguments, results)) and not _reaches_integer_result(op):
            self._choices[op] = choice

    def record_codes(self, op: Any, arguments: Mapping[str, Any], results: list[Tensor]) -> None:
        if f"mil.{op.op_type}" in self._quantizers:
            self.codes[op] = results[0].to(torch.int16)

    def follow(self, op: Any, arguments: Mapping[str, Any], results: list[Tensor]) -> None:
        """An inspector for another run of the same function. It takes recorded codes that are one step away."""
        if (codes := self.codes.get(op)) is not None and codes.shape == results[0].shape:
            results[0] = torch.where((results[0] - codes).abs() <= 1, codes, results[0])
        if (recorded := self._choices.get(op)) and (own := mil_choice(op, arguments, results)):
            if own.picks.shape != recorded.picks.shape or (picks := own.following(recorded.picks)) is None:
                return
            if own.flips(picks) and _are_close(own.scores, recorded.scores):
                results[:] = own.as_result(picks, results)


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


def _are_close(got: Tensor, want: Tensor) -> bool:
    """Whether two runs' scores differ by no more than float16's rounding should make them."""
    if got.shape != want.shape:
        return False
    got = torch.where((got <= MASK_CONSTANT) & (want <= MASK_CONSTANT), want, got)
    return Scales(want).decibels(distance(got, want)) >= MIN_SNR_DB


def _reaches_integer_result(op: Any) -> bool:
    returned, pending, seen = set(op.enclosing_block.outputs), list(op.outputs), set(op.outputs)
    while pending:
        variable = pending.pop()
        if variable in returned and not any(map(variable.is_tensor_or_scalar_of, ("fp16", "fp32"))):
            return True
        later = {result for user in variable.child_ops for result in user.outputs} - seen
        seen |= later
        pending += later
    return False
