"""Whether rounding explains how a call's results differ from eager's, and whether there is too much of it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from engine.verification.calls import Call
from engine.verification.eager import Place
from engine.verification.measures import as_rows, distance
from engine.verification.replays import Replays, Values
from engine.verification.tolerance import Difference, Pair, Tolerance, plain_difference

LEAST_DECIBELS = 30
# A draw that ends this near to a result, as a share of its error, has crossed the same threshold.
_LANDS_WITHIN = 0.1
# Tied indices can be far apart, so the draws need not reach as far as the result does.
_INDEX_SLACK = 4
# If this share of a result is far beyond what the first draws explain, the others can be spared.
_HOPELESS, _FIRST_DRAWS = 0.5, 4


class Doubt:
    """One result, and how far exaggerated rounding has moved eager's so far."""

    def __init__(self, pair: Pair) -> None:
        self.pair, self.draws = pair, 0
        self._reach, self._squares = torch.zeros_like(pair.error), torch.zeros_like(pair.error)
        self._landings = torch.zeros_like(pair.error, dtype=torch.uint8)
        self.allowed = pair.negligible

    def add(self, jittered: Any) -> None:
        pair, jittered = self.pair, torch.as_tensor(jittered)
        if jittered.shape != pair.want.shape:
            return
        moved = distance(jittered, pair.want)
        self.draws += 1
        self._reach = torch.maximum(self._reach, moved.nan_to_num(0, 0))
        self._squares += moved.nan_to_num(0, 0).square()
        self._landings += distance(jittered, pair.got) <= _LANDS_WITHIN * pair.error.nan_to_num(0, 0)
        if pair.discrete:
            self.allowed = _INDEX_SLACK * self._reach
        else:
            pooled = pair.scales.pooled(self._squares / self.draws)
            self.allowed = pair.negligible + 1.25 * torch.maximum(self._reach, pooled)

    @property
    def explained(self) -> bool:
        return bool((self.pair.error <= self.allowed).all())

    @property
    def hopeless(self) -> bool:
        if self.pair.error.isinf().any():
            return True
        many = self.pair.error.numel() >= 64 and self.draws >= _FIRST_DRAWS
        return many and float((self.pair.error > 2 * self.allowed).double().mean()) > _HOPELESS

    @property
    def ties(self) -> Tensor:
        """The elements that are on the other side of a threshold or a tie that eager is near."""
        if self.pair.discrete:
            return (self.pair.error > 0) & (self.pair.error <= self.allowed)
        return (self._landings >= 2) & (self.pair.error > self.pair.tolerable)

    @property
    def decibels(self) -> float:
        """Apart from ties, and from the steps of the format that the result is stored in."""
        beyond = (self.pair.error - self.pair.storage).clamp(min=0)
        return self.pair.scales.decibels(beyond.masked_fill(self.ties, 0))


class Judge:
    """Of one call. `coarse_eager` is for a model that itself computes in 16 bits."""

    def __init__(self, call: Call, tolerance: Tolerance, replays: Replays, coarse_eager: bool, quantized: bool) -> None:
        self.call, self.tolerance, self.replays = call, tolerance, replays
        self._judges_precision = tolerance.precision == "fp16" and not coarse_eager and not call.seeded
        self._quantized = quantized
        # Whether each miss is gone when float16 is taken away.
        self.only_float16 = False
        # The misses that were let pass for that reason, since the inputs were ours.
        self.excused: list[Place] = []

    def __call__(self, found: Values) -> dict[Place, Difference]:
        wanted = self.call.wanted.values
        decided = {place: plain_difference(got, wanted[place]) for place, got in found.items()}
        doubts = {p: Doubt(Pair(found[p], wanted[p], self.tolerance)) for p, known in decided.items() if not known}
        self._draw({place: doubt for place, doubt in doubts.items() if self._asks_eager(doubt.pair)})
        differences = {place: known or self._verdict(place, doubts[place]) for place, known in decided.items()}
        missed = [place for place, difference in differences.items() if not difference.passed]
        self.only_float16 = bool(missed) and all(self._right_when_wide(place, doubts.get(place)) for place in missed)
        if self.only_float16 and self.call.seeded:
            self.excused = missed
            differences |= {p: dataclasses.replace(differences[p], passed=True, problem="") for p in missed}
        return differences

    def _asks_eager(self, pair: Pair) -> bool:
        return pair.discrete or (self.call.seeded if self.tolerance.explicit else not self._quantized)

    def _settled(self, doubt: Doubt) -> bool:
        precise = doubt.pair.discrete or not self._judges_precision
        return doubt.explained and (precise or doubt.decibels >= LEAST_DECIBELS)

    def _draw(self, doubts: dict[Place, Doubt]) -> None:
        self._draw_until(self._settled, doubts, self.replays.jittered())
        discrete = {place: doubt for place, doubt in doubts.items() if doubt.pair.discrete}
        self._draw_until(self._settled, discrete, self.replays.jittered(wild=True))

    def _draw_until(self, done: Callable[[Doubt], bool], doubts: dict[Place, Doubt], draws: Iterator[Values]) -> None:
        while doubts := {place: doubt for place, doubt in doubts.items() if not (done(doubt) or doubt.hopeless)}:
            if (values := next(draws, None)) is None:
                return
            for place, doubt in doubts.items():
                doubt.add(values[place])

    def _verdict(self, place: Place, doubt: Doubt) -> Difference:
        pair, allowed = doubt.pair, doubt.allowed
        if pair.discrete:
            return dataclasses.replace(pair.within(allowed), near_ties=int(doubt.ties.sum()))
        if self.tolerance.explicit:
            return pair.within(torch.maximum(pair.asked, allowed) if self.call.seeded else pair.asked)
        if self._quantized:
            # Eager cannot tell what quantized weights explain, so only the size of the error is judged.
            allowed = torch.full_like(pair.error, float(pair.error.nan_to_num(0, 0).max()))
        elif not doubt.explained and self._right_when_wide(place, doubt):
            # The converted ops round more often than eager's do.
            allowed = doubt.allowed + pair.tolerable
        difference = dataclasses.replace(pair.within(allowed), near_ties=int(doubt.ties.sum()))
        least = LEAST_DECIBELS - 10 * self.call.seeded
        if difference.passed and (self._judges_precision or self._quantized) and doubt.decibels < least:
            worst = pair.within(pair.negligible)
            problem = f"{worst.problem}, and the signal is less than {least} dB above the noise"
            return dataclasses.replace(worst, passed=False, problem=problem)
        return difference

    def _right_when_wide(self, place: Place, doubt: Doubt | None) -> bool:
        if self.tolerance.precision != "fp16" or place not in self._wide:
            return False
        got, want = self._wide[place], self.call.wanted.values[place]
        if decided := plain_difference(got, want):
            return decided.passed
        pair = Pair(got, want, self.tolerance)
        if self._quantized and not (pair.discrete or self.tolerance.explicit):
            return Doubt(pair).decibels >= LEAST_DECIBELS
        allowed = doubt.allowed if doubt else pair.negligible
        return bool((pair.error <= (allowed if self._asks_eager(pair) else pair.asked)).all())

    @cached_property
    def _wide(self) -> Values:
        return self.replays.wide(self.call)


def proves_nothing(value: Any) -> bool:
    """NaN equals NaN here, so a result of nothing else would pass whatever computed it."""
    if isinstance(value, Tensor):
        return value.numel() > 0 and bool(as_rows(value).isnan().all())
    return isinstance(value, float) and math.isnan(value)
