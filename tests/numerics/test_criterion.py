"""Each term of the criterion for rewrites: an error that it explains, and a larger one that it does not."""

import math

import pytest
import torch

from engine.numerics.criterion import Criterion

FLOAT32 = torch.finfo(torch.float32)
INF = math.inf


def accepts(function, inputs, got, limit=FLOAT32.max, **options):
    def original(values, rounding):
        return [function(*values)]

    values = [torch.tensor(each) for each in inputs]
    own = original(values, None)
    return Criterion(limit, FLOAT32.eps, **options).problem([torch.tensor(got)], own, original, values) is None


@pytest.mark.parametrize(("got", "is_right"), [(1000.001, True), (1000.05, False)])
def test_a_few_steps_of_the_result(got, is_right):
    assert accepts(torch.abs, [1000.0], got) == is_right


@pytest.mark.parametrize(("got", "is_right"), [(0.502, True), (0.6, False)])
def test_what_one_step_in_the_inputs_does_to_a_difference(got, is_right):
    assert accepts(torch.sub, [1000.5, 1000.0], got) == is_right


def test_the_rewrite_may_be_nearer_to_float64_than_the_original():
    assert accepts(lambda x: x.softmax(0).log(), [[0.0, -200.0]], [0.0, -200.0])


def test_an_overflow_of_float64_is_no_reference_but_a_pole_is():
    assert accepts(lambda x: x.softmax(0).log(), [[0.0, -2000.0]], [0.0, -2000.0])
    assert not accepts(torch.log, [0.0], -2000.0)


def test_a_large_element_loosens_no_other():
    assert not accepts(torch.clone, [[-1e9, 1.0]], [-1e9, 1.001])


def test_a_jump_right_at_the_input_excuses_nothing():
    assert not accepts(torch.round, [0.5], 1.0)
    assert not accepts(lambda x: x >= 0.5, [0.5], False)


@pytest.mark.parametrize(
    ("got", "limit", "is_right"),
    [(-65504.0, 65504, True), (-65504.0, FLOAT32.max, False), (-1e4, 65504, False), (math.nan, 65504, False)],
)
def test_an_infinity_equals_the_limit_of_the_target(got, limit, is_right):
    assert accepts(torch.clone, [-INF], got, limit) == is_right


@pytest.mark.parametrize(("got", "is_right"), [([-1e4, 2.0], True), ([1e4, 2.0], False), ([-1e4, 1.0], False)])
def test_a_declared_clamp_keeps_the_sign_and_leaves_smaller_results_alone(got, is_right):
    assert accepts(torch.clone, [[-1e9, 2.0]], got, clamps_from=65504) == is_right


def test_only_an_undefined_element_is_exempt():
    assert accepts(torch.sub, [[INF, INF], [INF, 1.0]], [7.0, INF])
    assert not accepts(torch.sub, [[INF, INF], [INF, 1.0]], [7.0, 7.0])
    assert accepts(torch.mul, [2**20, 2**20], 0) and not accepts(torch.mul, [2**15, 2**15], 2**30 + 1)
