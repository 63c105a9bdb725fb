"""Discrete choices that ops make from floats, such as a router's top-k. rules/analyses/choices.yaml lists the ops.

Near a tie, rounding decides such a choice, and all that follows it differs. So one run takes the other's choice where
few differ, and the rest of the two runs can be compared as closely as if there had been no tie.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.graph import ops
from engine.graph.op_groups import ops_in_group
from engine.numerics.statistics import are_few
from engine.numerics.thresholds import FEW_FLIPS, TIE_SHARE


@dataclass(frozen=True)
class Choice:
    """One call of such an op. Positions are picked along the last axis of both tensors."""

    scores: Tensor
    picks: Tensor
    # The op's own axis. None for an op that compares each element with a threshold.
    axis: int | None = None
    # Whether the picks come in the order of their scores, and whether equal scores come in a specified order.
    is_sorted: bool = True
    is_stable: bool = True
    # For a threshold: the picks if the scores were larger by a given amount.
    shifted: Callable[[Tensor], Tensor] | None = None

    def flips(self, picks: Tensor) -> int:
        """How many rows, or for a threshold how many elements, `picks` decides otherwise."""
        differing = picks != self.picks
        return int((differing if self.axis is None else differing.any(-1)).sum())

    @property
    def count(self) -> int:
        return self.picks.numel() // (1 if self.axis is None else self.picks.shape[-1])

    def following(self, theirs: Tensor) -> Tensor | None:
        """Returns another run's picks if few differ, or else None.

        If it is only their order that differs often, the result has their members in this run's order.
        """
        theirs = theirs.reshape(self.picks.shape).to(self.picks.dtype)
        if self.axis is not None and not _are_positions(theirs, self.scores.shape[-1]):
            return None
        if self.is_sorted and self._is_rare(theirs):
            return theirs
        if self.axis is None:
            return None
        members = self.picks.clone(memory_format=torch.contiguous_format)
        members[self._lacks(theirs, self.picks)] = theirs[self._lacks(self.picks, theirs)]
        return members if self._is_rare(members) else None

    def margins(self, own: Tensor, picks: Tensor) -> Tensor:
        """The scores that decide between `own` and `picks`. For positions, that is the lead of one over the other."""
        if self.axis is None:
            return self.scores.double()
        first, second = (self.scores.gather(-1, each).double() for each in (own, picks))
        return (first - second).masked_fill(first == second, 0)

    def is_tie(self, picks: Tensor, reach: Tensor) -> bool:
        """Whether moving each margin by at most `reach` can give `picks`."""
        if self.shifted:
            ends = torch.stack([self.shifted(-reach).double(), self.shifted(reach).double()])
            reached = (ends.amin(0) <= picks) & (picks <= ends.amax(0))
        else:
            lead = self.margins(self.picks, picks).abs()
            reached = lead < reach if self.is_stable else lead <= reach
        return bool((reached | (picks == self.picks)).all())

    def as_result(self, picks: Tensor, like: Any) -> Any:
        """Returns what the op would have returned instead of `like`, had it made these picks."""
        results, made = list(like) if isinstance(like, tuple | list) else [like], [picks]
        if self.axis is not None:
            made = [each.movedim(-1, self.axis) for each in (self.scores.gather(-1, picks), picks)][-len(results) :]
        # The strides are kept, since a view that follows may need them.
        results = [torch.empty_like(old).copy_(new.reshape(old.shape)) for old, new in zip(results, made, strict=True)]
        return results if isinstance(like, tuple | list) else results[0]

    def _is_rare(self, picks: Tensor) -> bool:
        return self.flips(picks) <= FEW_FLIPS or are_few(int((picks != self.picks).sum()), picks.numel(), TIE_SHARE)

    def _lacks(self, picks: Tensor, asked: Tensor) -> Tensor:
        return torch.ones_like(self.scores, dtype=torch.bool).scatter_(-1, picks, False).gather(-1, asked)


@functools.cache
def torch_choices() -> frozenset[str]:
    groups = ("POSITION_CHOICES", "VALUE_AND_POSITION_CHOICES", "THRESHOLD_CHOICES", "CASTS")
    return frozenset().union(*map(ops_in_group, groups))


def torch_choice(op: Any, args: Any, kwargs: Any, result: Any) -> Choice | None:
    """The choice that a call of a torch op made, if it made one."""
    name = ops.name_of(op)
    if name not in torch_choices() or not _are_scores(args[0]):
        return None
    given = {p.name: p.default for p in ops.parameters(name)} | ops.bind(name, tuple(args), dict(kwargs))
    if name in ops_in_group("THRESHOLD_CHOICES") or name in ops_in_group("CASTS"):
        if name in ops_in_group("CASTS") and not _is_integer(result):
            return None
        first, other = args[0].clone(), given.get("other")  # The model may overwrite its own.
        scores = first if name in ops_in_group("CASTS") or other is None else first - other
        rest = [each.clone() if isinstance(each, Tensor) else each for each in args[1:]]
        return _threshold(scores, result, lambda shift: op(first + shift, *rest, **kwargs))
    unordered = name in ops_in_group("UNORDERED_TIES")
    positions = result[1] if name in ops_in_group("VALUE_AND_POSITION_CHOICES") else result
    scores, axis = (args[0].flatten(), 0) if given["dim"] is None else (args[0], given["dim"])
    return _positions(scores, positions, axis, given.get("sorted", True), not unordered or bool(given.get("stable")))


def mil_choice(op: Any, arguments: Mapping[str, Any], results: list[Tensor]) -> Choice | None:
    """The choice that a MIL op made, if it made one. The parameters are those of an interpreter's inspector."""
    name, scores = f"mil.{op.op_type}", arguments.get("x")
    if name in ops_in_group("MIL_POSITION_CHOICES") and _are_scores(scores) and _is_integer(results[-1]):
        return _positions(scores, results[-1], int(arguments["axis"]))
    if name in ops_in_group("MIL_THRESHOLD_CHOICES") and _are_scores(scores):
        return _threshold(scores - arguments.get("y", 0), results[0])
    if name in ops_in_group("MIL_CASTS") and _are_scores(scores) and "int" in str(arguments["dtype"]):
        return _threshold(scores, results[0].long())
    return None


def _threshold(scores: Tensor, picks: Tensor, shifted: Callable[[Tensor], Tensor] | None = None) -> Choice | None:
    # NaN is not equal to itself, and so would count as a flip.
    is_comparable = scores.shape == picks.shape and picks.numel() and not picks.isnan().any()
    return Choice(scores, picks.clone(), shifted=shifted) if is_comparable else None


def _positions(scores: Tensor, picks: Tensor, axis: int, is_sorted: bool = True, stable: bool = True) -> Choice | None:
    if not scores.dim() or not picks.numel():
        return None
    shape = list(scores.shape)
    shape[axis] = -1
    picks = picks.reshape(shape).movedim(axis, -1).clone()
    return Choice(scores.movedim(axis, -1).clone(), picks, axis, is_sorted, stable)


def _are_scores(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.is_floating_point() and value.element_size() > 1


def _is_integer(value: Tensor) -> bool:
    return not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)


def _are_positions(picks: Tensor, size: int) -> bool:
    """Whether each row holds different positions on an axis of this size."""
    return bool(picks.min() >= 0 and picks.max() < size and picks.sort(-1).values.diff().all())
