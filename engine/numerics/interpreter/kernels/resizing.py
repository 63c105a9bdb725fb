"""Resizing images and sampling them at arbitrary points."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine.numerics.interpreter.kernels.layout import along_axis, fold_indices
from engine.numerics.interpreter.kernels.registry import Unsupported, choose, kernel

# Where output pixel `i` of `new` lies among `old` input pixels.
_GRIDS: dict[str, Callable[[Tensor, int, int], Tensor]] = {
    "DEFAULT": lambda i, old, new: i * old / new,
    "STRICT_ALIGN_CORNERS": lambda i, old, new: i * (old - 1) / max(new - 1, 1),
    "ALIGN_CORNERS": lambda i, old, new: i * (old - 1) / (new - 1) if new > 1 else i + (old - 1) / 2,
    "OFFSET_CORNERS": lambda i, old, new: (i + 0.5) * max(old - 1, 1) / new,
    "UNALIGN_CORNERS": lambda i, old, new: (i + 0.5) * old / new - 0.5,
}


def _resize_linear(x: Tensor, sizes: Sequence[int], sampling_mode: str) -> Tensor:
    grid = choose(_GRIDS, sampling_mode, "sampling_mode")
    for axis, new in enumerate(sizes, start=x.ndim - len(sizes)):
        old = x.shape[axis]
        points = grid(torch.arange(new, dtype=torch.float64), old, new).clamp(0, old - 1)
        weight = along_axis(points.frac().float(), axis, x.ndim)
        below, above = x.index_select(axis, points.floor().long()), x.index_select(axis, points.ceil().long())
        # A point on a pixel is that pixel, also where it is infinite.
        x = torch.where(weight == 0, below, below * (1 - weight) + above * weight)
    return x


def _resize_nearest(x: Tensor, sizes: Sequence[int]) -> Tensor:
    images = x.reshape(1, math.prod(x.shape[:-2]), *x.shape[-2:])
    return functional.interpolate(images, size=tuple(sizes), mode="nearest").reshape(*x.shape[:-2], *sizes)


def _nearest_centers(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Takes the input pixel under each output pixel's center. coremltools' op tests resize [a, b] to [a, b, b]."""
    for axis, new in enumerate(sizes, start=x.ndim - len(sizes)):
        x = x.index_select(axis, (2 * torch.arange(new) + 1) * x.shape[axis] // (2 * new))
    return x


def _scaled_sizes(x: Tensor, *factors: float) -> list[int]:
    # A factor only sets the output size, and sampling goes by the ratio of the sizes. The frontend relies on this
    # when it turns a size into a factor that is slightly too large.
    return [math.floor(np.float32(factor) * size) for factor, size in zip(factors, x.shape[-2:], strict=True)]


@kernel
def upsample_nearest_neighbor(x: Tensor, scale_factor_height: float, scale_factor_width: float) -> Tensor:
    return _resize_nearest(x, _scaled_sizes(x, scale_factor_height, scale_factor_width))


@kernel
def upsample_bilinear(
    x: Tensor,
    scale_factor_height: float,
    scale_factor_width: float,
    align_corners: bool,
    half_pixel_centers: bool | None = None,
) -> Tensor:
    if align_corners and half_pixel_centers:
        raise Unsupported("align_corners together with half_pixel_centers has no definition")
    unaligned = "DEFAULT" if half_pixel_centers is False else "UNALIGN_CORNERS"
    sizes = _scaled_sizes(x, scale_factor_height, scale_factor_width)
    return _resize_linear(x, sizes, "STRICT_ALIGN_CORNERS" if align_corners else unaligned)


@kernel
def torch_upsample_nearest_neighbor(x: Tensor, output_height: int, output_width: int) -> Tensor:
    return _resize_nearest(x, [output_height, output_width])


@kernel
def torch_upsample_bilinear(x: Tensor, output_height: int, output_width: int, align_corners: bool) -> Tensor:
    sampling_mode = "STRICT_ALIGN_CORNERS" if align_corners else "UNALIGN_CORNERS"
    return _resize_linear(x, [output_height, output_width], sampling_mode)


@kernel
def resize_bilinear(x: Tensor, target_size_height: int, target_size_width: int, sampling_mode: str) -> Tensor:
    return _resize_linear(x, [target_size_height, target_size_width], sampling_mode)


@kernel
def resize_nearest_neighbor(x: Tensor, target_size_height: int, target_size_width: int) -> Tensor:
    return _nearest_centers(x, [target_size_height, target_size_width])


@kernel
def resize(x: Tensor, shape: list[int], resized_dims: int, interpolation_mode: str, sampling_mode: str) -> Tensor:
    sizes = [shape[axis] or x.shape[axis] for axis in range(-resized_dims, 0)]
    if interpolation_mode == "LINEAR":
        return _resize_linear(x, sizes, sampling_mode)
    if sampling_mode not in ("DEFAULT", "UNALIGN_CORNERS"):
        raise Unsupported(f"nearest neighbors under {sampling_mode} are not implemented")
    return _nearest_centers(x, sizes)


def _to_pixels(coordinates: Tensor, size: int, coordinates_mode: str, align_corners: bool) -> Tensor:
    if coordinates_mode == "unnormalized":
        return coordinates
    lowest = choose({"normalized_minus_one_to_one": -1, "normalized_zero_to_one": 0}, coordinates_mode, "mode")
    share = (coordinates - lowest) / (1 - lowest)
    return share * (size - 1) if align_corners else share * size - 0.5


@kernel
def resample(
    x: Tensor,
    coordinates: Tensor,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Tensor:
    batch, _, height, width = x.shape
    columns = _to_pixels(coordinates[..., 0].float(), width, coordinates_mode, align_corners)
    rows = _to_pixels(coordinates[..., 1].float(), height, coordinates_mode, align_corners)
    folding = "border" if padding_mode == "constant" else padding_mode

    def pixels(row: Tensor, column: Tensor) -> Tensor:
        inner_row, inner_column = fold_indices(row.long(), height, folding), fold_indices(column.long(), width, folding)
        values = x[torch.arange(batch)[:, None, None], :, inner_row, inner_column].movedim(-1, 1)
        if padding_mode != "constant":
            return values
        return torch.where(((inner_row == row) & (inner_column == column))[:, None], values, padding_value)

    if sampling_mode == "nearest":
        if padding_mode == "symmetric":  # Mirroring changes which neighbor is even, so it comes before the rounding.
            rows, columns = fold_indices(rows, height, folding), fold_indices(columns, width, folding)
        return pixels(rows.round(), columns.round())  # Ties go to even, as in grid_sample.
    top, left = rows.floor(), columns.floor()
    down, right = (rows - top)[:, None], (columns - left)[:, None]
    upper = pixels(top, left) * (1 - right) + pixels(top, left + 1) * right
    lower = pixels(top + 1, left) * (1 - right) + pixels(top + 1, left + 1) * right
    return upper * (1 - down) + lower * down


@kernel
def affine(
    x: Tensor,
    transform_matrix: Tensor,
    output_height: int,
    output_width: int,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Tensor:
    matrices = transform_matrix.reshape(-1, 2, 3).expand(len(x), 2, 3)
    grid = functional.affine_grid(matrices, [*x.shape[:2], output_height, output_width], align_corners)
    return resample(x, grid, sampling_mode, padding_mode, padding_value, coordinates_mode, align_corners)
