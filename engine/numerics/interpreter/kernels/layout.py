"""Ops that move elements without computing on them: reshaping, joining, padding and block rearrangements."""

import math

import torch
from coremltools import target
from torch import Tensor
from torch.nn import functional

from engine.numerics.interpreter.kernels.registry import Unsupported, choose, kernel

Padding = list[tuple[int, int]]


def along_axis(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, or a scalar, shaped to broadcast along one axis of a tensor of the given rank."""
    shape = [1] * rank
    shape[axis] = vector.numel()
    return vector.reshape(shape)


def pairs(amounts: list[int]) -> Padding:
    return list(zip(amounts[::2], amounts[1::2], strict=True))


def pad_last_axes(x: Tensor, padding: Padding, value: float = 0) -> Tensor:
    """Adds (before, after) elements to each of the last axes. A negative amount removes elements."""
    amounts = [amount for pair in reversed(padding) for amount in pair]
    return functional.pad(x, amounts, value=value) if any(amounts) else x


def fold_indices(indices: Tensor, size: int, mode: str) -> Tensor:
    """Maps positions beyond the ends of an axis to the elements that padding repeats there."""
    if mode == "border" or size == 1:
        return indices.clamp(0, size - 1)
    if mode == "reflection":
        phase = indices % (2 * size - 2)
        return torch.minimum(phase, 2 * size - 2 - phase)
    if mode == "symmetric":
        phase = indices % (2 * size)
        return torch.minimum(phase, 2 * size - 1 - phase)
    raise Unsupported(f"padding mode '{mode}' is not implemented")


@kernel
def identity(x: object) -> object:
    return x


@kernel
def reshape(x: Tensor, shape: list[int], opset: target) -> Tensor:
    if 0 in shape and len(shape) != x.ndim and opset < target.iOS17:
        raise ValueError("before iOS 17, a 0 in the shape needs the rank to stay the same")
    # A 0 copies the input's size, with the axes matched up from the right.
    inherited = ([1] * len(shape) + list(x.shape))[x.ndim :]
    return x.reshape([size or old for size, old in zip(shape, inherited, strict=True)])


@kernel
def reshape_like(
    x: Tensor, ref_tensors: list[Tensor], begins: list[int], ends: list[int], end_masks: list[bool]
) -> Tensor:
    spans = zip(ref_tensors, begins, ends, end_masks, strict=True)
    return x.reshape([size for ref, begin, end, to_end in spans for size in ref.shape[begin : None if to_end else end]])


@kernel
def flatten2d(x: Tensor, axis: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@kernel
def expand_dims(x: Tensor, axes: list[int]) -> Tensor:
    result_axes = range(x.ndim + len(axes))
    for axis in sorted(result_axes[axis] for axis in axes):
        x = x.unsqueeze(axis)
    return x


@kernel
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(axes)


@kernel
def transpose(x: Tensor, perm: list[int]) -> Tensor:
    return x.permute(perm)


@kernel
def reverse(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.flip(list(range(x.ndim)) if axes is None else axes)


@kernel
def reverse_sequence(x: Tensor, lengths: list[int], seq_axis: int, batch_axis: int) -> Tensor:
    result = x.clone()
    for entry, length in zip(result.split(1, batch_axis), lengths, strict=True):
        head = entry.narrow(seq_axis, 0, length)
        head.copy_(head.flip(seq_axis))
    return result


@kernel
def tile(x: Tensor, reps: list[int]) -> Tensor:
    return x.tile(reps)


@kernel
def concat(values: list[Tensor], axis: int, interleave: bool) -> Tensor:
    values = [torch.atleast_1d(value) for value in values]  # Shapes are assembled from scalars.
    if not interleave:
        return torch.cat(values, axis)
    axis = range(values[0].ndim)[axis]
    return torch.stack(values, axis + 1).flatten(axis, axis + 1)


@kernel
def stack(values: list[Tensor], axis: int) -> Tensor:
    return torch.stack(values, axis)


@kernel
def split(x: Tensor, axis: int, num_splits: int = 1, split_sizes: list[int] | None = None) -> tuple[Tensor, ...]:
    return x.split([x.shape[axis] // num_splits] * num_splits if split_sizes is None else split_sizes, axis)


@kernel
def pad(x: Tensor, pad: list[int], mode: str, constant_val: float) -> Tensor:
    if any(amount < 0 for amount in pad):
        raise ValueError(f"padding {pad} is negative")
    padding = pairs(pad)
    if mode == "constant":
        return pad_last_axes(x, padding, constant_val)
    folding = choose({"reflect": "reflection", "replicate": "border"}, mode, "mode")
    for axis, (before, after) in enumerate(padding, start=x.ndim - len(padding)):
        size = x.shape[axis]
        # The definition bounds `replicate` too, but wider padding has only one possible meaning there.
        if mode == "reflect" and max(before, after) >= size:
            raise ValueError(f"cannot reflect {max(before, after)} elements of an axis of {size}")
        x = x.index_select(axis, fold_indices(torch.arange(-before, size + after), size, folding))
    return x


@kernel
def sliding_windows(x: Tensor, axis: int, size: int, stride: int) -> Tensor:
    axis = range(x.ndim)[axis]
    return x.unfold(axis, size, stride).movedim(-1, axis + 1)


@kernel
def pixel_shuffle(x: Tensor, upscale_factor: int) -> Tensor:
    return functional.pixel_shuffle(x, upscale_factor)


@kernel
def pixel_unshuffle(x: Tensor, downscale_factor: int) -> Tensor:
    return functional.pixel_unshuffle(x, downscale_factor)


# The four ops below order elements as TensorFlow does: the position within a block varies slowest.
@kernel
def depth_to_space(x: Tensor, block_size: int) -> Tensor:
    blocks = x.unflatten(1, (block_size, block_size, -1))
    return blocks.permute(0, 3, 4, 1, 5, 2).flatten(4, 5).flatten(2, 3)


@kernel
def space_to_depth(x: Tensor, block_size: int) -> Tensor:
    blocks = x.unflatten(3, (-1, block_size)).unflatten(2, (-1, block_size))
    return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


@kernel
def batch_to_space(x: Tensor, block_shape: list[int], crops: list[int]) -> Tensor:
    blocks = x.unflatten(0, (*block_shape, -1))
    images = blocks.permute(2, 3, 4, 0, 5, 1).flatten(4, 5).flatten(2, 3)
    return pad_last_axes(images, pairs([-amount for amount in crops]))


@kernel
def space_to_batch(x: Tensor, block_shape: list[int], paddings: list[int]) -> Tensor:
    blocks = pad_last_axes(x, pairs(paddings)).unflatten(3, (-1, block_shape[1])).unflatten(2, (-1, block_shape[0]))
    return blocks.permute(3, 5, 0, 1, 2, 4).flatten(0, 2)
