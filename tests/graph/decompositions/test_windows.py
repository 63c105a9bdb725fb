"""Pooling, padding, and ops that cut an image into windows."""

import math

import pytest
import torch
import torchvision

from engine.graph.rewriting.decompositions import deformable_convolution, padding, pooling, windows
from engine.language.expressions.frame import OutOfSteps
from tests.graph.decompositions.support import assert_same, operand_of, result_of
from tests.models import values

IMAGE = values(2, 3, 6, 7)


@pytest.mark.parametrize(
    "x", [IMAGE, (IMAGE[0] * 3).long(), torch.full((1, 6, 7), -math.inf)], ids=["floats", "ties", "-inf"]
)
@pytest.mark.parametrize(
    ("sizes", "ceil_mode"), [(([3, 2], [2, 2], [1, 0], [1, 2]), True), (([2, 3], [1, 3], [1, 1], [2, 1]), False)]
)
def test_max_pool_by_slices(x, sizes, ceil_mode):
    assert_same(
        lambda aten, x: aten.max_pool2d_with_indices(x, *sizes, ceil_mode),
        lambda x: pooling.max_pool_by_slices(x, *sizes, x.builder.result.shape[-2:]),
        x,
    )


@pytest.mark.parametrize("size", [[4, 3], [1, 9], [6, 7]])
@pytest.mark.parametrize(
    ("op", "pool", "dynamic"),
    [
        (torch.nn.functional.adaptive_max_pool2d, pooling.adaptive_max_by_slices, []),
        (torch.nn.functional.adaptive_max_pool2d, pooling.adaptive_max_by_masks, [7]),
        (torch.nn.functional.adaptive_avg_pool2d, pooling.adaptive_mean_by_masks, [7]),
    ],
    ids=["slices", "masks", "mean"],
)
def test_adaptive_pools(op, pool, dynamic, size):
    torch.testing.assert_close(result_of(lambda x: pool(x, size), IMAGE, dynamic=dynamic), op(IMAGE, size))


def test_a_dynamic_axis_is_pooled_to_one_by_a_slice():
    found = result_of(lambda x: pooling.adaptive_max_by_slices(x, [1]), IMAGE[0], dynamic=[7])
    assert torch.equal(found, IMAGE[0].amax(-1, True))


def test_a_decomposition_cannot_add_ops_without_end(monkeypatch):
    monkeypatch.setattr("engine.limits.REPLACEMENT_OPS", 20)
    with pytest.raises(OutOfSteps, match="may add 20 ops"):
        result_of(lambda x: pooling.adaptive_max_by_slices(x, [10**12]), IMAGE)


@pytest.mark.parametrize("x", [IMAGE, values(2, 2, 5, 4, 3)])
def test_adaptive_mean_of_volume(x):
    assert_same(
        lambda aten, x: aten.adaptive_avg_pool3d(x, [2, 5, 1]),
        lambda x: pooling.adaptive_mean_of_volume(x, [2, 5, 1]),
        x,
    )


def test_a_masked_sum_is_a_product_and_its_count_expands_nothing():
    x, mask = values(2, 5, 3), (values(2, 5, 1) > 0).long()
    assert_same(
        lambda aten, x, mask: aten.sum(x * mask, [0, 1]),
        lambda x, mask: pooling.sum_as_product([x, mask], [0, 1], False, 1),
        x,
        mask,
        dynamic=[5],
    )
    built = assert_same(
        lambda aten, mask: aten.clone(aten.sum(aten.expand(mask, [-1, -1, 3]), [1])),
        lambda mask: pooling.sum_before_expand(operand_of(mask, 0), operand_of(mask, 0, 0), [1]),
        mask,
        dynamic=[5],
    )
    assert built.ran()[0].args[0].op == "placeholder" and built.ran()[0].target is torch.ops.aten.sum.dim_IntList


@pytest.mark.parametrize(
    ("x", "pad", "value"),
    [
        (values(2, 7), lambda n: [n - 9, 10 - n, 1, 0], 0.5),
        (torch.arange(7), lambda n: [2, 12 - n], -3),
        # These only crop, so torch lets their values pass.
        (torch.arange(7), lambda n: [0, 3 - n], -math.inf),
        (values(7).half(), lambda n: [0, 3 - n], -1e9),
    ],
)
def test_pad_by_gather(x, pad, value):
    assert_same(
        lambda aten, x: aten.constant_pad_nd(x, pad(x.shape[-1]), value),
        lambda x: padding.pad_by_gather(x.builder, x, pad(x.shape[-1]), value),
        x,
        dynamic=[7],
    )


@pytest.mark.parametrize("geometry", [([3, 2], [1, 2], [1, 0], [2, 1]), ([1, 2], [1, 1], [0, 0], [4, 3])])
def test_im2col_and_col2im(geometry):
    columns = torch.ops.aten.im2col(IMAGE, *geometry)
    found = result_of(lambda x: windows.im2col(x, *geometry), IMAGE, dynamic=[7])
    assert torch.equal(found.reshape(columns.shape), columns)
    found = result_of(lambda x: windows.col2im(x, [6, 7], *geometry), columns)
    torch.testing.assert_close(found.reshape(IMAGE.shape), torch.ops.aten.col2im(columns, [6, 7], *geometry))


@pytest.mark.parametrize("reach", [0.7, 20])
def test_deformed_patches(reach):
    x, weight, offset, mask = values(2, 4, 4, 5), values(3, 4, 3, 2), values(2, 24, 2, 3) * reach, values(2, 12, 2, 3)
    geometry = [[2, 1, 1], [1, 0, 2]]
    patches = result_of(
        lambda *given: deformable_convolution.deformed_patches(*given, [3, 2], geometry, 2), x, offset, mask
    )
    wanted = torchvision.ops.deform_conv2d(x, offset, weight, None, *zip(*geometry, strict=True), mask)
    torch.testing.assert_close(torch.conv2d(patches, weight.view(3, -1, 1, 1)), wanted)
