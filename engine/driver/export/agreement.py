"""Compares an export with the published model. `verify` cannot see a fault in the modules that go around the model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from engine.driver.export.tasks.base import Task
from engine.errors import EngineError, LoweringError, first_line
from engine.numerics import thresholds
from engine.numerics.statistics import Scales, distance
from engine.runtime.execution.runner import Runner
from engine.runtime.verification.compression.loss import LossSums
from engine.runtime.verification.compression.weight_origins import match_weights
from engine.runtime.verification.result import CompressionLoss, LayerLoss

# Both sides are float32 and do the same sums, in another order.
SAME_IN_TORCH_DB = 60


@dataclass(frozen=True)
class PublishedResults:
    """Examples that the lowering never sees, and the published model's rows for all of them."""

    examples: list[Any]
    rows: Tensor


def decibels(got: Tensor, want: Tensor) -> float:
    return Scales(want).decibels(distance(got, want)) if got.shape == want.shape else -torch.inf


def check_methods(task: Task) -> None:
    """Runs the methods in torch, so that a family which they do not fit is refused before the slow lowering."""
    example, family = task.longest_example(), type(task.model).__name__
    try:
        want = task.published_result(example)
    except Exception as error:
        raise EngineError(f"{family} fails on an input for {task.name}: {first_line(error)}") from error
    try:
        found = decibels(task.result(task.in_torch, example), want)
    except Exception as error:
        raise LoweringError(f"{family} cannot be called with fixed shapes: {first_line(error)}") from error
    if not want.isfinite().all():
        raise EngineError(f"{family} gives NaN or infinity in torch, so the checkpoint's weights are damaged")
    if found < SAME_IN_TORCH_DB:
        raise LoweringError(
            f"with a fixed cache and padded inputs, {family} differs from the published model even in torch "
            f"({found:.1f} dB). Its attention does not follow the mask and the positions that it is given; a smaller "
            "--context may avoid that"
        )


def fits_in_torch(task: Task, example: Any) -> bool:
    try:
        return decibels(task.result(task.in_torch, example), task.published_result(example)) >= SAME_IN_TORCH_DB
    except Exception:
        return False


def published_results(task: Task) -> PublishedResults:
    examples = task.own_examples()[1:]
    return PublishedResults(examples, torch.cat([task.published_result(example) for example in examples]))


def take_stored_weights(task: Task, programs: Mapping[str, Any], runner: Runner) -> None:
    """Gives the published model the file's compressed weights."""
    stored = match_weights(programs, (each for own in runner.delegates.values() for each in own.values())).values
    for parameter in task.model.parameters():
        if (values := stored.get(parameter.data_ptr())) is not None:
            parameter.data = values.to(parameter.dtype)


def compression_loss(task: Task, got: Tensor, want: Tensor, layers: list[LayerLoss]) -> CompressionLoss | None:
    """Measured as `verify` measures it. `want` has the rows of the float model."""
    sums = LossSums()
    for output, (ours, theirs) in enumerate(zip(task.parts(got), task.parts(want), strict=True)):
        sums.add(output, ours, theirs, task.predicts_tokens)
    return (loss := sums.result()) and replace(loss, layers=layers)


def require_agreement(what: str, got: Tensor, want: Tensor) -> float:
    """Returns the signal-to-noise ratio."""
    if (found := decibels(got, want)) < thresholds.MIN_SNR_DB:
        raise LoweringError(
            f"on inputs that the lowering never saw, {what} has a signal to noise of {found:.1f} dB against the "
            f"published model, and needs {thresholds.MIN_SNR_DB}. Give --samples that are like your inputs, or use "
            "--precision fp32"
        )
    return found
