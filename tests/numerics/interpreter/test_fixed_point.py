"""The simulated sums of the Neural Engine, against recordings, ordinary kernels and each other."""

import json
import math
from pathlib import Path

import pytest
import torch

from engine.numerics.interpreter.fixed_point import estimated_sums, exact_sums, running_peak
from engine.numerics.interpreter.kernels import KERNELS
from engine.numerics.interpreter.products import SUMMING_KERNELS, linear
from tests.models import values

RECORDED = Path(__file__).parents[3] / "tools/m4/sums.jsonl"


def halves(*shape, scale=1.0):
    return (values(*shape) * scale).half().float()


def decibels(got, want):
    return 20 * math.log10(want.norm() / (got - want).norm())


def test_every_recorded_sum_is_reproduced():
    rows, wrong = list(map(json.loads, RECORDED.read_text().splitlines())), []
    # The interpreter does not keep a NaN's bits, and takes each NaN for the usual one.
    rows = [row for row in rows if row.get("x_bits") not in (["7C01"], ["7FFF"], ["FE00"])]
    for row in rows:
        bits = torch.tensor([int(each, 16) for each in row.get("x_bits", ())], dtype=torch.int32).short()
        x = torch.tensor(row["x"]) if "x" in row else bits.view(torch.half).float()
        got = linear(exact_sums, x, torch.tensor([row["w"]]), torch.tensor([row["bias"]])).item()
        wrong += [(row, got)] * (got != row["ane"])
    assert len(rows) == 300 and wrong == []


def windows(strides, pad, dilations, groups, pad_type="custom"):
    numbers = {"strides": strides, "pad": pad, "dilations": dilations, "groups": groups}
    return {name: torch.tensor(value) for name, value in numbers.items()} | {"pad_type": pad_type}


def transposes(x, y):
    return {"transpose_x": torch.tensor(x), "transpose_y": torch.tensor(y)}


@pytest.mark.parametrize(
    ("op", "tensors", "others"),
    [
        ("linear", {"x": (2, 3, 8), "weight": (5, 8), "bias": (5,)}, {}),
        ("matmul", {"x": (2, 1, 8, 3), "y": (4, 5, 8)}, transposes(True, True)),
        ("matmul", {"x": (8,), "y": (2, 8, 3)}, transposes(False, False)),
        ("matmul", {"x": (2, 3, 8), "y": (8,)}, transposes(False, False)),
        ("conv", {"x": (2, 4, 9), "weight": (4, 1, 3)}, windows([2], [0, 0], [1], 4, "same")),
        ("conv", {"x": (2, 4, 7, 6), "weight": (6, 2, 3, 2), "bias": (6,)}, windows([2, 1], [1, 0, 2, 1], [1, 2], 2)),
        ("conv", {"x": (1, 2, 4, 4, 5), "weight": (3, 2, 2, 3, 2)}, windows([1] * 3, [1] * 6, [1] * 3, 1)),
        ("conv_transpose", {"x": (2, 4, 5), "weight": (4, 3, 3), "bias": (6,)}, windows([3], [1, 2], [2], 2)),
        ("scaled_dot_product_attention", {"query": (2, 3, 8), "key": (2, 5, 8), "value": (2, 5, 4)}, {}),
        ("einsum", {}, {"values": [halves(1, 3, 2, 8), halves(1, 8, 2, 5)], "equation": "nchw,nwhu->nchu"}),
    ],
)
def test_on_ordinary_values_each_op_gives_what_its_kernel_does(op, tensors, others):
    arguments = {name: halves(*shape) for name, shape in tensors.items()} | others
    (want,) = KERNELS[op](arguments)
    for arithmetic in (exact_sums, lambda product: product.result):
        (got,) = SUMMING_KERNELS[op](arguments | {"arithmetic": arithmetic})
        assert got.shape == want.shape and torch.allclose(got, want, atol=0.02)


SPREAD = (values(32, 2048) / 2).softmax(-1).half().float()


@pytest.mark.parametrize(
    ("x", "weight"),
    [
        (halves(20, 576), halves(128, 576, scale=0.05)),
        (halves(20, 576, scale=0.05), halves(128, 576, scale=0.01)),
        (halves(20, 576, scale=0.002), halves(128, 576, scale=0.005)),
        (halves(24, 576).relu() * 2.0 ** torch.arange(-8, 4).repeat_interleave(2)[:, None], halves(128, 576) / 32),
        (SPREAD, halves(64, 2048, scale=0.25)),
        (SPREAD, (halves(64, 2048, scale=0.02) + 0.05).half().float()),
    ],
    ids=["ordinary", "small", "mostly dropped", "rows of many sizes", "attention", "attention with a mean"],
)
def test_the_estimate_has_the_error_of_exact_sums(x, weight):
    exact, estimated = (linear(arithmetic, x, weight) for arithmetic in (exact_sums, estimated_sums))
    want = x @ weight.T
    assert not torch.equal(exact, estimated)
    for rows in (slice(None), slice(8)):
        assert decibels(estimated[rows], want[rows]) == pytest.approx(decibels(exact[rows], want[rows]), abs=2.5)


def test_a_sum_that_overflows_on_its_way_is_found_among_many():
    x, weight = halves(64, 256), halves(64, 256)
    x[17, :4], weight[40, :4] = 200, torch.tensor([100.0, 100, -100, -100])
    for arithmetic in (exact_sums, estimated_sums):
        assert linear(arithmetic, x, weight).isinf().nonzero().tolist() == [[17, 40]]
    peak = linear(lambda product: torch.full_like(product.sums, running_peak(product)), x, weight)
    assert float(peak[0, 0]) == 40000
