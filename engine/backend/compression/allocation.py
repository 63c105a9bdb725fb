"""Divides a budget of bytes among weights, so that the sum of their losses is least."""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from engine.language.rules.weight_formats import WeightFormat

Key = TypeVar("Key", bound=Hashable)

# Formats that leave the Neural Engine are used only if the loss without them is over this many times as large: 1 dB.
_WORTH_LEAVING = 1.26


@dataclass(frozen=True)
class Option:
    format: WeightFormat
    bytes: int
    loss: float


def allocate(options: Mapping[Key, Sequence[Option]], budget: float) -> dict[Key, Option]:
    """Returns the smallest options if even those exceed the budget.

    One op that leaves the Neural Engine interrupts all the others, so that choice is made for the whole model.
    """
    staying = {key: [each for each in own if each.format.suits_neural_engine] or own for key, own in options.items()}
    preferred, free = _best_within(staying, budget), _best_within(options, budget)
    preferred_loss, free_loss = (sum(option.loss for option in each.values()) for each in (preferred, free))
    return free if preferred_loss > _WORTH_LEAVING * free_loss else preferred


def _best_within(options: Mapping[Key, Sequence[Option]], budget: float) -> dict[Key, Option]:
    """Starts from the smallest options, and takes the step that saves the most loss for a byte, while one fits."""
    keys = list(options)
    chosen = [min(options[key], key=lambda option: (option.bytes, option.loss)) for key in keys]
    left = budget - sum(option.bytes for option in chosen)
    steps: list[tuple[float, int, Option]] = []

    def offer_next_step(number: int) -> None:
        now = chosen[number]
        better = [o for o in options[keys[number]] if o.loss <= now.loss and 0 < o.bytes - now.bytes <= left]
        costs = [((option.loss - now.loss) / (option.bytes - now.bytes), number, option) for option in better]
        if costs:
            heapq.heappush(steps, min(costs, key=lambda step: step[0]))

    for number in range(len(keys)):
        offer_next_step(number)
    while steps:
        _, number, option = heapq.heappop(steps)
        if (added := option.bytes - chosen[number].bytes) <= left:
            chosen[number], left = option, left - added
        offer_next_step(number)
    return dict(zip(keys, chosen, strict=True))
