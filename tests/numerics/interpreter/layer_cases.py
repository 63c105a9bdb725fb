"""Cases for convolution, pooling, resizing and recurrent layers."""

import itertools

import numpy as np
import torch
from coremltools import target
from torch.nn import functional

from tests.numerics.interpreter.support import Call, cases


def both_sides(amounts):
    return [amount for amount in amounts for _ in range(2)]


@cases("conv", "conv_transpose")
def convolution(op, draw):
    for rank in (1, 2, 3):
        groups, strides, dilations = draw.int(1, 2), draw.ints(rank, 1, 3), draw.ints(rank, 1, 2)
        x, pad = draw.floats((2, 4, *draw.ints(rank, 5, 7)), -1, 1), draw.ints(rank, 0, 2)
        weight, bias = draw.floats((4, 4 // groups, *draw.ints(rank, 1, 3)), -1, 1), draw.floats((4,))
        layer = getattr(functional, f"{op}{rank}d")
        shared = {"x": x, "weight": weight, "bias": bias, "dilations": dilations, "groups": groups}
        options = {"dilation": dilations, "groups": groups}
        yield Call(shared | {"strides": strides}, layer(x, weight, bias, strides, **options))
        custom = shared | {"strides": strides, "pad_type": "custom", "pad": both_sides(pad)}
        yield Call(custom, layer(x, weight, bias, strides, pad, **options))
        if op == "conv_transpose":
            longer = layer(x, weight, bias, strides, pad, [stride - 1 for stride in strides], **options)
            yield Call(custom | {"output_shape": list(longer.shape)}, longer)
            continue
        yield Call(shared | {"pad_type": "same"}, layer(x, weight, bias, 1, "same", **options))
        spatial = list(range(2, x.ndim))
        mirrored = layer(x.flip(spatial), weight.flip(spatial), bias, 1, "same", **options).flip(spatial)
        yield Call(shared | {"pad_type": "same_lower"}, mirrored)


@cases("conv", "conv_transpose")
def strided_same_padding(op, draw):
    image = draw.floats((1, 2, 2 * draw.int(2, 5))).requires_grad_()
    weight = draw.floats((3, 2, 5))
    features = functional.conv1d(functional.pad(image, (1, 2)), weight, stride=2)
    shared = {"weight": weight, "strides": [2], "pad_type": "same"}
    if op == "conv":
        yield Call({"x": image.detach()} | shared, features)
    else:
        upstream = draw.floats(features.shape)
        yield Call({"x": upstream} | shared, torch.autograd.grad(features, image, upstream)[0])


@cases("max_pool", "avg_pool")
def pooling(op, draw):
    for rank, ceil_mode in ((1, False), (1, True), (2, False), (2, True), (3, False)):
        x = draw.floats((1, 2, *draw.ints(rank, 5, 9)))
        sizes, strides, pad = draw.ints(rank, 3, 4), draw.ints(rank, 1, 3), draw.ints(rank, 0, 1)
        layer = getattr(functional, f"{op}{rank}d")
        shared = {"x": x, "kernel_sizes": sizes, "strides": strides, "ceil_mode": ceil_mode}

        def pooled(pad, x=x, sizes=sizes, strides=strides, ceil_mode=ceil_mode, layer=layer):
            result = layer(x, sizes, strides, pad, ceil_mode=ceil_mode)
            if op == "max_pool" or not ceil_mode:
                return result
            # The overhang counts as padding does, so every sum is divided by the whole window.
            padded = functional.pad(x, [n for p, k in zip(pad[::-1], sizes[::-1], strict=True) for n in (p, p + k)])
            return layer(padded, sizes, strides)[tuple(map(slice, result.shape))]

        yield Call(shared | {"pad_type": "valid"}, pooled([0] * rank))
        custom = shared | {"pad_type": "custom", "pad": both_sides(pad)}
        yield Call(custom, pooled(pad))
        if op == "avg_pool":
            expected = layer(x, sizes, strides, pad, ceil_mode, count_include_pad=False)
            yield Call(custom | {"exclude_padding_from_average": True}, expected)


@cases("l2_pool")
def l2_pool(op, draw):
    x, sizes, strides = draw.floats((1, 2, 7, 8)), draw.ints(2, 1, 3), draw.ints(2, 1, 3)
    expected = functional.lp_pool2d(x, 2, sizes, strides)
    yield Call({"x": x, "kernel_sizes": sizes, "strides": strides, "pad_type": "valid"}, expected)


@cases("upsample_nearest_neighbor", "upsample_bilinear")
@cases("torch_upsample_nearest_neighbor", "torch_upsample_bilinear")
def upsample(op, draw):
    x, (height, width) = draw.floats(draw.shape(4)), draw.ints(2, 1, 12)
    if op.startswith("torch"):
        arguments = {"x": x, "output_height": height, "output_width": width}
    else:
        factors = (height + 1e-4) / x.shape[2], (width + 1e-4) / x.shape[3]
        arguments = {"x": x, "scale_factor_height": factors[0], "scale_factor_width": factors[1]}
    if "nearest" in op:
        yield Call(arguments, functional.interpolate(x, (height, width)))
        return
    for align in (False, True):
        expected = functional.interpolate(x, (height, width), mode="bilinear", align_corners=align)
        yield Call(arguments | {"align_corners": align}, expected)


@cases("resize_bilinear")
def sampling_grids(op, draw):
    ends = draw.floats((2,))
    for mode, points in {
        "DEFAULT": [0, 0.4, 0.8, 1, 1],
        "OFFSET_CORNERS": [0.1, 0.3, 0.5, 0.7, 0.9],
        "UNALIGN_CORNERS": [0, 0.1, 0.5, 0.9, 1],
        "STRICT_ALIGN_CORNERS": [0, 0.25, 0.5, 0.75, 1],
        "ALIGN_CORNERS": [0.5],
    }.items():
        arguments = {"x": ends[None, None], "target_size_width": len(points), "sampling_mode": mode}
        yield Call(arguments, np.interp(points, [0, 1], ends)[None, None])
    masked = {"x": torch.tensor([[[1.0, -np.inf]]]), "target_size_width": 3, "sampling_mode": "STRICT_ALIGN_CORNERS"}
    yield Call(masked, torch.tensor([[[1.0, -np.inf, -np.inf]]]))


@cases("resize", "resize_nearest_neighbor")
def resize(op, draw):
    x = draw.floats(draw.shape(4))
    height, width = x.shape[2] * draw.int(1, 3), x.shape[3] * 2 + 1
    nearest = functional.interpolate(x, (height, width), mode="nearest-exact")
    if op == "resize_nearest_neighbor":
        yield Call({"x": x, "target_size_height": height, "target_size_width": width}, nearest)
        return
    shared = {"x": x, "resized_dims": np.uint32(2)}
    yield Call(shared | {"shape": [height, width], "interpolation_mode": "NEAREST_NEIGHBOR"}, nearest)
    linear = functional.interpolate(x, (x.shape[2], width), mode="bilinear")
    yield Call(shared | {"shape": [1, 0, width], "sampling_mode": "UNALIGN_CORNERS"}, linear)


@cases("resample")
def resample(op, draw):
    x, grid = draw.floats((2, *draw.shape(3))), draw.floats((2, 3, 4, 2), -2, 2)
    for mode, padding, align in itertools.product(("bilinear", "nearest"), ("zeros", "border", "reflection"), (0, 1)):
        padding_mode = {"zeros": "constant", "reflection": "reflection" if align else "symmetric"}.get(padding, padding)
        from_zero = draw.flag()
        arguments = {
            "x": x,
            "coordinates": (grid + 1) / 2 if from_zero else grid,
            "coordinates_mode": "normalized_zero_to_one" if from_zero else "normalized_minus_one_to_one",
            "sampling_mode": mode,
            "padding_mode": padding_mode,
            "padding_value": 2.0,
            "align_corners": bool(align),
        }
        yield Call(arguments, functional.grid_sample(x - 2, grid, mode, padding, bool(align)) + 2)


@cases("affine")
def affine(op, draw):
    x, matrix, (height, width) = draw.floats((2, *draw.shape(3))), draw.floats((1, 6), -1, 1), draw.shape(2)
    rows, columns = torch.meshgrid(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width), indexing="ij")
    grid = torch.stack([columns, rows, torch.ones_like(rows)], -1) @ matrix.reshape(2, 3).T
    arguments = {
        "x": x,
        "transform_matrix": matrix,
        "output_height": height,
        "output_width": width,
        "sampling_mode": "bilinear",
        "padding_mode": "constant",
        "padding_value": 0.0,
        "coordinates_mode": "normalized_minus_one_to_one",
        "align_corners": True,
    }
    yield Call(arguments, functional.grid_sample(x, grid.expand(2, -1, -1, -1), align_corners=True))


def mil_weights(layer, gate_order, torch_suffix="", mil_suffix=""):
    """A torch layer's parameters with the gates in MIL's order. The hidden bias must be zero."""

    def reordered(name):
        gates = getattr(layer, f"{name}_l0{torch_suffix}").chunk(len(gate_order))
        return torch.cat([gates[gate] for gate in gate_order])

    names = {"weight_ih": "weight_ih", "weight_hh": "weight_hh", "bias": "bias_ih"}
    return {mil + mil_suffix: reordered(name) for mil, name in names.items()}


def randomized(layer, draw):
    for name, parameter in layer.named_parameters():
        parameter.data = draw.floats(parameter.shape, -1, 1) * ("bias_hh" not in name)
    return layer


@cases("resample", "resize_nearest_neighbor")
def ties(op, draw):
    """The answers of coremltools' own op tests."""
    x = torch.tensor([[[[11.0, 22.0], [33.0, 44.0]]]])
    if op == "resize_nearest_neighbor":
        yield Call({"x": x, "target_size_height": 3, "target_size_width": 2}, x[:, :, [0, 1, 1]])
        return
    modes = {"sampling_mode": "nearest", "padding_mode": "symmetric", "coordinates_mode": "normalized_zero_to_one"}
    arguments = {"x": x, "coordinates": torch.tensor([[[[3.5, 1.2]]]]), "padding_value": 0.0, "align_corners": False}
    yield Call(arguments | modes, x[..., 1:, :1])


@cases("gru")
def gru(op, draw):
    steps, batch, features, width = draw.shape(4)
    layer = randomized(torch.nn.GRU(features, width), draw)
    layer.bias_hh_l0.data = draw.floats((3 * width,))
    x, start = draw.floats((steps, batch, features)), draw.floats((batch, width))
    w_x, w_h, b_x, b_h = (torch.cat([p.detach().chunk(3)[gate] for gate in (0, 2, 1)]) for p in layer.parameters())
    shared = {"x": x, "initial_h": start, "weight_ih": w_x, "weight_hh": w_h, "output_sequence": True}
    sequence, last = layer(x, start[None])
    yield Call(shared | {"input_bias": b_x, "bias": b_h, "reset_after": True}, [sequence, last[0]], target.iOS18)
    (w_reset, w_new, w_update), states = w_h.chunk(3), [start]
    for reset, new, update in (functional.linear(step, w_x, b_x).chunk(3, -1) for step in x.flip(0)):
        h = states[-1]
        candidate = (new + ((reset + h @ w_reset.T).sigmoid() * h) @ w_new.T).tanh()
        states.append(candidate.lerp(h, (update + h @ w_update.T).sigmoid()))
    yield Call(shared | {"bias": b_x, "direction": "reverse"}, [torch.stack(states[1:]), states[-1]], target.iOS15)


@cases("rnn")
def rnn(op, draw):
    steps, batch, features, width = draw.shape(4)
    layer = randomized(torch.nn.RNN(features, width), draw)
    x, start = draw.floats((steps, batch, features)), draw.floats((batch, width))
    shared = {"x": x, "initial_h": start} | mil_weights(layer, [0])
    sequence, last = layer(x, start[None])
    yield Call(shared | {"output_sequence": True}, [sequence, last[0]], target.iOS15)
    _, last = layer(x.flip(0), start[None])
    yield Call(shared | {"direction": "reverse"}, [last, last[0]])


@cases("lstm")
def lstm(op, draw):
    steps, batch, features, width = draw.shape(4)
    for directions in (1, 2):
        layer = randomized(torch.nn.LSTM(features, width, bidirectional=directions == 2), draw)
        x, (hidden, cell) = draw.floats((steps, batch, features)), draw.floats((2, directions, batch, width))
        arguments = {"x": x, "initial_h": torch.cat([*hidden], -1), "initial_c": torch.cat([*cell], -1)}
        arguments |= mil_weights(layer, [0, 1, 3, 2])
        if directions == 2:
            arguments |= mil_weights(layer, [0, 1, 3, 2], "_reverse", "_back") | {"direction": "bidirectional"}
        sequence, states = layer(x, (hidden, cell))
        hidden, cell = (torch.cat([*state], -1) for state in states)
        yield Call(arguments | {"output_sequence": True}, [sequence, hidden, cell])
        yield Call(arguments, [hidden[None], hidden, cell])


@cases("lstm")
def peephole_and_clip(op, draw):
    x, start, peephole = draw.floats((1, 4, 1)), draw.floats((4, 1)), draw.floats((3,))
    cell = (x[0] + peephole[1] * start).sigmoid() * start + (x[0] + peephole[0] * start).sigmoid() * x[0].tanh()
    cell = cell.clamp(-0.5, 0.5)
    hidden = (x[0] + peephole[2] * cell).sigmoid() * cell.tanh()
    weights = {"weight_ih": torch.ones(4, 1), "weight_hh": torch.zeros(4, 1), "peephole": peephole, "clip": 0.5}
    yield Call({"x": x, "initial_h": start, "initial_c": start} | weights, [hidden[None], hidden, cell])
