"""Cases for layout, slicing, gathering, scattering, selection and creation."""

import operator

import numpy as np
import torch
from coremltools import target
from torch.nn import functional

from tests.numerics.interpreter.support import Call, cases


@cases("reshape")
def reshape(op, draw):
    x = draw.floats(draw.shape(3))
    yield Call({"x": x, "shape": [-1, x.shape[0]]})
    yield Call({"x": x, "shape": [0, -1, 1]}, x.flatten(1)[..., None], target.iOS15)
    yield Call({"x": x, "shape": [-1, 0]}, x.flatten(0, 1))
    yield Call({"x": x, "shape": [0, 0, -1, 0]}, x[None])


@cases("reshape_like")
def reshape_like(op, draw):
    a, b, c = draw.shape(3)
    x, references = draw.floats((a * b * c,)), (draw.floats((a, 2)), draw.floats((3, b, c)))
    arguments = {"x": x, "ref_tensors": references, "begins": (0, 1), "ends": (1, 0), "end_masks": (False, True)}
    yield Call(arguments, x.reshape(a, b, c))


@cases("flatten2d", "expand_dims", "squeeze", "transpose", "reverse", "tile", "crop", "sliding_windows")
def rearrangement(op, draw):
    x = draw.floats((draw.int(2, 4), 1, *draw.ints(2, 4, 6)))
    yield from {
        "flatten2d": [Call({"x": x, "axis": draw.int(1, 3)})],
        "expand_dims": [Call({"x": x[0], "axes": [-1, draw.int(0, 3)]})],
        "squeeze": [Call({"x": x}), Call({"x": x, "axes": [0, -3]}, x[:, 0])],
        "transpose": [Call({"x": x, "perm": draw.rng.permutation(4).tolist()})],
        "reverse": [Call({"x": x}), Call({"x": x, "axes": [0, -1]})],
        "tile": [Call({"x": x, "reps": draw.ints(4, 1, 2)})],
        "crop": [Call({"x": x, "crop_height": [1, 2], "crop_width": [2, 0]}, x[..., 1:-2, 2:])],
        "sliding_windows": [
            Call(
                {"x": x, "axis": 2, "size": 2, "stride": 2},
                torch.stack([x[:, :, start : start + 2] for start in range(0, x.shape[2] - 1, 2)], 2),
            )
        ],
    }[op]


@cases("reverse_sequence")
def reverse_sequence(op, draw):
    x = draw.floats(draw.shape(2))
    lengths = draw.ints(len(x), 0, x.shape[1])
    expected = np.array([row[:n][::-1] + row[n:] for row, n in zip(x.tolist(), lengths, strict=True)])
    yield Call({"x": x, "lengths": lengths, "seq_axis": 1, "batch_axis": 0}, expected)


@cases("concat", "stack")
def join(op, draw):
    values = tuple(draw.floats((3, *draw.shape(2))))
    yield Call({"values": values, "axis": draw.axis(values[0])})
    yield Call({"values": (1, 2), "axis": 0}, np.array([1, 2]))
    if op == "concat":
        expected = torch.stack([value[row] for row in range(len(values[0])) for value in values])
        yield Call({"values": values, "axis": -2, "interleave": True}, expected)


@cases("split")
def split(op, draw):
    x = draw.floats((draw.int(1, 3), 6))
    yield Call({"x": x, "axis": -1, "num_splits": draw.int(2, 3)})
    yield Call({"x": x, "axis": 1, "split_sizes": [1, 3, 2]})


@cases("pad")
def pad(op, draw):
    x = draw.floats((2, 4, 5))
    for mode in ("constant", "reflect", "replicate"):
        yield Call({"x": x, "pad": draw.ints(4, 0, 3), "mode": mode, "constant_val": 1.5})


@cases("pixel_shuffle", "pixel_unshuffle", "depth_to_space", "space_to_depth", "batch_to_space", "space_to_batch")
def blocks(op, draw):
    size = draw.int(2, 3)
    image = draw.floats((2, 3, 2 * size, 3 * size))
    phases = [image[..., row::size, column::size] for row in range(size) for column in range(size)]
    by_channel, by_phase, by_batch = torch.stack(phases, 2).flatten(1, 2), torch.cat(phases, 1), torch.cat(phases)
    margins, inner = np.array([[1, 0], [0, 2]], np.int32), image[..., 1:, :-2]
    kept = functional.pad(torch.ones_like(inner), (0, 2, 1, 0))
    kept = torch.cat([kept[..., row::size, column::size] for row in range(size) for column in range(size)])
    yield {
        "pixel_shuffle": Call({"x": by_channel, "upscale_factor": size}, image),
        "pixel_unshuffle": Call({"x": image, "downscale_factor": np.uint32(size)}, by_channel),
        "depth_to_space": Call({"x": by_phase, "block_size": size}, image),
        "space_to_depth": Call({"x": image, "block_size": size}, by_phase),
        "batch_to_space": Call({"x": by_batch, "block_shape": [size, size], "crops": margins}, inner),
        "space_to_batch": Call({"x": inner, "block_shape": [size, size], "paddings": margins}, by_batch * kept),
    }[op]


