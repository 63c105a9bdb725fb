"""Inputs made from an example: at other sizes, at later positions, and with other values that are as valid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from engine.graph.inputs.input_roles import InputRole
from engine.graph.inputs.shapes import Shapes
from engine.numerics.thresholds import MASK_INPUT

_SMALL_INTEGERS = 9


def resized(inputs: Sequence[Any], roles: Sequence[InputRole], shapes: Shapes) -> list[Any]:
    return [_resized(value, shapes[n], roles[n]) if n in shapes else value for n, value in enumerate(inputs)]


def _resized(value: Tensor, shape: list[int], role: InputRole) -> Tensor:
    """Resizes by repeating entries, so that ids and masks stay valid. Consecutive positions keep counting up."""
    if role.is_position and value.dim() and value.numel() and bool((value.diff() == 1).all()):
        start = _resized(value[..., :1], [*shape[:-1], 1], InputRole(role.name))
        return start + torch.arange(shape[-1], dtype=value.dtype)
    if not value.numel():
        return value.new_zeros(shape)
    for dim, size in enumerate(shape):
        value = value.index_select(dim, torch.arange(size) % value.shape[dim])
    return value


def is_ordinary(value: Any) -> bool:
    """Whether it is a dense, non-empty tensor for which new values can be generated."""
    plain = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized
    return plain and value.numel() > 0 and (value.element_size() > 1 or not value.is_floating_point())


class InputGenerator:
    """Generates inputs from a fixed seed, so that a verification always makes the same calls."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def nudged(self, value: Any, role: InputRole) -> Any:
        """Shrinks floats by up to 10%. Whole numbers are kept, since they may be a mask or ids."""
        if not is_ordinary(value) or not value.is_floating_point():
            return value
        moved = value * (1 - 0.1 * self._uniform(value))
        return torch.where(value == value.round(), value, moved.to(value.dtype))

    def at_shapes(self, inputs: Sequence[Any], roles: Sequence[InputRole], shapes: Shapes) -> list[Any]:
        """Resizes the inputs and then nudges them, since repeated entries would tie in a topk or an argmax."""
        return list(map(self.nudged, resized(inputs, roles, shapes), roles))

    def in_range(self, value: Any, role: InputRole) -> Any:
        """Draws values within the example's range, or any ids in the vocabulary."""
        if not is_ordinary(value) or role.is_position or value.is_complex() or is_mask(value, role):
            return value
        if role.vocabulary:
            return self._integers(value, 0, role.vocabulary)
        if not value.is_floating_point() or is_whole(value):
            return self._shuffled(value)
        if not len(finite := value[value.isfinite()]):
            return self._like(value, self._uniform(value) + 0.1)
        low, high = float(finite.min()), float(finite.max())
        if low == high:
            return self._like(value, (low or 1) * (1 - 0.9 * self._uniform(value)))
        return self._like(value, low + (high - low) * self._uniform(value).double())

    def out_of_range(self, value: Any, role: InputRole) -> Any:
        """Draws somewhat larger values of both signs, and adds padding to a mask that has none."""
        if not is_ordinary(value) or role.is_position or role.vocabulary:
            return self.in_range(value, role)
        if is_mask(value, role):
            return _padded(value)
        if value.is_floating_point() or value.is_complex():
            finite = value[value.isfinite()].abs().double()
            scale = 2 * (float(finite.square().mean().sqrt()) if finite.any() else 1)
            drawn = torch.randn(value.shape, generator=self._generator, dtype=torch.result_type(value, torch.ones(1)))
            return self._like(value, drawn * scale)
        if role.is_constrained:
            return self.in_range(value, role)
        low = min(int(value.long().min()), -_SMALL_INTEGERS if value.dtype.is_signed else 0)
        high = min(max(int(value.long().max()), _SMALL_INTEGERS), 2**62)
        return self._integers(value, low, high + 1)

    def varied(self, value: Tensor) -> Tensor:
        """Adds noise to floats that are all equal or all NaN, since those would hide faults."""
        flat = value.flatten()
        differs = bool(flat[0] != 0) if len(flat) == 1 else bool((flat != flat[:1]).any())
        if differs and not flat.isnan().all():
            return value
        return value.float().nan_to_num(0, 0, 0) + torch.randn(value.shape, generator=self._generator)

    def _uniform(self, value: Tensor) -> Tensor:
        return torch.rand(value.shape, generator=self._generator)

    def _integers(self, value: Tensor, low: int, high: int) -> Tensor:
        high = min(high, torch.iinfo(value.dtype).max + 1)
        return self._like(value, torch.randint(low, high, value.shape, generator=self._generator))

    def _shuffled(self, value: Tensor) -> Tensor:
        """Shuffles the last axis, so that distinct indices stay distinct.

        Sorted values are kept, as their order may matter.
        """
        if not value.dim() or bool((value.double().diff() >= 0).all()):
            return value
        return self._like(value, value[..., torch.randperm(value.shape[-1], generator=self._generator)])

    def _like(self, value: Tensor, drawn: Tensor) -> Tensor:
        return torch.empty_like(value).copy_(drawn)


def is_whole(value: Tensor) -> bool:
    """Whether the floats seem to represent integers. A tensor of one repeated value is taken to be a dummy instead."""
    return bool((value == value.round()).all() and value.min() != value.max())


def is_mask(value: Tensor, role: InputRole) -> bool:
    if value.dtype == torch.bool:
        return True
    if value.is_complex():
        return False
    binary = bool(((value == 0) | (value == 1)).all())
    additive = value.is_floating_point() and bool(((value == 0) | (value < MASK_INPUT)).all() and value.any())
    return additive or (binary and not role.vocabulary and ("mask" in role.name.lower() or is_whole(value.float())))


def _padded(mask: Tensor) -> Tensor:
    """Flips the last quarter of a uniform mask. Not all of it, since a fully masked row is meaningless."""
    if not mask.dim() or mask.shape[-1] < 2 or not bool((mask == mask.flatten()[0]).all()) or mask.flatten()[0] < 0:
        return mask
    padded = mask.clone()
    padded[..., -max(mask.shape[-1] // 4, 1) :] = not mask.flatten()[0]
    return padded
