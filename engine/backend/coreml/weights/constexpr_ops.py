"""Helpers for `convert:` that store a weight compressed. Core ML expands it when it loads the model."""

from __future__ import annotations

from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types

from engine.backend.coreml import internals
from engine.backend.coreml.conversion.tensors import MilTensor
from engine.language.rules.weight_formats import BLOCKWISE_TARGET, INDEX_BITS


def _values(constant: MilTensor) -> np.ndarray:
    if constant.var.val is None:
        raise ValueError("a compressed weight must be made of stored values")
    return np.asarray(constant.var.val)


def _has_blocks() -> bool:
    return internals.is_building_for(BLOCKWISE_TARGET)


def _as(array: np.ndarray, dtype: str) -> np.ndarray:
    return np.ascontiguousarray(array).astype(types.nptype_from_builtin(types.string_to_builtin(dtype)))


def dequantized(codes: MilTensor, block: list[int], scales: MilTensor, zero_points: Any) -> MilTensor:
    """`(codes - zero_points) * scales`, with one of each for every `block` of codes, stored in 4 or 8 bits."""
    data = _values(codes)
    counts = [size // length for size, length in zip(data.shape, block, strict=True)]
    scale = _values(scales).astype(np.float32).reshape(counts)
    offset = np.zeros(counts, np.int8) if zero_points is None else _values(zero_points).reshape(counts)
    is_whole = bool((offset == np.round(offset)).all())
    integers = [data, offset] if is_whole else [data]
    low, high = min(int(each.min()) for each in integers), max(int(each.max()) for each in integers)
    names = ("int4", "uint4") * _has_blocks() + ("int8", "uint8")
    ranges = {"int4": (-8, 7), "uint4": (0, 15), "int8": (-128, 127), "uint8": (0, 255)}
    if (dtype := next((n for n in names if ranges[n][0] <= low and high <= ranges[n][1]), None)) is None:
        raise ValueError(f"codes from {low} to {high} do not fit in 8 bits")
    if _has_blocks():
        shift = {"offset": _as(offset, dtype if is_whole else "fp32")} if offset.any() else {}
        return MilTensor(mb.constexpr_blockwise_shift_scale(data=_as(data, dtype), scale=scale, **shift))
    varying = [axis for axis, count in enumerate(counts) if count > 1]
    if len(varying) > 1 or any(block[axis] > 1 for axis in varying) or not is_whole:
        raise ValueError(f"scales by block need iOS {BLOCKWISE_TARGET}")
    scale, offset = (each.ravel() if varying else each.ravel()[0] for each in (scale, _as(offset, dtype)))
    parameters = {"scale": scale, "zero_point": offset, "axis": np.int32(max(varying, default=0))}
    return MilTensor(mb.constexpr_affine_dequantize(quantized_data=_as(data, dtype), **parameters))


def palettized(codes: MilTensor, palettes: MilTensor) -> MilTensor:
    """Each code's entry in its block's palette. `palettes` has the blocks' axes, one for the entries, and one of 1."""
    data, tables = _values(codes).astype(np.uint8), _values(palettes).astype(np.float32)
    bits = next(n for n in INDEX_BITS if 2**n >= tables.shape[-2] and (n != 3 or _has_blocks()))
    tables = np.pad(tables, [(0, 0)] * data.ndim + [(0, 2**bits - tables.shape[-2]), (0, 0)])
    if _has_blocks():
        return MilTensor(mb.constexpr_lut_to_dense(indices=_as(data, f"uint{bits}"), lut=tables))
    if tables.size > 2**bits:
        raise ValueError(f"more than one palette for a weight needs iOS {BLOCKWISE_TARGET}")
    fields = np.unpackbits(data.reshape(-1, 1), axis=1, count=bits, bitorder="little")
    packed, shape = np.packbits(fields, bitorder="little"), np.array(data.shape, np.uint32)
    return MilTensor(mb.constexpr_lut_to_dense(indices=packed, lut=tables.ravel(), shape=shape))
