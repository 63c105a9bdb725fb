"""What some of torch's kernels assume without testing it. A call that breaks it may crash the process, or be wrong.

rules/analyses/validation.yaml says which ops have which precondition.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from engine.language.rules.loader import bundled_group
from engine.numerics.thresholds import FLOAT32_MASK

# A distance of a higher order overflows or underflows inside torch's kernel.
_HIGHEST_ORDER = 12


def is_safe_to_call(op: str, arguments: Mapping[str, Any]) -> bool:
    """`op` is an overload's name, and `arguments` are those that the call passes, by name."""
    return all(holds(arguments) for holds in _preconditions_of(op))


@functools.cache
def _preconditions_of(op: str) -> list[Callable[[Mapping[str, Any]], bool]]:
    # Names are compared as they are written, since some of these ops exist only in a newer torch or another library.
    names = {op, op.rpartition(".")[0]}
    return [holds for group, holds in PRECONDITIONS.items() if not names.isdisjoint(bundled_group(group))]


def _fits_an_epsilon(arguments: Mapping[str, Any]) -> bool:
    """A negative one may cancel a variance, and leave only its rounding to divide by."""
    return (arguments.get("eps") or 0) >= 0


def _fits_a_distance(arguments: Mapping[str, Any]) -> bool:
    return not _HIGHEST_ORDER < arguments.get("p", 2) < math.inf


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


def _has_no_offsets(arguments: Mapping[str, Any]) -> bool:
    return "offsets" not in arguments


# By the group of the ops that have it.
PRECONDITIONS = {
    "EPSILON_USERS": _fits_an_epsilon,
    "CHANNEL_NORMS": _fits_a_norm,
    "ATTENTION_KERNELS": _fits_attention,
    "SCALED_RESIZES": _fits_a_resize,
    "DISTANCES": _fits_a_distance,
    "FOURIER_KERNELS": _fits_a_transform,
    "BAG_LOOKUPS": _fits_bags,
    "SEGMENT_REDUCTIONS": _has_no_offsets,
}
