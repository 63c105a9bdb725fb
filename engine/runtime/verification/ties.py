"""Makes eager take the lowered program's side at a tie, so that a rare flip neither fails a call nor hides a fault."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from engine.graph import ops
from engine.graph.evaluation.discrete_choices import Choice, mil_choice, torch_choice, torch_choices
from engine.graph.planning.recorder import source_of
from engine.numerics import thresholds
from engine.numerics.perturbation import perturbations
from engine.numerics.statistics import are_few
from engine.numerics.tolerance import ElementErrors, Tolerance, plain_difference
from engine.runtime.verification.calls.eager import PinnedChoices, ValueKey
from engine.runtime.verification.calls.schedule import CallSchedule, MethodCall
from engine.runtime.verification.result import Tie

_COMPARED_SCORES = 256


class LoweredChoices:
    """Records the choices of one call of a lowered program, inside Core ML and outside."""

    def __init__(self) -> None:
        self._choices: list[Choice] = []

    def __bool__(self) -> bool:
        return bool(self._choices)

    def in_coreml(self, op: Any, arguments: Mapping[str, Any], results: list[Tensor]) -> None:
        self._choices += filter(None, [mil_choice(op, arguments, results)])

    def on_cpu(self, op: Any, args: Any, kwargs: Any) -> None:
        if ops.name_of(op) in torch_choices():
            self._choices += filter(None, [torch_choice(op, args, kwargs, op(*args, **kwargs))])

    def counterpart(self, own: Choice) -> Choice | None:
        """Finds the same choice by its scores, since a file does not say which node an op came from."""
        alike = [(_gap(own, theirs), theirs) for theirs in self._choices if _sizes(theirs) == _sizes(own)]
        least = min((gap for gap, _ in alike), default=torch.inf)
        # Several ops may read the same scores.
        nearest = [theirs for gap, theirs in alike if gap == least <= thresholds.SAME_SCORES]
        return min(nearest, key=lambda theirs: own.flips(theirs.picks.reshape(own.picks.shape)), default=None)


@dataclass(frozen=True)
class FollowedCall:
    # With the results that eager has after taking the lowered program's side.
    call: MethodCall
    ties: list[Tie] = field(default_factory=list)
    # How many elements of each result that changed.
    changed: dict[ValueKey, int] = field(default_factory=dict)


def follow_ties(schedule: CallSchedule, call: MethodCall, lowered: LoweredChoices, precision: str) -> FollowedCall:
    """Repeats eager's latest call with the lowered program's choices, where rounding explains them and few differ."""
    unexplained: set[Any] = set()
    while True:
        follower = _Follower(lowered, unexplained)
        try:
            followed = replace(schedule.repeated(call, follower), picks=follower.pins)
        except (RuntimeError, IndexError, ValueError):  # The model fails on these choices, so they are no ties.
            return FollowedCall(schedule.repeated(call))
        if (node := _first_unexplained(schedule, followed, follower, precision)) is None:
            break
        unexplained.add(node)
    changed = dict(_changed_elements(followed, call, Tolerance(precision)))
    if not _are_rare(follower, changed, call):
        return FollowedCall(schedule.repeated(call))
    ties = [
        Tie(call.label, node.name, ops.name_of(node.target), source_of(node)[0], own.flips(picks), own.count)
        for node, (own, picks) in follower.flipped.items()
    ]
    return FollowedCall(followed, ties, changed)


class _Follower:
    def __init__(self, lowered: LoweredChoices, excluded: Container[Any]) -> None:
        self._lowered, self._excluded = lowered, excluded
        # By node: eager's own choice and the picks that it took instead.
        self.flipped: dict[Any, tuple[Choice, Tensor]] = {}
        # By node: the picks that both sides have now. A perturbed run that left them would widen the tolerance.
        self.pins: dict[Any, Tensor] = {}

    def __call__(self, node: Any, args: Any, kwargs: Any, result: Any) -> Any:
        own = None if node in self._excluded else torch_choice(node.target, args, kwargs, result)
        theirs = own and self._lowered.counterpart(own)
        if not own or not theirs or (picks := own.following(theirs.picks)) is None:
            return result
        if not own.is_sorted or bool((picks.flatten() == theirs.picks.flatten()).all()):
            self.pins[node] = picks
        if not own.flips(picks):
            return result
        self.flipped[node] = own, picks
        return own.as_result(picks, result)


def _first_unexplained(schedule: CallSchedule, call: MethodCall, follower: _Follower, precision: str) -> Any:
    """Returns the first node whose flips need more than the perturbed runs move its scores by, or None."""
    pending = dict(follower.flipped)
    margins = {node: own.margins(own.picks, picks) for node, (own, picks) in pending.items()}
    reach = {node: torch.zeros_like(margin) for node, margin in margins.items()}
    for perturbation in perturbations(precision):
        if not pending:
            break
        pinned = PinnedChoices(follower.pins | {node: picks for node, (_, picks) in follower.flipped.items()})
        try:
            schedule.eager.rewound(perturbation)(call.method, call.inputs, choose=pinned)
        except (RuntimeError, IndexError, ValueError):  # A perturbed value may become an index that is out of range.
            continue
        for node, (own, picks) in list(pending.items()):
            if perturbed := pinned.choices.get(node):
                moved = (perturbed.margins(own.picks, picks) - margins[node]).abs().nan_to_num(0, 0)
                reach[node] = torch.maximum(reach[node], thresholds.FLOAT_SLACK * moved)
            if own.is_tie(picks, reach[node]):
                del pending[node]
    return next(iter(pending), None)


def _changed_elements(followed: MethodCall, call: MethodCall, tolerance: Tolerance) -> Iterator[tuple[ValueKey, int]]:
    for key, before in call.wanted.values.items():
        if not plain_difference(after := followed.wanted.values[key], before, tolerance.reference):
            errors = ElementErrors(after, before, tolerance)
            yield key, int((errors.error > errors.tolerable).sum())


def _are_rare(follower: _Follower, changed: Mapping[ValueKey, int], call: MethodCall) -> bool:
    """Flips that are rare at each node may be common in all, or may add up in an integer result."""
    flipped = follower.flipped.values()
    if sum(own.flips(picks) for own, picks in flipped) <= thresholds.FEW_FLIPS:
        return True
    made = follower.pins | {node: picks for node, (_, picks) in follower.flipped.items()}
    counts = [(sum(int((picks != own.picks).sum()) for own, picks in flipped), sum(map(Tensor.numel, made.values())))]
    results = {key: torch.as_tensor(call.wanted.values[key]) for key in changed}
    counts += [(changed[k], r.numel()) for k, r in results.items() if not (r.is_floating_point() or r.is_complex())]
    return all(are_few(count, total, thresholds.TIE_SHARE) for count, total in counts)


def _sizes(choice: Choice) -> tuple[bool, int, int]:
    return choice.axis is None, choice.scores.numel(), choice.picks.numel()


def _gap(own: Choice, theirs: Choice) -> float:
    """How far apart a sample of the scores is, as a share of their size. Masks are left out."""
    step = own.scores.numel() // _COMPARED_SCORES | 1
    first, second = (choice.scores.flatten()[::step].double() for choice in (own, theirs))
    unmasked = (first > thresholds.MASK_CONSTANT) & first.isfinite()
    # The score of a threshold is a difference, which is near zero at a tie.
    size = max(float(first[unmasked].norm()), 1.0 if own.axis is None else 1e-30)
    return float((first - second)[unmasked].nan_to_num(torch.inf).norm()) / size
