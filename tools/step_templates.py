"""The steps that tools/programs.py draws from, in the notation of a rule's examples.

X is the value that a step continues, and Y is any earlier one. These are drawn anew for each step:

    R, L, C     X's rank, its last size and its second size
    D, E        dims of X
    K, B        a number, and a bool
    G, N, W     for a convolution: the groups, the output channels of each, and the kernel's width
    S           a shape that broadcasts along one axis of X

w(shape) is a weight and p(shape) a positive one. constant(values, rank) has given values. pick(list) draws one item.
order() is a permutation of X's dims, and order_back() undoes the latest one.
"""

from __future__ import annotations

import re


def _listed(text: str) -> list[str]:
    return [step.strip() for step in re.split("[;\n]", text) if step.strip()]


def _with_constant(ops: str, operand: str = "X") -> list[str]:
    """The constant comes first in one of three."""
    orders = [f"{operand}, p(S)"] * 2 + [f"p(S), {operand}"]
    return [f"aten.{op}({operands})" for op in ops.split() for operands in orders]


def _norms_by_hand() -> list[str]:
    parts = (
        "for dims in [pick([[-1], [1], [-2, -1]])] for shape in [pick([[1], [L], [C] + [1] * (R - 2)])] "
        "for mean in [aten.mean(X, dims, True)] "
        "for spread in [aten.add.Tensor(aten.mean(aten.square(aten.sub(X, mean)), dims, True), 0.01)] "
        "for gain in [p(shape)] for factor in [aten.mul(aten.rsqrt(spread), gain)]"
    )
    plain = "aten.add(aten.mul(aten.div(aten.sub(X, mean), aten.sqrt(spread)), gain), p(shape))"
    folded = "aten.add(aten.mul(X, factor), aten.sub(p(shape), aten.mul(mean, factor)))"
    return [f"[{result} {parts}][0]" for result in (plain, folded)]


ANY_STEP = _listed("""
    aten.transpose(X, D, E); aten.unsqueeze(X, D); aten.squeeze(X, D); aten.flatten(X, D); aten.clone(X)
    aten.reshape(X, [-1, X.shape[-1]]); aten.reshape(X, X.shape); aten.contiguous(aten.movedim(X, D, E))
    aten.unflatten(X, D, [2, -1]); aten.flip(X, [D]); aten.roll(X, [1], [D]); aten.expand_as(X, Y); aten.tril(X)
    aten.narrow(X, D, 0, 1); aten.slice(X, -1, 1); aten.slice(X, -1, 0, None, 2); aten.select(X, D, -1)
    aten.chunk(X, 2, D)[-1]; aten.unbind(X, D)[0]; aten.cat([X, Y], D); aten.stack([X, Y], D)
    aten.slice(aten.cat([w(X.shape[:-1] + [1]), X], -1), -1, 0, X.shape[-1])
    aten.pad(X, [1, 2]); aten.pad(X, [1, -1], 'constant', K); aten.pad(X, [1, 1], 'reflect')
    aten.add(X, Y); aten.sub(X, Y); aten.mul(X, Y); aten.div(X, aten.add.Tensor(aten.abs(Y), 1)); aten.neg(X)
    aten.add.Tensor(X, K); aten.rsub(X, K); aten.mul.Tensor(X, K); aten.mul.Tensor(X, 1.0); aten.pow(X, 2)
    aten.mul.Tensor(aten.reciprocal(aten.add.Tensor(aten.abs(X), 2)), K)
    aten.add(aten.mul(X, w([L])), w([L])); aten.sub(w([L]), X); aten.add(X, w([1, 1, L]))
    aten.add(aten.mul(X, w([C, 1, 1])), w([C, 1, 1])); aten.pow(aten.add.Tensor(aten.abs(X), 1), w([L]))
    aten.floor_divide.default(X, 2); aten.remainder(X, 3); aten.maximum(X, Y); aten.clamp(X, K); aten.relu(X)
    aten.tanh(X); aten.mul(aten.sigmoid(X), X); aten.gelu(X); aten.sin(X); aten.floor(X)
    aten.rsqrt(aten.add.Tensor(aten.add(aten.mul(X, X), aten.mul(Y, Y)), 0.01))
    aten.mul(X, aten.rsqrt(aten.add.Tensor(aten.mean(aten.pow(X, 2), [-1], True), 0.001)))
    aten.layer_norm(X, [L], w([L]), w([L]))
    aten.gt(X, K); aten.le(X, Y); aten.bitwise_not(X); aten.bitwise_and(X, Y); aten.any(X, D, B)
    aten.where(aten.gt(Y, 0), X, K); aten.masked_fill(X, aten.gt(Y, 0), K)
    aten.to.dtype(X, 'float32'); aten.to.dtype(X, 'int64'); aten.to.dtype(X, 'bool'); aten.to.dtype(X, 'int32')
    aten.to.dtype(X, 'uint8'); aten.type_as(X, Y)
    aten.sum(X, [D], B); aten.mean(X, [D], B); aten.amax(X, [D], B); aten.argmax(X, D, B); aten.sum.default(X)
    aten.mean(X); aten.cumsum(X, D); aten.softmax(X, D); aten.div.Tensor(aten.sum(X, [D], B), X.shape[D] + K)
    aten.var.dim(X, [D], True, B); aten.topk(X, 2, D)[0]
    aten.linear(X, w([1, L]), w([1])); aten.linear(X, w([3, L])); aten.matmul(X, w([L, 4]))
    aten.matmul(w([3, X.shape[-2]]), X); aten.matmul(X, aten.mT(Y))
    aten.conv1d(X, w([2, C, 1]), w([2])); aten.conv2d(X, w([3, C, 3, 3]), None, [1, 1], [1, 1])
    aten.conv2d(X, w([1, C, 1, 1]), w([1])); aten.conv_transpose2d(X, w([C, 2, 2, 2]), groups=C)
    aten.avg_pool2d(X, [2, 2]); aten.adaptive_avg_pool2d(X, [2, 1]); aten.index_select(X, D, constant([1, 0], 1))
    aten.gather(X, D, aten.argmax(aten.to.dtype(X, 'float32'), D, True))
    aten.embedding(w([6, 2]), aten.remainder(aten.abs(aten.to.dtype(X, 'int64')), 6))
""")

