"""Ops that have neither a converter nor a portable kernel, and are built from MIL's scatters and gathers."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

from engine import interpret, to_executorch
from tests.models import export, lower, values

INDEX = torch.tensor([[0, 2, 2], [1, 1, 1]])
OTHER_INDEX = torch.tensor([[3, 3, 0], [0, 1, 2]])
REDUCTIONS = [(how, own) for how in ("sum", "prod", "mean", "amax", "amin") for own in (True, False)]


def is_right(body, example, other, dynamic=None, atol=0.02, **options):
    """Lowers on one call, wholly into Core ML, and judges another."""
    lowered = lower(export(lambda s, *given: body(*given), *example, dynamic=dynamic), right=False, **options)
    assert (lowered.on_cpu, lowered.findings("warn")) == ([], [])
    results = interpret(to_executorch(lowered.edge).buffer)("forward", *other)
    for got, wanted in zip(results, body(*other), strict=True):
        slack = wanted.is_floating_point()
        torch.testing.assert_close(got, wanted, atol=atol * slack, rtol=2e-3 * slack)


def every_reduction(x, index, src):
    return [x.scatter_reduce(-1, index, src, how, include_self=own) for how, own in REDUCTIONS]


@pytest.mark.slow
def test_floats_with_infinities_and_an_index_shorter_than_the_data():
    x, src = values(3, 4), values(2, 5)
    infinite = x.index_fill(1, torch.tensor(0), -torch.inf).index_fill(1, torch.tensor(3), torch.inf)
    is_right(every_reduction, (x, INDEX, src), (infinite, OTHER_INDEX, src))


def test_integers_beyond_16_bits():
    x, src = torch.tensor([[70001, -5, 3, -9], [1, -40000, 2, 0]]), torch.tensor([[-7, 2, 301], [4, -6, -3]])
    is_right(every_reduction, (x, INDEX, src), (x, OTHER_INDEX, src))


@pytest.mark.slow
def test_a_graph_of_any_size():
    def body(x, index, src):
        spread = index[:, None].expand_as(src)
        pooled = [x.scatter_reduce(0, spread, src, how, include_self=False) for how in ("mean", "amax")]
        return [*pooled, x.index_reduce(0, index, src, "prod")]

    nodes, edges = {0: Dim("nodes", min=2, max=9)}, {0: Dim("edges", min=2, max=5000)}
    many = (values(5, 2), torch.tensor([4, 1, 1, 0, 4, 4, 1]), values(7, 2))
    is_right(body, (values(3, 2), INDEX[0], values(3, 2)), many, (nodes, edges, edges))


@pytest.mark.slow
def test_a_batch_of_any_size():
    batch = {0: Dim("batch", min=2, max=9)}
    other = values(3, 4), OTHER_INDEX[[0, 1, 0]], values(3, 3)
    is_right(every_reduction, (values(2, 4), INDEX, values(2, 3)), other, (batch,) * 3)


@pytest.mark.slow
def test_constant_indices_bools_and_scalars():
    def body(x, src):
        index = torch.tensor([0, 2, 2])
        return [
            x.scatter_reduce(0, index, src, "mean", include_self=False),
            x * torch.zeros_like(x).scatter_reduce(0, index, torch.ones_like(src), "sum"),
            x * torch.zeros_like(x).scatter_add(0, index, torch.ones_like(src)),
            (x > 0).scatter_reduce(0, index, src > 0, "amin", include_self=False),
            x[0].scatter_reduce(0, index[0], src[0], "amax"),
            x.scatter_reduce(0, torch.zeros(0, dtype=torch.int64), src, "amax").cos(),
            x.scatter(0, index, 2.0, reduce="multiply"),
        ]

    is_right(body, (values(4), values(3)), (-values(4), values(3) + 1))


@pytest.mark.slow
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_deformable_convolutions(is_dynamic):
    deform_conv2d = pytest.importorskip("torchvision.ops").deform_conv2d
    weight, bias = values(6, 2, 3, 3) / 4, values(6)

    def body(x, offset, mask):
        strided = offset[:, :18, ::2, ::2]
        return [
            deform_conv2d(x, offset, weight, bias, padding=2, dilation=2, mask=mask),
            deform_conv2d(x, strided, weight, stride=2, padding=1),
        ][: 1 if is_dynamic else 2]

    def call(height, width, reach):
        offset = (values(2, 36, height, width) * reach).half().float()
        return values(2, 4, height, width), offset, values(2, 18, height, width).sigmoid()

    sizes = {2: Dim("height", min=3, max=16), 3: Dim("width", min=3, max=400)}
    is_right(
        body, call(5, 300, 1), call(7, 9, 4) if is_dynamic else call(5, 300, 4), (is_dynamic and (sizes,) * 3) or None
    )


@pytest.mark.slow
def test_a_running_logsumexp_neither_overflows_nor_underflows():
    other = torch.tensor([[-torch.inf, -torch.inf, -300, -299, 0, 100, 99], [500, 1, 2, 3, 500, torch.inf, 0]])
    length = ({1: Dim("length", min=2, max=100)},)
    is_right(lambda x: [x.logcumsumexp(1), x.logcumsumexp(-2)], (values(2, 3),), (other,), length)


@pytest.mark.slow
def test_with_fix_a_pool_along_time_stays_in_core_ml():
    def body(x):
        return [*functional.max_pool1d(x, 3, 2, 1, return_indices=True), functional.max_pool1d(x[0], 2, dilation=3)]

    is_right(body, (values(2, 2, 11),), (values(2, 2, 11).round(),), fix=True)
