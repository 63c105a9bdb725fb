"""Measures what compression costs against the float model, and estimates each layer's share of that."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from engine.backend.compression.calibration import Calibration
from engine.backend.executorch.samples import Sample
from engine.errors import EngineError, first_line
from engine.graph.inputs.input_roles import predicts_tokens
from engine.graph.program import returned_nodes
from engine.numerics.thresholds import MASK_CONSTANT
from engine.runtime.execution.runner import Runner
from engine.runtime.verification.calls.eager import Eager
from engine.runtime.verification.calls.reference import Reference
from engine.runtime.verification.calls.schedule import MethodCall
from engine.runtime.verification.compression.weight_origins import MatchedWeights
from engine.runtime.verification.reruns import Values
from engine.runtime.verification.result import CompressionLoss, LayerLoss

# The layers' shares need a backward pass for each call, so they are estimated on at most this many.
_MOST_CALLS_FOR_LAYERS = 8


class LossSums:
    """Adds up the differences between a compressed model's results and the float model's."""

    def __init__(self) -> None:
        # For each output: the sums of the squares of the float results, and of the errors.
        self._energies: dict[Hashable, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
        # For each token of a language model: the KL divergence, and whether the likeliest token is the same.
        self._tokens: list[Tensor] = []

    def add(self, output: Hashable, got: Tensor, want: Tensor, are_token_logits: bool) -> None:
        got, want, counts = got.float(), want.float(), want.isfinite() & (want > MASK_CONSTANT)
        if are_token_logits:
            ours, theirs = got.log_softmax(-1), want.log_softmax(-1)
            divergence = torch.where(counts, theirs.exp() * (theirs - ours), 0).sum(-1)
            self._tokens.append(torch.stack([divergence, got.argmax(-1) == want.argmax(-1)], -1).reshape(-1, 2))
            # An offset that all logits of a token share is no signal, and its error no loss.
            got, want = (each - torch.where(counts, each, 0).mean(-1, True) for each in (got, want))
        parts = (torch.where(counts, each, 0).double().square().sum() for each in (want, got - want))
        self._energies[output] += torch.stack(list(parts))

    def result(self) -> CompressionLoss | None:
        """It names no layers."""
        if not (ratios := [float(signal / noise) for signal, noise in self._energies.values() if signal > 0]):
            return None
        worst = min(0.0 if math.isnan(ratio) else ratio for ratio in ratios)
        snr_db = 10 * math.log10(min(max(worst, 1e-30), 1e30))
        divergence, top1 = torch.cat(self._tokens).mean(0).nan_to_num().tolist() if self._tokens else (None, None)
        return CompressionLoss(snr_db, divergence, top1, [])


class LossMeter:
    def __init__(self, programs: Mapping[str, Any], runner: Runner, matched: MatchedWeights) -> None:
        """`programs` are the float model's, and `matched` has their weights as the file stores them."""
        self._programs, self._matched, self._eager = programs, matched, Eager(Reference(programs, runner))
        self._calls: list[Sample] = []
        self._sums = LossSums()

    def add(self, call: MethodCall, found: Values) -> None:
        program = self._programs[call.method]
        try:
            wanted = self._eager(call.method, call.inputs).values
        except Exception as error:
            raise EngineError(f"the original model fails on {call.label}: {first_line(error)}") from None
        self._calls.append(Sample(call.method, call.inputs))
        for place, want in wanted.items():
            if place.kind != "output" or not torch.is_tensor(want) or not want.is_floating_point() or not want.numel():
                continue
            if getattr(found.get(place), "shape", None) != want.shape:
                raise EngineError(f"output {place.key} of the original model is unlike the lowered model's")
            are_token_logits = predicts_tokens(program, returned_nodes(program)[place.key])
            self._sums.add((call.method, place.key), found[place], want, are_token_logits)

    def result(self) -> CompressionLoss | None:
        return (loss := self._sums.result()) and dataclasses.replace(loss, layers=self._layers())

    def _layers(self) -> list[LayerLoss]:
        losses: dict[str, float] = defaultdict(float)
        calibration = Calibration(self._programs, self._calls[:_MOST_CALLS_FOR_LAYERS], measures=True)
        for weight, sensitivity in calibration.weights.items():
            if (stored := self._matched.values.get(weight.tensor.data_ptr())) is not None and sensitivity.is_known:
                losses[weight.module] += max(sensitivity.loss(weight.as_matrix(stored) - weight.as_matrix()), 0)
        total = sum(losses.values())
        ranked = sorted(losses.items(), key=lambda item: -item[1]) if 0 < total < math.inf else []
        return [LayerLoss(module, loss / total) for module, loss in ranked]
