"""Cases for elementwise ops, activations, reductions, products and normalization."""

import torch
from torch.nn import functional

from tests.numerics.interpreter.support import Call, cases


@cases("abs", "atan", "ceil", "cos", "cosh", "erf", "exp", "exp2", "floor", "sign", "sin", "sinh", "square", "tanh")
@cases("relu", "relu6", "sigmoid", "softplus", "softsign", "identity", "shape")
def unary(op, draw):
    yield Call({"x": draw.floats(low=-8, high=8)})


@cases("acos", "asin", "atanh", "tan", "sqrt")
def unary_on_the_unit_interval(op, draw):
    yield Call({"x": draw.floats(low=0, high=0.99)})


@cases("round")
def ties(op, draw):
    yield Call({"x": draw.integers(draw.shape(), -20, 20) / 4})


@cases("silu")
def silu(op, draw):
    x = draw.floats()
    yield Call({"x": x}, x / (1 + torch.exp(-x)))


@cases("inverse", "log", "rsqrt")
def with_epsilon(op, draw):
    x = draw.floats(low=0.01)
    formula = {"inverse": lambda x: x**-1, "log": torch.log, "rsqrt": lambda x: x**-0.5}[op]
    yield Call({"x": x, "epsilon": 0.5}, formula(x + 0.5))
    yield Call({"x": x}, formula(x + (1e-4 if op == "inverse" else 0)))


@cases("add", "sub", "mul", "maximum", "minimum", "floor_div", "real_div")
@cases("equal", "not_equal", "greater", "greater_equal", "less", "less_equal")
def binary(op, draw):
    shape = draw.shape()
    x, y = draw.integers(shape, -7, 7), draw.integers(shape[-1:], -3, 2) * 2 + 1
    yield Call({"x": x / 2, "y": y / 2})
    yield Call({"x": x, "y": y}, (x / y).trunc() if op == "real_div" else None)


@cases("mod")
def remainder_with_the_dividends_sign(op, draw):
    x, y = draw.integers((4, 5), -7, 7), draw.integers((5,), -3, 2) * 2 + 1
    yield Call({"x": x, "y": y}, x - (x / y).trunc() * y)
    yield Call({"x": x / 2, "y": y / 2}, (x - (x / y).trunc() * y) / 2)


@cases("pow")
def power(op, draw):
    x = draw.floats(low=0.1)
    yield Call({"x": x, "y": draw.floats(x.shape)})
    yield Call({"x": draw.integers(x.shape, -4, 4), "y": 3})


@cases("logical_and", "logical_or", "logical_xor", "logical_not")
def logic(op, draw):
    shape = draw.shape(3)
    yield Call({"x": draw.bools(shape)} | ({} if op == "logical_not" else {"y": draw.bools(shape[1:])}))


@cases("select")
def select(op, draw):
    shape = draw.shape(3)
    yield Call({"cond": draw.bools(shape[1:]), "a": draw.floats(shape), "b": draw.floats(shape[2:])})


@cases("cast")
def cast(op, draw):
    for dtype in ("fp16", "int32", "int8", "bool"):
        yield Call({"x": draw.floats(), "dtype": dtype})


@cases("elu", "leaky_relu", "threshold")
def one_coefficient(op, draw):
    yield Call({"x": draw.floats(), "alpha": draw.floats((), 0.1, 2)})


@cases("thresholded_relu")
def thresholded_relu(op, draw):
    x = draw.integers(draw.shape(2), -4, 4) / 2
    yield Call({"x": x, "alpha": 0.5}, x * (x >= 0.5))


@cases("clip", "clamped_relu", "linear_activation", "scaled_tanh", "sigmoid_hard")
def two_coefficients(op, draw):
    yield Call({"x": draw.floats(), "alpha": draw.floats((), 0.1, 0.5), "beta": draw.floats((), 0.6, 2)})


@cases("prelu", "softplus_parametric")
def channel_coefficients(op, draw):
    x = draw.floats(draw.shape(4))
    alpha, beta = draw.floats((2, x.shape[1]))
    if op == "prelu":
        yield Call({"x": x, "alpha": alpha}, functional.prelu(x, alpha))
    else:
        yield Call({"x": x, "alpha": alpha, "beta": beta})


@cases("gelu")
def gelu(op, draw):
    for mode in ("EXACT", "TANH_APPROXIMATION", "SIGMOID_APPROXIMATION"):
        yield Call({"x": draw.floats(), "mode": mode})


@cases("softmax")
def softmax(op, draw):
    x = draw.floats()
    yield Call({"x": x, "axis": draw.axis(x)})


