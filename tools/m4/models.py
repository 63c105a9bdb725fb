"""The small MIL models that plans.tsv is about, by its names for them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import coremltools as ct
import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, Program, types

Shape = tuple[int, ...]
IMAGE, ROWS, HEADS, CUBE = (1, 64, 32, 32), (1, 128, 256), (1, 8, 128, 64), (1, 16, 8, 16, 16)
N, C, H, W = range(4)
half = np.float16
# A function that builds the ops, and its inputs' shapes and dtypes.
MODELS: dict[str, tuple[Callable[..., Any], list[tuple[Shape, str]]]] = {}


def model(name: str, body: Callable[..., Any], *shapes: Shape, dtypes: str = "") -> None:
    """An input that is given no shape is an IMAGE, and one that is given no dtype is float16."""
    count = len(inspect.signature(body).parameters)
    MODELS[name] = body, list(zip([*shapes, *[IMAGE] * count][:count], dtypes.split() + ["fp16"] * count, strict=False))


def unary(name: str, op: str, shape: Shape = IMAGE, dtype: str = "", **attributes: Any) -> None:
    model(name, lambda x: getattr(mb, op)(x=x, **attributes), shape, dtypes=dtype)


def binary(name: str, op: str, *shapes: Shape, dtype: str = "fp16", **attributes: Any) -> None:
    model(name, lambda x, y: getattr(mb, op)(x=x, y=y, **attributes), *shapes, dtypes=f"{dtype} {dtype}")


def as_half(value: Any) -> Any:
    return mb.cast(x=value, dtype="fp16")


def counting(name: str, op: str, shape: Shape = IMAGE, **attributes: Any) -> None:
    """An op that makes integers, and the cast that follows it."""
    model(name, lambda x: as_half(getattr(mb, op)(x=x, **attributes)), shape)


def noise(*shape: int) -> Any:
    return np.random.default_rng(0).uniform(-0.1, 0.1, shape).astype(half)


def _elementwise() -> None:
    for op in ("abs", "ceil", "floor", "round", "sign", "square", "sqrt", "rsqrt", "inverse", "exp", "exp2", "log"):
        unary(op, op)
    for op in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "atanh", "erf"):
        unary(op, op)
    for op in ("relu", "relu6", "sigmoid", "silu", "softplus", "softsign"):
        unary(op, op)
    for op in ("elu", "leaky_relu", "thresholded_relu"):
        unary(op, op, alpha=0.5)
    for name, op in (("hard_sigmoid", "sigmoid_hard"), ("linear_act", "linear_activation"), ("scaled_tanh",) * 2):
        unary(name, op, alpha=0.25, beta=0.5)
    for mode in ("EXACT", "TANH_APPROXIMATION", "SIGMOID_APPROXIMATION"):
        unary(f"gelu_{mode.split('_')[0].lower()}", "gelu", mode=mode)
    unary("clip", "clip", alpha=half(-1), beta=half(1))
    unary("prelu", "prelu", alpha=np.full(64, 0.1, half))
    unary("pow_const", "pow", y=half(3))
    unary("pow_half", "pow", y=half(0.5))
    for op in ("add", "sub", "mul", "real_div", "floor_div", "mod", "pow", "minimum", "maximum"):
        binary(op, op)
    for op in ("less", "less_equal", "equal", "not_equal", "greater_equal", "greater"):
        model(op, partial(lambda compare, x, y: as_half(compare(x=x, y=y)), getattr(mb, op)))
    for name, shape in (("ch", (1, 64, 1, 1)), ("hw", (1, 1, 32, 32)), ("w", (1, 1, 1, 32))):
        binary(f"add_bc_{name}", "add", IMAGE, shape)
    binary("add_bc_batch", "add", (4, 64, 32, 32))
    binary("add_bc_both", "add", (1, 64, 1, 32), (1, 1, 32, 1))
    above_zero = partial(mb.greater, y=half(0))
    model("logical_and", lambda x, y: as_half(mb.logical_and(x=above_zero(x=x), y=above_zero(x=y))))
    model("select", lambda x, a, b: mb.select(cond=above_zero(x=x), a=a, b=b))


def _dtypes_and_sizes() -> None:
    for short, dtype in (("f32", "fp32"), ("i32", "int32")):
        binary(f"add_{short}", "add", dtype=dtype)
        binary(f"matmul_{short}", "matmul", ROWS, (1, 256, 128), dtype=dtype)
    binary("mul_i32", "mul", dtype="int32")
    unary("relu_f32", "relu", dtype="fp32")
    for short, dtype in (("f32", "fp32"), ("i32", "int32"), ("i8", "int8")):
        model(f"cast_f16_{short}", partial(lambda to, x: mb.cast(x=x, dtype=to), dtype))
    model("cast_i32_f16", as_half, dtypes="int32")
    quantize = partial(mb.quantize, scale=half(0.1), output_dtype="int8")
    model("quantize_i8", lambda x: quantize(input=x))
    model("q_dq_i8", lambda x: mb.dequantize(input=quantize(input=x), scale=half(0.1)))
    for shape in ((65536,), (256, 256), ROWS, (1, 4, 16, 32, 32)):
        unary(f"relu_r{len(shape)}", "relu", shape)
    for axis, size in [(axis, size) for axis in (C, H, W) for size in (16384, 16385, 65536, 65537)]:
        unary(f"relu_{'nchw'[axis]}{size}", "relu", tuple(size if each == axis else 1 for each in range(4)))
    for batch in (2, 4, 8, 16):
        unary(f"sw_relu_n{batch}", "relu", (batch, *IMAGE[1:]))
    unary("relu_n64", "relu", (64, 64, 8, 8))


def _conv(name: str, *kernel: int, groups: int = 1, stride: int = 1, **attributes: Any) -> None:
    """Where the kernel is as large as its stride, there is no padding."""
    attributes |= {"strides": [stride] * 2, "pad_type": "valid" if kernel == (stride, stride) else "same"}
    model(name, lambda x: mb.conv(x=x, weight=noise(64, 64 // groups, *kernel), groups=groups, **attributes))


def _products() -> None:
    for name, size in (("conv1x1", 1), ("conv3x3", 3), ("conv_k17", 17), *((f"sw_conv_k{n}", n) for n in (13, 14, 15))):
        _conv(name, size, size)
    for size in (16, 17, 24, 32, 64):
        _conv(f"sw_conv_k1x{size}", 1, size)
        _conv(f"sw_conv_k{size}x1", size, 1)
    for groups in (2, 4, 8, 16, 32, 64):
        _conv("conv3x3_dw" if groups == 64 else f"sw_conv_g{groups}", 3, 3, groups=groups)
    for stride in (2, 3, 4, 5, 6, 8):
        _conv("conv_s5" if stride == 5 else f"sw_conv_s{stride}", stride, stride, stride=stride)
    _conv("conv_k1x31", 1, 31)
    _conv("conv3x3_d2", 3, 3, dilations=[2, 2])
    _conv("conv7x7_s2", 7, 7, stride=2)
    unary("conv1d", "conv", (1, 64, 1024), weight=noise(64, 64, 3), pad_type="same")
    unary("conv3d", "conv", CUBE, weight=noise(16, 16, 3, 3, 3), pad_type="same")
    model("conv_dynw", lambda x, weight: mb.conv(x=x, weight=weight), IMAGE, (64, 64, 1, 1))
    for ending, shape, kernel in (
        ("", IMAGE, (2, 2)),
        ("_1d", (1, 64, 256), (4,)),
        ("_3d", (1, 16, 4, 8, 8), (2,) * 3),
    ):
        weight = noise(shape[C], shape[C], *kernel)
        unary(f"conv_transpose{ending}", "conv_transpose", shape, weight=weight, strides=[2] * len(kernel))
    unary("conv_transpose_k3s2", "conv_transpose", weight=noise(64, 64, 3, 3), strides=[2, 2], pad_type="same")

    unary("linear", "linear", ROWS, weight=noise(512, 256), bias=np.zeros(512, half))
    unary("matmul_const", "matmul", ROWS, y=noise(256, 512))
    binary("matmul_dyn", "matmul", ROWS, (1, 256, 128))
    binary("matmul_dyn_tr", "matmul", ROWS, ROWS, transpose_y=True)
    binary("matmul_batched4d", "matmul", HEADS, (1, 8, 64, 128))
    binary("matmul_bc", "matmul", HEADS, (1, 1, 64, 128))
    for inner in (16384, 16385, 32768, 65536):
        binary(f"sw_matmul_k{inner}", "matmul", (1, 16, inner), (1, inner, 16))
    attend = mb.scaled_dot_product_attention
    model("sdpa", lambda q, k, v: attend(query=q, key=k, value=v), *[HEADS] * 3)
    model("sdpa_mask", lambda q, k, v, m: attend(query=q, key=k, value=v, attn_mask=m), *[HEADS] * 3, (1, 1, 128, 128))
    start = np.zeros((1, 64), half)
    for op, rows, cell in (("rnn", 64, {}), ("gru", 192, {}), ("lstm", 256, {"initial_c": start})):
        given: dict[str, Any] = {"weight_ih": noise(rows, 64), "weight_hh": noise(rows, 64), **cell}
        unary(op, op, (16, 1, 64), initial_h=start, output_sequence=True, **given)


def _pools_and_reductions() -> None:
    windows = {f"sw_{kind}pool_k{size}": (kind, size) for kind in ("avg", "max") for size in (4, 5, 7, 8, 9, 13, 14)}
    for name, (kind, size) in (windows | {"max_pool": ("max", 3), "max_pool_k15": ("max", 15)}).items():
        unary(name, f"{kind}_pool", kernel_sizes=[size] * 2, strides=[1, 1], pad_type="same")
    for name, op, shape in (("avg_pool", "avg", IMAGE), ("l2_pool", "l2", IMAGE), ("avg_pool3d", "avg", CUBE)):
        two = [2] * len(shape[H:])
        unary(name, f"{op}_pool", shape, kernel_sizes=two, strides=two, pad_type="valid")
    ones, zeros = np.ones(256, half), np.zeros(256, half)
    unary("batch_norm", "batch_norm", mean=zeros[:64], variance=ones[:64])
    unary("instance_norm", "instance_norm", gamma=ones[:64], beta=zeros[:64])
    unary("layer_norm_w", "layer_norm", ROWS, axes=[2], gamma=ones, beta=zeros)
    for name, axes in (("c", [C]), ("hw", [H, W]), ("chw", [C, H, W])):
        unary(f"layer_norm_{name}", "layer_norm", axes=axes)
    unary("l2_norm", "l2_norm")
    unary("lrn", "local_response_norm", size=5)
    for axis in (N, C, H, W):
        letter = "nchw"[axis]
        unary(f"softmax_{letter}", "softmax", (8, 64, 16, 16) if axis == N else IMAGE, axis=axis)
        unary(f"cumsum_{letter}", "cumsum", axis=axis)
        unary(f"topk_{letter}", "topk", k=4, axis=axis)
        counting(f"reduce_argmax_{letter}", "reduce_argmax", axis=axis, keep_dims=True)
    for kind in ("sum", "mean", "max", "min", "prod", "sum_square", "l1_norm", "l2_norm", "log_sum", "log_sum_exp"):
        unary(f"reduce_{kind}_c", f"reduce_{kind}", axes=[C], keep_dims=True)
    unary("reduce_sum_w", "reduce_sum", axes=[W], keep_dims=True)
    unary("reduce_sum_all", "reduce_sum", axes=[N, C, H, W], keep_dims=True)
    unary("global_avg", "reduce_mean", axes=[H, W], keep_dims=True)
    model("log_softmax", lambda x: mb.sub(x=x, y=mb.reduce_log_sum_exp(x=x, axes=[C], keep_dims=True)))
    unary("topk_large", "topk", (1, 32000), k=40, axis=1)
    counting("argmax_flat", "reduce_argmax", (1, 32000), axis=1)
    counting("argsort_w", "argsort", axis=W)
    counting("nonzero", "non_zero", (1, 256))


def _movement() -> None:
    for name, axis in (("n", N), ("c", C), ("w", W), ("interleave", C)):
        join = partial(mb.concat, axis=axis, interleave=name == "interleave")
        model(f"concat_{name}", partial(lambda join, x, y: join(values=(x, y)), join))
    model("stack", lambda x, y: mb.stack(values=(x, y), axis=C))
    model("squeeze_expand", lambda x: mb.expand_dims(x=mb.squeeze(x=x, axes=[H]), axes=[W]), (1, 64, 1, 32))
    unary("split_c", "split", num_splits=2, axis=C)
    model("reshape", lambda x: mb.reshape(x=x, shape=[1, 64, 1024]))
    model("reshape_split_c", lambda x: mb.reshape(x=x, shape=[1, 8, 8, 32, 32]))
    unary("transpose_cw", "transpose", perm=[N, W, H, C])
    unary("transpose_hw", "transpose", perm=[N, C, W, H])
    unary("transpose_nc", "transpose", (8, 64, 16, 16), perm=[C, N, H, W])
    unary("transpose_r5", "transpose", (1, 4, 16, 16, 16), perm=[0, 2, 1, 4, 3])
    unary("reverse_w", "reverse", axes=[W])
    unary("tile", "tile", reps=[1, 2, 1, 2])
    unary("slice_c", "slice_by_index", begin=[0, 8, 0, 0], end=[1, 40, 32, 32])
    unary("slice_w_stride2", "slice_by_index", begin=[0, 0, 0, 0], end=IMAGE, stride=[1, 1, 1, 2])
    unary("slice_by_size", "slice_by_size", begin=[0, 0, 4, 4], size=[1, 64, 16, 16])
    model("slice_dyn", lambda at, x: mb.slice_by_size(x=x, begin=at, size=[1, 32, 16, 16]), (4,), dtypes="int32")
    for mode in ("reflect", "replicate"):
        unary(f"pad_{mode}", "pad", pad=[2, 2, 2, 2], mode=mode)
    unary("pad_const", "pad", pad=[1, 1, 1, 1])
    unary("pad_c", "pad", pad=[0, 0, 4, 4, 0, 0, 0, 0])
    for op in ("space_to_depth", "depth_to_space"):
        unary(op, op, block_size=2)
    unary("pixel_shuffle", "pixel_shuffle", upscale_factor=2)
    unary("pixel_unshuffle", "pixel_unshuffle", downscale_factor=np.uint32(2))
    margins = np.zeros((2, 2), np.int32)
    unary("space_to_batch", "space_to_batch", block_shape=[2, 2], paddings=margins)
    unary("batch_to_space", "batch_to_space", (4, 64, 16, 16), block_shape=[2, 2], crops=margins)
    unary("sliding_windows", "sliding_windows", (1, 64, 256), axis=2, size=8, stride=4)
    unary("band_part", "band_part", (1, 128, 128), upper=0)


def _resampling() -> None:
    for ending, factor in (("", 2), ("_x3", 3), ("_frac", 1.5)):
        factors: dict[str, Any] = {"scale_factor_height": factor, "scale_factor_width": factor}
        unary(f"upsample_nearest{ending}", "upsample_nearest_neighbor", **factors)
    for name in ("upsample_bilinear", "upsample_bilinear_ac"):  # Corners are aligned by default.
        unary(name, "upsample_bilinear", scale_factor_height=2, scale_factor_width=2)
    for name, op in (("resize_bilinear",) * 2, ("resize_nearest", "resize_nearest_neighbor")):
        unary(name, op, target_size_height=48, target_size_width=48)
    model("resize_down", lambda x: mb.resize(x=x, shape=[20, 20], resized_dims=np.uint32(2)))
    boxes = np.tile(np.array([0, 0, 16, 16], half), (4, 1))
    unary("crop_resize", "crop_resize", boxes=boxes, box_indices=[0] * 4, target_height=8, target_width=8)
    how: dict[str, Any] = {"sampling_mode": "bilinear", "padding_mode": "constant", "padding_value": half(0)}
    how |= {"coordinates_mode": "normalized_minus_one_to_one", "align_corners": True}
    identity = np.array([[1, 0, 0, 0, 1, 0]], half)
    unary("affine", "affine", transform_matrix=identity, output_height=32, output_width=32, **how)
    model("resample", lambda x, grid: mb.resample(x=x, coordinates=grid, **how), IMAGE, (1, 32, 32, 2))


def _indexing() -> None:
    indexed = partial(model, dtypes="int32")
    unary("gather_w", "gather", indices=np.arange(16) * 7 % 32, axis=W)
    unary("gather_c", "gather", indices=np.arange(32) * 7 % 64, axis=C)
    indexed("embedding", lambda i: mb.gather(x=noise(32000, 256), indices=i), (1, 64))
    indexed("gather_dyn", lambda i, x: mb.gather(x=x, indices=i), (1, 64), (1000, 256))
    indexed("gather_nd", lambda i, x: mb.gather_nd(x=x, indices=i), (8, 2))
    indexed("gather_along_axis", lambda i, x: mb.gather_along_axis(x=x, indices=i, axis=W))
    indexed("scatter", lambda i, new, x: mb.scatter(data=x, indices=i, updates=new, axis=W), (4,), (1, 64, 32, 4))
    indexed("scatter_along_axis", lambda i, new, x: mb.scatter_along_axis(data=x, indices=i, updates=new, axis=W))
    indexed("one_hot", lambda i: mb.one_hot(indices=i, one_hot_vector_size=128), (1, 64))
    indexed("range_1d", lambda n: as_half(mb.range_1d(start=0, end=mb.squeeze(x=n), step=1)), (1,))
    model("fill_like", lambda x: mb.fill_like(ref_tensor=x, value=1.0))
    model("random_normal", lambda x: mb.add(x=x, y=as_half(mb.random_normal(shape=IMAGE))))


for _define in (_elementwise, _dtypes_and_sizes, _products, _pools_and_reductions, _movement, _resampling, _indexing):
    _define()


def convert(body: Callable[..., Any], inputs: list[tuple[Shape, str]]) -> Any:
    """As the study did: for iOS 18, at float16, and returning an op's first result."""
    places = {f"x{n}": mb.placeholder(shape, types.string_to_builtin(dtype)) for n, (shape, dtype) in enumerate(inputs)}
    program = Program()
    with Function(places, opset_version=ct.target.iOS18) as main:
        made = body(*main.inputs.values())
        main.set_outputs(list(made[:1]) if isinstance(made, list | tuple) else [made])
    program.add_function("main", main)
    return ct.convert(program, minimum_deployment_target=ct.target.iOS18, skip_model_load=True)
