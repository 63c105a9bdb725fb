"""Resizing, and the helpers that resample an axis."""

import math

import pytest
import torch

from engine.graph.facts.shape_functions import as_fraction
from engine.graph.rewriting.decompositions import resampling, resizing
from tests.graph.decompositions.support import assert_same, result_of
from tests.models import values

IMAGE = values(1, 2, 5, 7)
each_ratio = pytest.mark.parametrize(("size", "factors"), [([3, 16], None), ([1, 2], None), (None, [1.5, 0.6])])
each_alignment = pytest.mark.parametrize("align_corners", [False, True])


@each_ratio
@pytest.mark.parametrize(("op", "exact"), [("upsample_nearest2d", False), ("_upsample_nearest_exact2d", True)])
def test_nearest(op, exact, size, factors):
    assert_same(
        lambda aten, x: getattr(aten, op).vec(x, size, factors),
        lambda x: resizing.resize_nearest(x, size, factors, exact=exact),
        IMAGE,
        dynamic=[7],
    )


@each_ratio
@each_alignment
@pytest.mark.parametrize(
    ("op", "resize"),
    [
        ("upsample_bilinear2d", resizing.resize_linear),
        ("upsample_bicubic2d", resizing.resize_cubic),
        ("_upsample_bilinear2d_aa", lambda *args: resizing.resize_antialiased(*args, cubic=False)),
        ("_upsample_bicubic2d_aa", lambda *args: resizing.resize_antialiased(*args, cubic=True)),
    ],
    ids=["linear", "cubic", "antialiased linear", "antialiased cubic"],
)
def test_interpolation(op, resize, size, factors, align_corners):
    found = result_of(lambda x: resize(x, size, factors, align_corners), IMAGE, dynamic=[7] * (size == [3, 16]))
    torch.testing.assert_close(found, getattr(torch.ops.aten, op).vec(IMAGE, size, align_corners, factors))


def test_a_volume_is_resized_to_a_size_that_is_known_only_at_run_time():
    volume = values(1, 1, 2, 3, 5)
    found = result_of(lambda x: resizing.resize_linear(x, [3, 1, x.shape[4] + 2], None, False), volume, dynamic=[5])
    torch.testing.assert_close(found, torch.ops.aten.upsample_trilinear3d.vec(volume, [3, 1, 7], False, None))


@pytest.mark.parametrize(
    ("call", "factors"),
    [
        (lambda aten, x: aten._upsample_bicubic2d_aa.vec(x, [1, 4], False, None), []),
        (lambda aten, x: aten.upsample_bilinear2d.vec(x, None, False, [1.7, 0.6]), [1.7, 0.6]),
        (lambda aten, x: aten.upsample_bilinear2d.default(x, [8, 4], False, 1.7, 0.6), [1.7, 0.6]),
    ],
)
def test_stored_weights(call, factors):
    assert_same(call, lambda x: resizing.resize_by_stored_weights(x.builder, x, factors), IMAGE)


@pytest.mark.parametrize("factors", [[2.01, 1.3], [0.3, 0.5]])
def test_stored_positions(factors):
    assert_same(
        lambda aten, x: aten.upsample_nearest2d.vec(x, None, factors),
        lambda x: resizing.resize_by_stored_positions(x.builder, x),
        IMAGE,
    )


def test_a_scale_factor_is_a_fraction_only_if_it_rounds_as_the_float_does():
    assert [as_fraction(factor) for factor in (2.0, 1.5, 0.6, 1 / 3)] == [(2, 1), (3, 2), (3, 5), (1, 3)]
    # 90 * 0.7 is just below 63.
    assert [as_fraction(factor) for factor in (0.7, math.pi, math.inf)] == [None] * 3
    with pytest.raises(ValueError, match="not a plain fraction"):
        result_of(lambda x: resizing.resize_linear(x, None, [0.7, 1.0], False), IMAGE)


def test_each_resampling_helper_skips_an_axis_of_none():
    x, index, matrix = values(2, 3, 4), torch.tensor([2, 0]), values(2, 3)
    assert torch.equal(result_of(lambda x, i: resampling.gathered(x, [i, None]), x, index), x[:, index])
    torch.testing.assert_close(result_of(lambda x, m: resampling.multiplied(x, [m, None]), x, matrix), matrix @ x)
    found = result_of(
        lambda x, i, w: resampling.interpolated(x, [[[i, w], [i * 0, 1 - w]], None]), x, index, x[0, 0, :2]
    )
    torch.testing.assert_close(found, torch.lerp(x[:, :1], x[:, index], x[0, 0, :2, None]))
    mask = torch.tensor([[True, True, False], [False, False, True]])
    found = result_of(lambda x, m: resampling.window_maxima(x, [m, None]), x, mask)
    assert torch.equal(found, torch.stack([x[:, :2].amax(1), x[:, 2]], 1))


def test_only_infinities_are_made_finite():
    found = result_of(resampling.without_infinities, torch.tensor([-math.inf, 1e9, 0.5, math.inf]))
    assert found.tolist() == [-30000, 1e9, 0.5, 30000]
