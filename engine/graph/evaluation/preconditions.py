"""What some of torch's kernels assume without checking. A call that breaks it may crash the process, or be wrong."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from engine.numerics.thresholds import FLOAT32_MASK

# A distance of a higher order overflows or underflows inside torch's kernel.
_HIGHEST_ORDER = 12


def is_safe_to_call(arguments: Mapping[str, Any]) -> bool:
    """The kernels are recognized by their parameters."""
    if (arguments.get("eps") or 0) < 0:
        return False  # It may cancel a variance, and leave only its rounding to divide by.
    if "running_mean" in arguments or "HxW" in arguments:
        return _fits_a_norm(arguments)
    if "offsets" in arguments:
        return _fits_bags(arguments)
    if "query" in arguments and "value" in arguments:
        return _fits_attention(arguments)
    if "scales_h" in arguments or "scales_w" in arguments:
        return _fits_a_resize(arguments)
    if "x1" in arguments and _HIGHEST_ORDER < arguments.get("p", 2) < math.inf:
        return False
    return _fits_a_transform(arguments) if "normalization" in arguments else True


def _fits_a_norm(arguments: Mapping[str, Any]) -> bool:
    batch, channels, *rest = arguments["input"].shape
    sizes = {"N": batch, "C": channels, "HxW": math.prod(rest)}
    vectors = [value for name, value in arguments.items() if torch.is_tensor(value) and name != "input"]
    return all(arguments.get(name, size) == size for name, size in sizes.items()) and all(
        vector.shape == (channels,) for vector in vectors
    )


def _fits_attention(arguments: Mapping[str, Any]) -> bool:
    """Where a row's largest mask value is near float32's limit, the scores are lost in its rounding."""
    mask = arguments.get("attn_mask")
    peaks = mask.amax(-1).abs() if mask is not None and mask.is_floating_point() else torch.zeros(())
    has_a_value_for_each_key = arguments["key"].shape[-2:-1] == arguments["value"].shape[-2:-1]
    return has_a_value_for_each_key and not (peaks.isfinite() & (peaks.float() > FLOAT32_MASK)).any()


def _fits_a_resize(arguments: Mapping[str, Any]) -> bool:
    """A scale that is given beside the size must lead to that size."""
    scales = [arguments.get("scales_h"), arguments.get("scales_w")]
    axes = zip(scales, arguments["self"].shape[-2:], arguments["output_size"][-2:], strict=False)
    return all(scale is None or abs(old * scale - new) < 1 for scale, old, new in axes)


def _fits_a_transform(arguments: Mapping[str, Any]) -> bool:
    dims, shape = arguments["dim"], arguments["self"].shape
    if not dims or len(set(dims)) < len(dims) or not all(0 <= dim < len(shape) for dim in dims):
        return False
    points = arguments.get("last_dim_size")
    return arguments["normalization"] in (0, 1, 2) and (points is None or points // 2 + 1 == shape[dims[-1]])


def _fits_bags(arguments: Mapping[str, Any]) -> bool:
    """The bags follow each other, and cover all the indices."""
    indices, offsets = arguments["indices"], arguments["offsets"]
    if indices.dim() != 1 or offsets.dim() != 1 or arguments.get("mode", 0) not in (0, 1, 2):
        return False
    bounds = offsets.tolist() + [len(indices)] * (not arguments.get("include_last_offset"))
    return len(bounds) > 1 and bounds == sorted(bounds) and (bounds[0], bounds[-1]) == (0, len(indices))