_BIAS = "pick([None, p([G * N])])"
_AMOUNTS = "[pick([0, 1]) for side in range(2 * (R - 2))]"
# The stages that chains are made of, each with its forms.
STAGES = {
    "nothing": [],
    "shift": _with_constant("add sub"),
    "scale": _with_constant("mul div"),
    "binary": _with_constant("maximum minimum add mul"),
    "power": _with_constant("pow", "aten.add.Tensor(aten.clamp(aten.abs(X), None, 2.0), 1)"),
    "unary": [f"aten.{op}(X)" for op in ("relu", "tanh", "sigmoid", "gelu", "silu", "clone")],
    "product": _listed("""
        aten.matmul(X, p([L, pick([3, 4])])); aten.matmul(p([pick([3, 4]), X.shape[-2]]), X)
        aten.linear(X, p([pick([3, 4]), L]))
    """),
    "conv": [
        f"aten.{op}{n}d(X, p([{channels}] + [W] * {n}), {_BIAS}, [1] * {n}, [W // 2] * {n}, groups=G)"
        for op, channels in (("conv", "G * N, C // G"), ("conv_transpose", "C, N"))
        for n in (1, 2)
    ],
    "batch_norm": ["aten.batch_norm(X, p([C]), p([C]), p([C]), p([C]), False, 0.1, 1e-5, False)"],
    "permute": ["aten.permute(X, order())"],
    "permute_back": ["aten.permute(X, order_back())"],
    "pad": [
        f"aten.pad(X, {_AMOUNTS}, {mode})"
        for mode in ("'constant', 0.0", "'constant', 2.0", "'replicate'", "'reflect'")
    ],
    "reduce": _listed("""
        aten.sum(X, [D], True); aten.mean(X, [D], True); aten.amax(X, [D], True); aten.cumsum(X, D); aten.softmax(X, D)
    """),
    "mean_by_hand": ["aten.mul(aten.sum(X, [E], B), constant(1 / X.shape[E], pick(range(6))))"],
    "norm_by_hand": _norms_by_hand(),
    "leaky_by_hand": [
        "[aten.maximum(x, aten.mul.Tensor(x, pick([0.1, 1.5, -0.5]))) for x in [aten.sub.Tensor(X, 1)]][0]"
    ],
    "join": [f"aten.{op}([X, aten.cos(X)], E)" for op in ("cat", "stack")],
    "merge_dims": ["aten.flatten(X, E, E + 1)"],
    "split": ["aten.chunk(X, 2, E)[-1]"],
    "squeeze": ["aten.unsqueeze(aten.squeeze(X, E), pick(range(R)))"],
    "cast": [
        f"aten.to.dtype(aten.to.dtype(aten.floor(aten.mul.Tensor(X, 8)), {dtype!r}), 'float32')"
        for dtype in ("int32", "bool", "int64")
    ],
    "mask": ["aten.exp(aten.masked_fill(X, aten.gt(p([L]), pick([0.0, 1.0, 2.0])), pick([-inf, 0.0])))"],
}
# For each MIL pass, the stages of a chain that is aimed at its patterns. Of those that `|` joins, one is taken.
CHAINS = {
    "fuse_matmul_weight_bias": "product nothing|nothing|permute shift shift|nothing",
    "fuse_conv_scale": "conv scale|batch_norm shift|scale|nothing",
    "fuse_conv_bias": "conv nothing|permute shift batch_norm|shift|nothing",
    "fuse_pad_conv": "pad pad|nothing|permute conv|unary",
    "reduce_transposes": "permute unary|binary|power|reduce|pad|batch_norm unary|binary|nothing permute_back",
    "fuse_transpose_matmul": "permute product permute|nothing",
    "fuse_reduce_mean": "mean_by_hand shift|nothing",
    "fuse_layernorm_or_instancenorm": "norm_by_hand",
    "fuse_elementwise_to_batchnorm": "scale shift nothing|unary",
    "fuse_leaky_relu": "leaky_by_hand unary|nothing",
    "replace_stack_reshape": "join merge_dims|split|permute merge_dims|nothing",
    "fuse_squeeze_expand_dims": "squeeze squeeze|unary",
    "cast_optimization": "cast cast|nothing",
    "select_optimization": "unary mask",
}
