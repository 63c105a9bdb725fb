"""Where other chips differ from the one that a prediction is for."""

from __future__ import annotations

from dataclasses import dataclass

from engine.language.rules.chips import CHIPS
from engine.language.rules.devices import Device
from engine.reports.neural_engine.eligibility import Eligibility, Status
from engine.reports.neural_engine.prediction import predict


@dataclass(frozen=True)
class Change:
    method: str
    delegate: int
    name: str
    op: str
    status: Status


@dataclass(frozen=True)
class OtherChips:
    chips: list[str]
    estimated_share: float | None
    # The ops whose status differs on these chips, not counting input and output casts.
    changes: list[Change]


def other_chips(result: Eligibility) -> list[OtherChips]:
    bases = [delegate.basis for delegate in result.delegates if delegate.basis]
    ranges = list({(c.chip, c.os, basis.ios) for basis in bases for op in basis.ops for c in op.claims})
    # Chips to which the same rules apply share one prediction.
    classes: dict[tuple[bool, ...], list[str]] = {}
    for chip in CHIPS:
        classes.setdefault(tuple(Device(chip, result.os).within(*each) for each in ranges), []).append(chip)
    outcomes: dict[tuple[float | None, tuple[Change, ...]], list[str]] = {}
    for chips in classes.values():
        other = predict(result, Device(chips[0], result.os), ranked=False)
        changes = tuple(
            Change(here.method, here.delegate, op.name, op.op, op.status)
            for here, there in zip(result.delegates, other.delegates, strict=True)
            for before, op in zip(here.ops, there.ops, strict=True)
            if op.status != before.status
        )
        if changes or other.estimated_share != result.estimated_share:
            outcomes.setdefault((other.estimated_share, changes), []).extend(chips)
    return [
        OtherChips(sorted(chips, key=CHIPS.index), share, list(changes)) for (share, changes), chips in outcomes.items()
    ]