@cases("slice_by_index", "slice_update", "torch_tensor_assign")
def slices(op, draw):
    x = draw.floats(draw.ints(3, 5, 7))
    first, step, row = draw.int(0, 2), draw.int(1, 3), draw.int(-3, 3)
    for index in (np.s_[first:-1:step, :3, -2:], np.s_[row, ::-step, 4:first:-1], np.s_[::step, row, first]):
        spans = [item if isinstance(item, slice) else slice(item, 0) for item in index]
        arguments = {
            "x": x,
            "begin": [1 if span.start is None else span.start for span in spans],
            "end": [1 if span.stop is None else span.stop for span in spans],
            "stride": [span.step or 1 for span in spans],
            "begin_mask": [span.start is None for span in spans],
            "end_mask": [span.stop is None for span in spans],
            "squeeze_mask": [isinstance(item, int) for item in index],
        }
        if op == "slice_by_index":
            yield Call(arguments)
            continue
        expected = x.numpy().copy()
        expected[index] = update = draw.floats(expected[index].shape)
        yield Call(arguments | {"update" if op == "slice_update" else "updates": update}, expected)


@cases("slice_by_size")
def slice_by_size(op, draw):
    yield Call({"x": draw.floats((5, 6, 4)), "begin": [*draw.ints(2, 0, 2), -3], "size": [draw.int(1, 3), -1, 2]})


@cases("gather")
def gather(op, draw):
    x = draw.floats((2, 3, 4, 3))
    yield Call({"x": x, "indices": draw.integers(draw.shape(2), -2, 1), "axis": draw.axis(x)}, opset=target.iOS15)
    yield Call({"x": x, "indices": 1, "axis": -1}, x[..., 1])
    indices = draw.integers((2, 5), 0, 3)
    expected = torch.stack([entry[:, chosen] for entry, chosen in zip(x, indices, strict=True)])
    yield Call({"x": x, "indices": indices, "axis": 2, "batch_dims": 1}, expected)


@cases("gather_along_axis")
def gather_along_axis(op, draw):
    x = draw.floats()
    yield Call({"x": x, "indices": draw.integers(x.shape, -2, 1), "axis": draw.axis(x)}, opset=target.iOS16)


@cases("gather_nd")
def gather_nd(op, draw):
    x, indices = draw.floats((3, *draw.shape(3))), draw.integers((3, 4, 2), 0, 1)
    first, second = indices.unbind(-1)
    yield Call({"x": x, "indices": indices - 2}, x[first - 2, second - 2], target.iOS15)
    expected = torch.stack([x[entry][first[entry], second[entry]] for entry in range(3)])
    yield Call({"x": x, "indices": indices, "batch_dims": 1}, expected)


@cases("scatter", "scatter_along_axis", "scatter_nd")
def scatter(op, draw):
    combiners = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
    combiners |= {"max": max, "min": min, "update": lambda old, new: new}
    data = draw.floats(draw.shape(2))
    updates = draw.floats((len(data), 4), low=0.5)
    indices = draw.integers({"scatter": (4,), "scatter_nd": (*updates.shape, 2)}.get(op, updates.shape), 0, 1)
    destination = {
        "scatter": lambda row, column: (row, indices[column]),
        "scatter_along_axis": lambda row, column: (row, indices[row, column]),
        "scatter_nd": lambda row, column: tuple(indices[row, column]),
    }[op]
    for mode, combine in combiners.items():
        expected = data.clone()
        for source in np.ndindex(*updates.shape):
            expected[destination(*source)] = combine(expected[destination(*source)], updates[source])
        arguments = {"data": data, "indices": indices, "updates": updates, "mode": mode}
        yield Call(arguments | ({} if op == "scatter_nd" else {"axis": -1}), expected)


@cases("topk", "argsort")
def ordering(op, draw):
    x = draw.floats()
    for ascending in (False, True):
        yield Call({"x": x, "axis": draw.axis(x), "ascending": ascending} | ({"k": 2} if op == "topk" else {}))
    if op == "topk":
        yield Call({"x": x, "k": 2, "return_indices": False}, x.topk(2).values)


@cases("non_zero")
def non_zero(op, draw):
    yield Call({"x": draw.integers(draw.shape(3), -1, 1)})


@cases("non_maximum_suppression")
def non_maximum_suppression(op, draw):
    # The first two boxes overlap heavily, and the last is apart.
    boxes = torch.tensor([[[0, 0, 4, 4], [0.5, 0, 4, 4], [9, 9, 2, 2]]]) + draw.floats((1, 3, 4), 0, 0.1)
    scores = torch.tensor([[[0.6], [0.9], [0.3]]])
    kept = [torch.cat([values[:, 1:], 0 * values[:, :1]], 1) for values in (boxes, scores)]
    indices, shared = np.array([[1, 2, -1]]), {"iou_threshold": 0.5, "max_boxes": 3}
    arguments = {"boxes": boxes, "scores": scores, "score_threshold": 0.1} | shared
    yield Call(arguments, [*kept, indices, np.array([2])], target.iOS15)
    yield Call({"boxes": boxes.mT, "scores": scores.mT} | shared, [kept[0].mT, kept[1].mT, indices])


@cases("fill", "fill_like")
def fill(op, draw):
    for value in (1.5, 7, True):
        yield Call(({"shape": draw.shape()} if op == "fill" else {"ref_tensor": draw.floats()}) | {"value": value})


@cases("range_1d")
def range_1d(op, draw):
    yield Call({"start": draw.int(-3, 3), "end": draw.int(5, 12), "step": draw.int(1, 3)})
    yield Call({"start": 2.0, "end": -float(draw.int(1, 3)), "step": -0.75})


@cases("one_hot")
def one_hot(op, draw):
    indices = draw.integers(draw.shape(2), 0, 3)
    arguments = {"indices": indices, "one_hot_vector_size": 4, "axis": 1, "on_value": 3.0, "off_value": 1.0}
    yield Call(arguments, functional.one_hot(indices.long(), 4).mT * 2 + 1)
