"""The general helpers, and the decompositions that move elements."""

import pytest
import torch
import torchvision
from coremltools import target
from torch.nn import functional

from engine.backend.coreml.conversion import helpers
from engine.backend.coreml.conversion.decompositions import (
    attention,
    device_workarounds,
    indexing,
    non_maximum_suppression,
    padding,
    windows,
)
from engine.backend.coreml.conversion.tensors import call
from engine.backend.coreml.weights.constexpr_ops import dequantized, palettized
from tests.backend.decompositions.support import assert_gives, count_of, stored
from tests.models import values

X = values(2, 3, 7)
INDEX = torch.tensor([[2, -1], [0, 1]])

HELPERS = {
    "where": (torch.where(X > 0, 1.0, X[0, 0]), lambda x: helpers.where(x > 0, 1.0, stored(X[0, 0]))),
    "reshape to rank 0": (X[0, 0, 0], lambda x: helpers.reshape(helpers.cropped(x, [1, 1, 1]), [])),
    "broadcast": (X.expand(4, 2, 3, 7), lambda x: helpers.broadcast(x, [4, *x.shape])),
    "fill": (torch.full([2, 7], 7), lambda x: helpers.fill([2, x.shape[2]], x.shape[2], "int64")),
    "from_start": (INDEX % 7, lambda x: helpers.from_start(stored(INDEX), x.shape[2])),
    "cut": (X[..., 1::2], lambda x: helpers.cut(x, -1, 1, None, 2)),
    "cropped": (X[:1, :, :5], lambda x: helpers.cropped(x, [1, -1, x.shape[2] - 2])),
    "affine": (X * X + X, lambda x: helpers.affine(helpers.affine(x, x, None), None, x)),
    "pad_exactly": (
        functional.pad(X, [2, -1, -1, 1], value=0.5),
        lambda x: helpers.pad_exactly(x, [2, -1, -1, 1], 0.5),
    ),
    "pad_at_run_time": (
        functional.pad(X, [1, 3, 2, 0], value=0.5),
        lambda x: padding.pad_at_run_time(x, [1, 10 - x.shape[2], 2, 0], 0.5),
    ),
    "diagonal": (X.diagonal(-1, 1, 0), lambda x: indexing.diagonal(x, -1, 1, 0, 2)),
    "adaptive_mean": (
        functional.adaptive_avg_pool2d(X, [2, 1]),
        lambda x: windows.adaptive_mean(windows.adaptive_mean(x, -1, 1), 1, 2),
    ),
    "windows": (X.unfold(2, 4, 2), lambda x: windows.windows(x, 2, 4, 2)),
}


@pytest.mark.parametrize("dynamic", [[], [7]], ids=["static", "dynamic"])
@pytest.mark.parametrize("case", HELPERS)
def test_on_static_and_dynamic_sizes(case, dynamic):
    assert_gives(*HELPERS[case], X, dynamic=dynamic)


def test_wide_windows_are_gathered():
    x = values(50, 2)
    assert count_of("gather", assert_gives(x.unfold(0, 37, 5), lambda x: windows.windows(x, 0, 37, 5), x)) == 1


@pytest.mark.parametrize("offset", [0, 5, -1])
def test_diagonal(offset):
    wanted = X.diagonal(offset, -2, -1)
    assert_gives(wanted, lambda x: indexing.diagonal(x, offset, -2, -1, wanted.shape[-1]), X)


@pytest.mark.parametrize("layout", [([2, 3], [1, 2], 1), ([4], [0], 5), ([], [], 3)])
def test_as_strided(layout):
    assert_gives(X.as_strided(*layout), lambda x: indexing.as_strided(x, *layout), X)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(("dims", "shape"), [([2], (3, 2, 2)), ([1, 2], (2, 2, 2)), ([0, 2], (3,))])