@cases("reduce_l1_norm", "reduce_l2_norm", "reduce_log_sum", "reduce_log_sum_exp", "reduce_max", "reduce_mean")
@cases("reduce_min", "reduce_prod", "reduce_sum", "reduce_sum_square")
def reduction(op, draw):
    x = draw.floats(draw.shape(3), low=0.1 if op == "reduce_log_sum" else -2, high=2)
    for axes in ([draw.axis(x)], [-1, 0], None):
        yield Call({"x": x, "axes": axes, "keep_dims": draw.flag()})


@cases("reduce_argmax", "reduce_argmin")
def position_of_extreme(op, draw):
    x = draw.integers(draw.shape(3), 0, 3).float()
    yield Call({"x": x, "axis": draw.axis(x), "keep_dims": draw.flag()})


@cases("cumsum")
def cumsum(op, draw):
    x = draw.floats()
    axis = draw.int(-1, x.ndim - 1)  # The Builder rejects lower axes.
    ahead = x.cumsum(axis)
    behind = x.sum(axis, keepdim=True) - ahead + x
    for reverse, sums in ((False, ahead), (True, behind)):
        yield Call({"x": x, "axis": axis, "reverse": reverse}, sums)
        yield Call({"x": x, "axis": axis, "reverse": reverse, "exclusive": True}, sums - x)


@cases("linear")
def linear(op, draw):
    x, width = draw.floats(draw.shape(draw.int(1, 3))), draw.int(1, 4)
    yield Call({"x": x, "weight": draw.floats((width, x.shape[-1])), "bias": draw.floats((width,))})


@cases("matmul")
def matmul(op, draw):
    batch, rows, inner, columns = draw.shape(4)
    x, y = draw.floats((batch, rows, inner)), draw.floats((inner, columns))
    yield Call({"x": x, "y": y})
    yield Call({"x": x.mT, "y": y.mT, "transpose_x": True, "transpose_y": True}, x @ y)
    yield Call({"x": x.int(), "y": y.int()})


@cases("einsum")
def einsum(op, draw):
    n, c, h, w, u = draw.shape(5)
    yield Call({"values": (draw.floats((n, c, h, w)), draw.floats((n, w, h, u))), "equation": "nchw,nwhu->nchu"})


@cases("scaled_dot_product_attention")
def attention(op, draw):
    batch, queries, keys, width = draw.shape(4)
    query, key, value = (draw.floats((batch, 2, length, width)) for length in (queries, keys, keys))
    allowed = draw.bools((queries, keys)) | (torch.arange(keys) == 0)
    for mask in (None, allowed, draw.floats((queries, keys))):
        expected = functional.scaled_dot_product_attention(query, key, value, mask)
        yield Call({"query": query, "key": key, "value": value, "attn_mask": mask}, expected)


@cases("band_part")
def band_part(op, draw):
    x = draw.floats(draw.shape(3))
    below = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[2])
    for lower, upper in ((0, -1), (-1, 0), draw.ints(2, 0, 2)):
        band = ((below <= lower) | (lower < 0)) & ((-below <= upper) | (upper < 0))
        yield Call({"x": x, "lower": lower, "upper": upper}, x * band)


@cases("batch_norm", "instance_norm")
def channel_norm(op, draw):
    x = draw.floats(draw.shape(draw.int(3, 4)))
    mean, variance, gamma, beta = draw.floats((4, x.shape[1]), low=0.1)
    arguments = {"x": x, "gamma": gamma, "beta": beta, "epsilon": 0.1}
    if op == "batch_norm":
        expected = functional.batch_norm(x, mean, variance, gamma, beta, eps=0.1)
        yield Call(arguments | {"mean": mean, "variance": variance}, expected)
    else:
        yield Call(arguments, functional.instance_norm(x, weight=gamma, bias=beta, eps=0.1))


@cases("layer_norm")
def layer_norm(op, draw):
    x = draw.floats(draw.shape(4))
    gamma, beta = draw.floats((2, x.shape[1], x.shape[3]))
    yield Call({"x": x, "axes": [1, -1], "gamma": gamma, "beta": beta, "epsilon": 0.1})
    yield Call({"x": x, "axes": [-1]}, functional.layer_norm(x, x.shape[-1:]))


@cases("l2_norm")
def l2_norm(op, draw):
    x = draw.floats(draw.shape(4))
    yield Call({"x": x}, functional.normalize(x.flatten(1)).reshape(x.shape))


@cases("local_response_norm")
def local_response_norm(op, draw):
    x = draw.floats(draw.shape(4))
    for size in (2, 3):
        yield Call({"x": x, "size": size, "alpha": 0.5, "k": 2.0}, functional.local_response_norm(x, size, 0.5, k=2))
