"""Convolution and pooling over one to three spatial axes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from engine.numerics.interpreter.kernels.layout import Padding, along_axis, pad_last_axes, pairs
from engine.numerics.interpreter.kernels.registry import Unsupported, kernel

_CONV = (functional.conv1d, functional.conv2d, functional.conv3d)
_CONV_TRANSPOSE = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)
_AVG_POOL = (functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d)
_MAX_POOL = (functional.max_pool1d, functional.max_pool2d, functional.max_pool3d)


def padding_for(
    sizes: Sequence[int], windows: Sequence[int], strides: list[int], pad_type: str, pad: list[int]
) -> Padding:
    pad_type = pad_type.lower()
    if pad_type == "valid":
        return [(0, 0)] * len(sizes)
    if pad_type == "custom":
        return pairs(pad)
    if pad_type not in ("same", "same_lower"):
        raise Unsupported(f"pad_type '{pad_type}' is not implemented")
    padding = []
    for size, window, stride in zip(sizes, windows, strides, strict=True):
        total = max(0, (math.ceil(size / stride) - 1) * stride + window - size)
        before = total // 2 if pad_type == "same" else total - total // 2
        padding.append((before, total - before))
    return padding


def dilated_windows(weight: Tensor, dilations: list[int]) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(weight.shape[2:], dilations, strict=True)]


@kernel
def conv(
    x: Tensor,
    weight: Tensor,
    strides: list[int],
    pad_type: str,
    pad: list[int],
    dilations: list[int],
    groups: int,
    bias: Tensor | None = None,
) -> Tensor:
    padding = padding_for(x.shape[2:], dilated_windows(weight, dilations), strides, pad_type, pad)
    convolve = _CONV[x.ndim - 3]
    if all(before == after >= 0 for before, after in padding):
        return convolve(x, weight, bias, strides, [before for before, _ in padding], dilations, groups)
    return convolve(pad_last_axes(x, padding), weight, bias, strides, 0, dilations, groups)


@kernel
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    strides: list[int],
    pad_type: str,
    pad: list[int],
    dilations: list[int],
    groups: int,
    bias: Tensor | None = None,
    output_shape: list[int] | None = None,
) -> Tensor:
    full = _CONV_TRANSPOSE[x.ndim - 3](x, weight, None, strides, 0, 0, groups, dilations)
    result = pad_last_axes(full, transposed_margins(x, weight, strides, pad_type, pad, dilations, output_shape))
    return result if bias is None else result + along_axis(bias, 1, x.ndim)


def transposed_margins(
    x: Tensor,
    weight: Tensor,
    strides: list[int],
    pad_type: str,
    pad: list[int],
    dilations: list[int],
    output_shape: list[int] | None,
) -> Padding:
    """How far a transposed convolution's result extends beyond all that its windows reach. Negative if it is cut."""
    windows = dilated_windows(weight, dilations)
    reached = [(size - 1) * stride + span for size, stride, span in zip(x.shape[2:], strides, windows, strict=True)]
    if output_shape is not None:
        sizes = output_shape[2:]
    elif pad_type == "same":
        sizes = [size * stride for size, stride in zip(x.shape[2:], strides, strict=True)]
    else:
        trims = pairs(pad) if pad_type == "custom" else [(0, 0)] * len(strides)
        sizes = [size - sum(trim) for size, trim in zip(reached, trims, strict=True)]
    # The result is the gradient of a convolution over `sizes`. It starts where that convolution's padding ends, and
    # positions that no window reaches hold only the bias.
    padding = padding_for(sizes, windows, strides, pad_type, pad)
    return [(-before, size + before - end) for (before, _), size, end in zip(padding, sizes, reached, strict=True)]


def _pool_margins(
    x: Tensor, windows: list[int], strides: list[int], pad_type: str, pad: list[int], ceil_mode: bool
) -> tuple[Padding, Padding]:
    """The padding, and how far beyond it the last windows reach under `ceil_mode`.

    Unlike PyTorch, MIL keeps a window that starts past the end of an axis without padding. Such a window holds no
    element: its maximum comes out as -inf and its average as NaN.
    """
    padding = padding_for(x.shape[2:], windows, strides, pad_type, pad)
    overhang = []
    for size, window, stride, (before, after) in zip(x.shape[2:], windows, strides, padding, strict=True):
        slack = size + before + after - window
        last_start = math.ceil(slack / stride) * stride
        starts_in_padding = last_start >= size + before and before + after > 0
        overhang.append((0, last_start - slack if ceil_mode and not starts_in_padding else 0))
    return padding, overhang


@kernel
def max_pool(
    x: Tensor, kernel_sizes: list[int], strides: list[int], pad_type: str, pad: list[int], ceil_mode: bool
) -> Tensor:
    padding, overhang = _pool_margins(x, kernel_sizes, strides, pad_type, pad, ceil_mode)
    padded = pad_last_axes(pad_last_axes(x, padding, -math.inf), overhang, -math.inf)
    return _MAX_POOL[x.ndim - 3](padded, kernel_sizes, strides)


@kernel
def avg_pool(
    x: Tensor,
    kernel_sizes: list[int],
    strides: list[int],
    pad_type: str,
    pad: list[int],
    ceil_mode: bool,
    exclude_padding_from_average: bool,
) -> Tensor:
    padding, overhang = _pool_margins(x, kernel_sizes, strides, pad_type, pad, ceil_mode)

    def average(values: Tensor, fill: float) -> Tensor:
        padded = pad_last_axes(pad_last_axes(values, padding, fill), overhang, fill)
        return _AVG_POOL[x.ndim - 3](padded, kernel_sizes, strides)

    # The definition does not say whether the overhang counts in the divisor. It does not in PyTorch, but devices are
    # reported to count it as padding (coremltools issue 2772).
    counted_share = average(torch.ones(1, 1, *x.shape[2:]), 0 if exclude_padding_from_average else 1)
    return average(x, 0) / counted_share


@kernel
def l2_pool(
    x: Tensor, kernel_sizes: list[int], strides: list[int], pad_type: str, pad: list[int], ceil_mode: bool
) -> Tensor:
    padding, overhang = _pool_margins(x, kernel_sizes, strides, pad_type, pad, ceil_mode)
    squares = pad_last_axes(pad_last_axes(x.square(), padding), overhang)
    return (_AVG_POOL[x.ndim - 3](squares, kernel_sizes, strides) * math.prod(kernel_sizes)).sqrt()
