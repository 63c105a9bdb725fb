"""Cases for quantization and compressed weights."""

import numpy as np
import torch
from coremltools import target
from coremltools.converters.mil.mil import types

from tests.numerics.interpreter.support import Call, cases


def narrow(values, name):
    return values.numpy().astype(types.nptype_from_builtin(types.string_to_builtin(name)))


@cases("quantize", "dequantize", "constexpr_affine_dequantize")
def affine_quantization(op, draw):
    x = draw.floats(draw.shape(3), -20, 20)
    axis = draw.int(0, 2)
    scale, zero_point = draw.floats((x.shape[axis],), 0.05, 0.2), draw.integers((x.shape[axis],), -9, 9, torch.int8)
    stored = torch.quantize_per_channel(x, scale, zero_point.long(), axis, torch.qint8)
    shared = {"scale": scale, "zero_point": zero_point, "axis": axis}
    if op == "quantize":
        yield Call({"input": x, "output_dtype": "int8"} | shared, stored.int_repr())
        yield Call({"input": x, "scale": 0.05, "output_dtype": "uint8"})
    else:
        yield Call(
            {"input" if op == "dequantize" else "quantized_data": stored.int_repr()} | shared, stored.dequantize()
        )


@cases("constexpr_cast")
def constexpr_cast(op, draw):
    source = draw.floats().half()
    yield Call({"source_val": source, "output_dtype": "fp32"}, source.float(), target.iOS16)


@cases("constexpr_blockwise_shift_scale", "constexpr_sparse_blockwise_shift_scale")
def blockwise(op, draw):
    data, offset, scale = draw.integers((4, 6), -8, 7), draw.integers((2, 2), -8, 7), draw.floats((2, 2))
    expected = torch.kron(scale, torch.ones(2, 3)) * (data - torch.kron(offset, torch.ones(2, 3)))
    shared = {"scale": scale, "offset": narrow(offset, "int4")}
    if "sparse" in op:
        mask = draw.bools(data.shape)
        sparse = {"data_mask": narrow(mask, "uint1"), "nonzero_data": narrow(data[mask], "int4")}
        yield Call(sparse | shared, [mask, expected[mask]])
    else:
        yield Call({"data": narrow(data, "int4")} | shared, expected)


@cases("constexpr_lut_to_dense")
def packed_palette(op, draw):
    for width in (1, 2, 4, 6, 8):
        indices, lut = draw.integers(draw.shape(2), 0, 2**width - 1), draw.floats((2**width,))
        stream = sum(index << (position * width) for position, index in enumerate(indices.flatten().tolist()))
        packed = np.frombuffer(stream.to_bytes(-(-indices.numel() * width // 8), "little"), np.uint8)
        arguments = {"indices": packed, "lut": lut, "shape": np.array(indices.shape, np.uint32)}
        yield Call(arguments, lut[indices], target.iOS16)


@cases("constexpr_lut_to_dense", "constexpr_lut_to_sparse")
def grouped_palette(op, draw):
    for length in (1, 2):
        indices, lut = draw.integers((4, 3), 0, 7), draw.floats((2, 1, 8, length))
        expected = torch.cat([lut[row // 2, 0, indices[row]].T for row in range(4)])
        shared = {"lut": lut, "vector_axis": 0 if length > 1 else None}
        if "sparse" in op:
            mask = draw.bools(indices.shape)
            sparse = {"indices_mask": narrow(mask, "uint1"), "indices_nonzero_data": narrow(indices[mask], "uint3")}
            mask = mask[torch.arange(4 * length) // length]
            yield Call(sparse | shared, [mask, expected[mask]])
        else:
            yield Call({"indices": narrow(indices, "uint3")} | shared, expected)


@cases("constexpr_sparse_to_dense")
def sparse(op, draw):
    dense = draw.floats(draw.shape(3)).relu()
    mask = dense > 0
    yield Call({"nonzero_data": dense[mask], "mask": narrow(mask, "uint1")}, dense)
    packed = {"mask": np.packbits(mask.numpy(), bitorder="little"), "shape": np.array(dense.shape, np.uint32)}
    yield Call({"nonzero_data": dense[mask]} | packed, dense, target.iOS16)
