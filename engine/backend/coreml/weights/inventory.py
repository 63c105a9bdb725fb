"""Reads from a finished MIL function how each weight is stored."""

from __future__ import annotations

import math
import zlib
from typing import Any

import numpy as np
from coremltools.converters.mil.mil import types

from engine.graph.planning.records import StoredWeight
from engine.numerics.interpreter.execution import is_compressed
from engine.numerics.thresholds import SMALLEST_WEIGHT

# These speak of the format alone. Where the ops run is for the prediction to say.
_SUITS = "This format suits the Neural Engine."
_BLOCKS = (
    "A product that reads scales by block is expected to leave the Neural Engine: on an M5 Max, 211 of the 361 ops of "
    "a network of convolutions went to the CPU. Apple advises them for the GPU."
)
_LOOKED_UP = "Only lookups read it, so its scales by block keep no product off the Neural Engine."
_FLOAT32 = "The op that reads it is float32, and so leaves the Neural Engine."


def stored_weights(function: Any) -> list[tuple[list[Any], StoredWeight]]:
    """Lists each large constant with the ops that read it. The weight's node and module are left empty."""
    found: dict[tuple[Any, ...], tuple[list[Any], StoredWeight]] = {}
    for op in function.operations:
        if op.op_type == "const" or is_compressed(op):
            weight = op.outputs[-1]
            readers = [reader for reader in weight.child_ops if not is_compressed(reader)]
            if readers and _is_large_float(weight):
                # Several ops may expand the same stored codes.
                described = _described(op, weight)
                found.setdefault((*_parts(op).values(), described.neural_engine), ([], described))[0].extend(readers)
    order = {op: position for position, op in enumerate(function.operations)}
    return [(sorted(readers, key=lambda op: order.get(op, 0)), weight) for readers, weight in found.values()]


def stored_bytes(block: Any) -> int:
    """The size of all constants of a function, as they are stored."""
    constants = (op.outputs[0] for op in block.operations if op.op_type == "const")
    own = sum(_bits(each) for each in constants if types.is_tensor(each.sym_type) and not types.is_str(each.dtype))
    return int(own) // 8 + sum(stored_bytes(inner) for op in block.operations for inner in op.blocks)


def has_scales_by_block(op: Any) -> bool:
    """Whether the op gives a weight of integers whose scales are neither one for all nor one for each channel."""
    parts = _parts(op)
    if "lut" in parts or "scale" not in parts:
        return False
    counts = [size for size in parts["scale"].shape if size > 1]
    return len(counts) > 1 or any(count not in op.outputs[-1].shape for count in counts)


def palette_bits(op: Any) -> int:
    """The bits of an index into the palette of the weight that the op gives, or 0 if it has none."""
    lut = _parts(op).get("lut")
    return 0 if lut is None else int(lut.shape[-2 if lut.rank > 1 else 0]).bit_length() - 1


def _is_large_float(variable: Any) -> bool:
    is_float = types.is_tensor(variable.sym_type) and types.is_float(variable.dtype)
    return is_float and math.prod(variable.shape) >= SMALLEST_WEIGHT


def _parts(op: Any) -> dict[str, Any]:
    """The stored arrays of a weight, by the name of the parameter that each is for."""
    if not is_compressed(op):
        return {"": op.outputs[0]}
    parts: dict[str, Any] = {}
    for name, variable in op.inputs.items():
        parts |= _parts(variable.op) if is_compressed(variable.op) else {name: variable}
    return parts


def _bits(variable: Any) -> int:
    return math.prod(variable.shape) * (8 if types.is_bool(variable.dtype) else variable.dtype.get_bitwidth())


def _described(op: Any, weight: Any) -> StoredWeight:
    parts, elements = _parts(op), math.prod(weight.shape)
    bits = max(round(max(_bits(part) for name, part in parts.items() if name != "lut") / elements), 1)
    if "lut" in parts:
        count = math.prod(parts["lut"].shape[:-2])
        words, effect = f"a {bits}-bit palette" + " for each group of channels" * (count > 1), _SUITS
    elif "scale" in parts:
        count = math.prod(parts["scale"].shape)
        by_channel = not has_scales_by_block(op)
        scales = "with one scale" if count == 1 else "by channel" if by_channel else f"in blocks of {elements // count}"
        is_table = all(reader.op_type.startswith("gather") for reader in weight.child_ops)
        words, effect = f"int{bits} {scales}", _SUITS if by_channel else _LOOKED_UP if is_table else _BLOCKS
    else:
        words, effect = "sparse" if is_compressed(op) else f"float{bits}", _SUITS
    size = sum(-(-_bits(part) // 8) for part in parts.values())
    effect = _FLOAT32 if weight.dtype == types.fp32 else effect
    checksum = 0
    for part in parts.values():
        checksum = zlib.crc32(np.ascontiguousarray(part.val).data, checksum)
    return StoredWeight("", None, list(map(int, weight.shape)), words, bits, int(size), effect, checksum=checksum)
