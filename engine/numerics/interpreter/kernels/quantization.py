"""Quantized activations and compressed weights."""

import math

import torch
from torch import Tensor

from engine.numerics.interpreter.kernels.layout import along_axis
from engine.numerics.interpreter.kernels.registry import choose, kernel


def _per_channel(parameter: Tensor | None, axis: int | None, data: Tensor) -> Tensor:
    if parameter is None:
        return torch.tensor(0)
    return parameter.reshape(()) if axis is None or parameter.numel() == 1 else along_axis(parameter, axis, data.ndim)


def _require_blocks(shape: torch.Size, blocks: torch.Size) -> None:
    if any(size % count for size, count in zip(shape, blocks, strict=True)):
        raise ValueError(f"shape {tuple(shape)} does not divide into {tuple(blocks)} blocks")


def _block_numbers(shape: torch.Size, blocks: torch.Size) -> tuple[Tensor, ...]:
    """For each axis, the block that each position falls in, shaped to index a table with one entry per block."""
    _require_blocks(shape, blocks)
    return tuple(
        along_axis(torch.arange(size) // (size // count), axis, len(shape))
        for axis, (size, count) in enumerate(zip(shape, blocks, strict=True))
    )


def _unpack(packed: Tensor, width: int, shape: list[int]) -> Tensor:
    """Fields of `width` bits from a stream of bytes, lowest bit first."""
    bits = (packed.to(torch.uint8).reshape(-1, 1) >> torch.arange(8, dtype=torch.uint8)) & 1
    fields = bits.flatten()[: math.prod(shape) * width].reshape(*shape, width)
    return (fields << torch.arange(width, dtype=torch.uint8)).sum(-1)


@kernel
def quantize(
    input: Tensor, scale: Tensor, output_dtype: str, zero_point: Tensor | None = None, axis: int | None = None
) -> Tensor:
    lowest, highest = choose({"int8": (-128, 127), "uint8": (0, 255)}, output_dtype, "output_dtype")
    steps = torch.round(input / _per_channel(scale, axis, input))  # Ties go to even, as in PyTorch.
    return (steps + _per_channel(zero_point, axis, input)).clamp(lowest, highest)


@kernel
def dequantize(input: Tensor, scale: Tensor, zero_point: Tensor | None = None, axis: int | None = None) -> Tensor:
    return _per_channel(scale, axis, input) * (input - _per_channel(zero_point, axis, input))


@kernel
def constexpr_affine_dequantize(quantized_data: Tensor, zero_point: Tensor, scale: Tensor, axis: int) -> Tensor:
    return dequantize(quantized_data, scale, zero_point, axis)


@kernel
def constexpr_cast(source_val: Tensor, output_dtype: str) -> Tensor:
    return source_val


@kernel
def constexpr_blockwise_shift_scale(data: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
    _require_blocks(data.shape, scale.shape)
    # Each axis becomes two: the block, and the place within it.
    blocks = data.reshape(
        [n for size, count in zip(data.shape, scale.shape, strict=True) for n in (count, size // count)]
    )
    spread = [n for count in scale.shape for n in (count, 1)]
    return (scale.reshape(spread) * (blocks if offset is None else blocks - offset.reshape(spread))).reshape(data.shape)


@kernel
def constexpr_lut_to_dense(
    indices: Tensor, lut: Tensor, shape: list[int] | None = None, vector_axis: int | None = None
) -> Tensor:
    if shape is not None:  # Before iOS 18 there is one table, and the indices are packed into bytes.
        return lut[_unpack(indices, len(lut).bit_length() - 1, shape)]
    vectors = lut[*_block_numbers(indices.shape, lut.shape[:-2]), indices]
    axis = range(indices.ndim)[vector_axis or 0]
    return vectors.movedim(-1, axis + 1).flatten(axis, axis + 1)


@kernel
def constexpr_sparse_to_dense(nonzero_data: Tensor, mask: Tensor, shape: list[int] | None = None) -> Tensor:
    present = (mask if shape is None else _unpack(mask, 1, shape)).bool()  # Packed into bytes before iOS 18.
    if present.sum() != nonzero_data.numel():
        raise ValueError(f"the mask marks {int(present.sum())} elements, but there are {nonzero_data.numel()}")
    return nonzero_data.new_zeros(present.shape).masked_scatter(present, nonzero_data)


@kernel
def constexpr_lut_to_sparse(
    indices_mask: Tensor, indices_nonzero_data: Tensor, lut: Tensor, vector_axis: int | None = None
) -> list[Tensor]:
    indices = constexpr_sparse_to_dense(indices_nonzero_data, indices_mask)
    mask = indices_mask.repeat_interleave(lut.shape[-1], vector_axis or 0)
    return [mask, constexpr_lut_to_dense(indices, lut, vector_axis=vector_axis)[mask.bool()]]


@kernel
def constexpr_sparse_blockwise_shift_scale(
    data_mask: Tensor, nonzero_data: Tensor, scale: Tensor, offset: Tensor | None = None
) -> list[Tensor]:
    dense = constexpr_blockwise_shift_scale(constexpr_sparse_to_dense(nonzero_data, data_mask), scale, offset)
    return [data_mask, dense[data_mask.bool()]]
