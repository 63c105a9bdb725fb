"""Element-wise functions, reductions and norms."""

import math

import pytest
import torch
from torch.nn import functional

from engine.backend.coreml.conversion.decompositions import (
    bits,
    device_workarounds,
    elementwise,
    masks,
    normalization,
    reductions,
)
from tests.backend.decompositions.support import assert_gives, count_of, stored
from tests.models import values

aten = torch.ops.aten
NUMBERS = torch.tensor([-900.0, -3.0, -0.05, 0.0, 1e-4, 0.5, 1.0, 4.5, 900.0])


@pytest.mark.parametrize("scales", [(1, 1.0, 1), (0.5, 2.0, 3.0), (0.0, 1.5, -2.5), (0.01, 1.0, -0.05)])
def test_scaled_elu(scales):
    x = NUMBERS.clamp(-30)
    assert_gives(aten.elu(x, *scales), lambda x: elementwise.scaled_elu(x, *scales), x)


def test_inverse_hyperbolic_functions_of_numbers_whose_squares_overflow():
    x = torch.cat([NUMBERS, torch.tensor([1e30, -1e30])])
    assert_gives(x.asinh(), elementwise.asinh, x, atol=1e-7)
    assert_gives((x.abs() + 1).acosh(), elementwise.acosh, x.abs() + 1)
    assert_gives(torch.tensor([1, 7]).acosh(), elementwise.acosh, torch.tensor([1, 7]))


def test_atan2_on_the_axes_and_at_infinity():
    x = torch.tensor([-math.inf, -2.0, 0.0, 0.5, math.inf])
    assert_gives(torch.atan2(x[:, None], x), elementwise.atan2, x[:, None], x)


def test_fmod():
    x, y = torch.tensor([[-7.5], [7.5], [0.25], [70001]]), torch.tensor([2.0, -2.0, 3.0])
    assert count_of("mod", assert_gives(x.fmod(y), lambda x: elementwise.fmod(x, stored(y)), x)) == 0
    assert_gives(x.long().fmod(y.long()), elementwise.fmod, x.long(), y.long())
    y = torch.tensor([1e-6, -math.inf])
    assert_gives(x.fmod(y), elementwise.fmod, x, y, atol=0)


def test_bits():
    x = torch.tensor([0, 5, -7, 70001, -1, 2**31 - 1, -(2**31)])
    assert_gives(x[:, None] & x, bits.bitwise_and, x[:, None], x)
    assert_gives(x & 12, lambda x: bits.bitwise_and(x, 12), x)
    assert_gives(2 ** torch.arange(31), bits.power_of_two, torch.arange(31))


@pytest.mark.parametrize("x", [torch.tensor([[300.0, 0.0, -math.inf], [1.0, 1.0, 2.0]]), values(1, 70000) / 100])
@pytest.mark.parametrize("dynamic", [[], [3, 70000]])
def test_log_softmax_and_logsumexp(x, dynamic):
    function = assert_gives(
        x.log_softmax(-1), lambda x: reductions.log_softmax(x, -1, in_float16=True), x, dynamic=dynamic
    )
    # The terms of a sum that may be very long are made smaller, by a logarithm of their own.
    assert count_of("log", function) == 1 + bool(x.numel() > 60000 or dynamic)
    assert_gives(x.logsumexp(1), lambda x: reductions.logsumexp(x, [1], False), x, dynamic=[3])
    assert_gives(x.logsumexp((0, 1), True), lambda x: reductions.logsumexp(x, [], True), x)


def test_logsumexp_of_infinities():
    x = torch.tensor([[-math.inf, -math.inf], [math.inf, 0.0]])
    assert_gives(x.logsumexp(1), lambda x: reductions.logsumexp(x, [1], False), x)


@pytest.mark.parametrize("p", [0.5, 1.0, 2.0, 5.0, math.inf])
def test_pairwise_distances(p):
    x = values(2, 3, 4)
    assert_gives(torch.cdist(x, x[0], p), lambda x, y: reductions.pairwise_distances(x, y, p), x, x[0])