def test_put(dims, shape, accumulate):
    index, update = torch.tensor([[0, 0], [1, 1]]), values(*shape)
    last = torch.tensor([[2, -1], [0, 1]])

    def indices(index, last):
        return [None if dim not in dims else last if dim == 2 else index for dim in range(3)]

    wanted = torch.ops.aten.index_put(X, indices(index, last), update, accumulate)
    assert_gives(wanted, lambda x, i, j, v: indexing.put(x, indices(i, j), v, accumulate), X, index, last, update)


@pytest.mark.parametrize(("mode", "reduce"), [("add", "sum"), ("mul", "prod"), ("max", "amax")])
def test_scattered_at_run_time_and_as_a_constant(mode, reduce):
    given = [X, torch.ones(2, 2, 7, dtype=torch.int64), values(2, 2, 7)]
    wanted = X.scatter_reduce(1, *given[1:], reduce)
    for dynamic in ([], [7]):
        assert_gives(wanted, lambda x, i, v: indexing.scattered(x, 1, i, v, mode), *given, dynamic=dynamic)
    assert_gives(wanted, lambda x: indexing.scattered(stored(X), 1, *map(stored, given[1:]), mode), X)


@pytest.mark.parametrize(("index", "gathers"), [([1, 3, 5], 0), ([[6, -1, 0], [2, 2, 4]], 3)])
def test_gather_in_pieces(index, gathers):
    index = torch.tensor(index)
    function = assert_gives(X[..., index], lambda x: indexing.gather_in_pieces(x, stored(index), -1, 2), X)
    assert count_of("gather", function) == gathers


@pytest.mark.parametrize(("lost", "gained"), [([0, 1], [1, 1]), ([2, 0], [1, 0])])
def test_with_output_padding(lost, gained):
    x, weight = values(1, 2, 4, 4), values(2, 3, 2, 3)
    wanted = functional.conv_transpose2d(x, weight, None, 2, lost, gained)
    assert_gives(
        wanted, lambda x: padding.with_output_padding(x, lost, gained), functional.conv_transpose2d(x, weight, None, 2)
    )


@pytest.mark.parametrize("shape", [(2, 3, 7), (1, 2, 3, 7), (1, 1, 2, 3, 7)])
def test_repeat_heads(shape):
    x = X.view(shape)
    assert_gives(x.repeat_interleave(3, -3), lambda x: attention.repeat_heads(x, 6), x, dynamic=[3])


def test_join_constants():
    def body(x):
        joined = device_workarounds.join_constants([stored(X), stored(-X), x, x, stored(X)], 1)
        assert [each.shape[1] for each in joined] == [6, 3, 3, 3]
        return call("concat", values=joined, axis=1)

    assert_gives(torch.cat([X, -X, X.cos(), X.cos(), X], 1), body, X.cos())


@pytest.mark.parametrize("opset", [target.iOS16, target.iOS17])
def test_nms_in_slots(opset):
    corners, scores = values(9, 2).abs() * 2, torch.cat([values(8), torch.tensor([-torch.inf])])
    boxes = torch.cat([corners, corners + 1], 1)
    kept = torchvision.ops.nms(boxes, scores, 0.3)
    wanted = functional.pad(kept, [0, 9 - len(kept)], value=-1)
    assert_gives(wanted, lambda b, s: non_maximum_suppression.nms_in_slots(b, s, 0.3, 9), boxes, scores, opset=opset)


@pytest.mark.parametrize("opset", [target.iOS16, target.iOS18])
def test_compressed_weights(opset):
    codes, scales, zeros = (
        torch.tensor([[0, 3, 1], [2, 2, 0]]),
        torch.tensor([[0.5], [0.25]]),
        torch.tensor([[1], [-2]]),
    )
    wanted = (codes - zeros) * scales
    assert_gives(wanted, lambda x: dequantized(stored(codes), [1, 3], stored(scales), stored(zeros)), X, opset=opset)
    palette = values(4)
    assert_gives(palette[codes], lambda x: palettized(stored(codes), stored(palette.view(1, 1, 4, 1))), X, opset=opset)