@pytest.mark.parametrize("axes", [[-1], [-2, -1]])
def test_rms_norm_and_the_statistics_of_a_layer_norm(axes):
    x = torch.stack([values(3, 4) * 900, values(3, 4) / 1000, torch.zeros(3, 4)])
    shape = x.shape[axes[0] :]
    assert_gives(functional.rms_norm(x, shape, eps=1e-6), lambda x: normalization.rms_norm(x, axes, 1e-6), x)
    wanted = aten.native_layer_norm(x, shape, None, None, 1e-3)
    assert_gives(wanted, lambda x: normalization.layer_norm_with_statistics(x, axes, None, None, 1e-3), x)


@pytest.mark.parametrize("shape", [(3, 4), (3, 4, 2, 2, 2)])
def test_group_norm(shape):
    x, weight, bias = values(*shape), values(4), values(4).cos()
    wanted = aten.native_group_norm(x, weight, bias, 3, 4, x[0, 0].numel(), 2, 1e-3)
    assert_gives(
        wanted,
        lambda x, w, b: normalization.group_norm(x, 2, w, b, 1e-3, statistics=True),
        x,
        weight,
        bias,
        dynamic=[3],
        atol=1e-4,
    )
    wanted = functional.group_norm(x, 2, eps=1e-3)
    assert_gives(wanted, lambda x: normalization.group_norm(x, 2, None, None, 1e-3, statistics=False), x)


@pytest.mark.parametrize(("is_affine", "in_halves"), [(False, False), (True, False), (True, True)])
def test_batch_norm(is_affine, in_halves):
    given = [values(2, 3, 2, 2, 2), values(3), values(3).exp(), *[values(3).cos(), values(3).sin()] * is_affine]

    def body(x, mean, variance, weight=None, bias=None):
        return normalization.batch_norm(x, mean, variance, weight, bias, 1e-3, in_halves=in_halves)

    assert_gives(functional.batch_norm(*given, eps=1e-3), body, *given)


def test_a_saturated_mask_is_finite_and_is_compared_as_it_was():
    lowest = torch.finfo(torch.float32).min
    mask = torch.tensor([[lowest, 1.0, -math.inf], [lowest, lowest, -math.inf]])
    saturated = torch.where(mask == lowest, -65504, mask)
    assert_gives(saturated, lambda x: masks.saturate(stored(mask)), mask)
    assert_gives(torch.stack([mask[0], saturated[1]]), lambda x: masks.saturate_masked_rows(stored(mask)), mask)
    assert_gives(mask.clamp(min=-65504), masks.saturate_at_run_time, mask)
    assert_gives(mask, masks.unsaturate, saturated)
    assert [masks.saturate(each) for each in (lowest, 2.0, None)] == [-65504, 2.0, None]


def test_a_saturated_mask_absorbs_finite_scores():
    mask = torch.tensor([[-65504, 65504, -65504, -65504], [0.0, -100, -math.inf, -65504]])
    scores = torch.tensor([[900.0, -900, -math.inf, -65504], [900, -900, 900, -900]])
    summed = torch.tensor([[-65504, 65504, -math.inf, -2 * 65504], [900, -1000, -math.inf, -65504]])
    assert_gives(summed, lambda x, m: masks.absorbed(x, m, is_mask_too=True) + m, scores, mask)
    assert_gives(summed[1], lambda x, m: masks.absorbed(x, m) + m, scores[1], mask[1])
    assert_gives(scores[:, :2] * torch.tensor([[0], [1]]), masks.absorbed_queries, scores[:, :2], mask[:, [0, 3]])


@pytest.mark.parametrize(
    ("dtype", "zero_point", "bounds"), [("int8", None, (-64, 63.5)), ("uint8", [3, 10], (-5, 126))]
)
def test_clip_to_codes(dtype, zero_point, bounds):
    def body(x):
        zeros = zero_point and stored(torch.tensor(zero_point))
        return device_workarounds.clip_to_codes(x, stored(torch.tensor([0.25, 0.5])), zeros, dtype)

    assert_gives(NUMBERS.clamp(*bounds), body, NUMBERS)
