"""The helpers that merge axes, and the ops of more than 5 dims that are built on them."""

import pytest
import torch

from engine.graph.rewriting.decompositions import axes, high_ranks
from tests.graph.decompositions.support import Built, assert_same, operand_of, result_of
from tests.models import values

X, Y = values(2, 1, 3, 2, 4, 5), values(2, 1, 3, 2, 4, 5).cos()
INDEX = (X.abs() * 10).long()[:, :, :2] % 3
PICKED = torch.tensor([[2, 0], [-1, 1]])
# These only rename the axes of a tensor that a rule then removes.
VIEWS = {torch.ops.aten.view.default, torch.ops.aten.unsqueeze.default, torch.ops.aten.clone.default}


def in_3d(*operands, **along):
    return high_ranks.in_3d(operands[0].builder, list(operands), **along)


CASES = {
    "dims apart": (lambda aten, x: aten.amax(x, [0, -2], True), lambda x: in_3d(x, dim=[0, -2]), X),
    "no dims": (lambda aten, x: aten.sum(x, []), lambda x: in_3d(x, dim=[]), X),
    "no dim": (lambda aten, x: aten.argmax(x), lambda x: in_3d(x, dim=None), X),
    "two results": (lambda aten, x: aten.topk(x, 2, 2), lambda x: in_3d(x, dim=2), X),
    "unfold": (lambda aten, x: aten.unfold(x, 4, 2, 1), lambda x: in_3d(x, dimension=4), X),
    "cat": (lambda aten, x, y: aten.cat([x, y, x], 3), lambda x, y: in_3d(x, y, dim=3), X, Y),
    "gather": (lambda aten, x, i: aten.gather(x, 2, i), lambda x, i: in_3d(x, i, dim=2), X, INDEX),
    "permute": (lambda aten, x: aten.permute(x, [5, 3, 0, 4, 2, 1]), lambda x: axes.permuted(x, [5, 3, 0, 4, 2, 1]), X),
    "transpose": (lambda aten, x: aten.transpose(x, -1, 2), lambda x: axes.transposed(x, -1, 2), X),
    "stack": (
        lambda aten, x, y: aten.stack([x, y], -2),
        lambda x, y: high_ranks.stack_in_3d(x.builder, [x, y], -2),
        X,
        Y,
    ),
    "select_scatter": (
        lambda aten, x, y: aten.select_scatter(x, y, 2, -1),
        lambda x, y: high_ranks.select_scatter_in_3d(x, y, 2, -1),
        X,
        Y[:, :, 0],
    ),
    "index": (
        lambda aten, x, i: aten.index(x, [None, None, i]),
        lambda x, i: high_ranks.index_in_3d(x, [None, None, i]),
        X,
        PICKED,
    ),
    "expand": (
        lambda aten, x: aten.expand(x, [2, -1, 4, 3, 2, 4, -1]),
        lambda x: high_ranks.expand_in_3d(x, [2, -1, 4, 3, 2, 4, -1]),
        X,
    ),
    "repeat": (
        lambda aten, x: aten.repeat(x, [2, 1, 1, 1, 3, 1, 2]),
        lambda x: high_ranks.repeat_in_3d(x, [2, 1, 1, 1, 3, 1, 2]),
        X,
    ),
    "flip": (lambda aten, x: aten.flip(x, [0, -1]), lambda x: high_ranks.flip_in_3d(x, [0, -1]), X),
    "roll": (lambda aten, x: aten.roll(x, [1, -2], [2, 4]), lambda x: high_ranks.roll_in_3d(x, [1, -2], [2, 4]), X),
    "pad": (
        lambda aten, x: aten.constant_pad_nd(x, [1, 0, 0, 0, -1, 2], 0.5),
        lambda x: high_ranks.pad_in_3d(x, [1, 0, 0, 0, -1, 2], 0.5),
        X,
    ),
    "rows": (lambda aten, x: aten.layer_norm(x, [2, 4, 5]), lambda x: high_ranks.on_rows(x.builder, x, [2, 4, 5]), X),
    "broadcasts": (
        lambda aten, x, y: aten.mul(x, y),
        lambda x, y: axes.reshape(x.builder.stock_on(axes.aligned([x, y])), x.builder.result.shape),
        values(2, 1, 2, 1, 2, 1),
        values(1, 3, 1, 3, 1, 3),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_an_op_of_high_rank_is_done_within_5_dims(case):
    built = assert_same(*CASES[case])
    ranks = [fx.meta["val"].dim() for fx in built.ran() if fx.target not in VIEWS and torch.is_tensor(fx.meta["val"])]
    assert max(ranks) <= 5


@pytest.mark.parametrize("case", ["dims apart", "index", "select_scatter", "pad", "repeat"])
def test_a_merged_axis_may_be_dynamic(case):
    assert_same(*CASES[case], dynamic=[5])


def test_reshape_copies_where_no_view_exists_and_writes_a_dynamic_size_as_minus_one():
    built = assert_same(
        lambda aten, x: aten.reshape(aten.t(x), [-1]),
        lambda x: axes.reshape(x.builder.aten.t(x), [x.shape[0] * 3]),
        values(4, 3),
        dynamic=[4],
    )
    assert built.made.fx.args[1] == [-1]


def test_broadcast_adds_no_op_where_nothing_grows():
    assert_same(lambda aten, x: aten.expand(x, [2, 3, 4]), lambda x: axes.broadcast(x, [2, 3, 4]), values(3, 1))
    assert assert_same(lambda aten, x: aten.clone(x), lambda x: axes.broadcast(x, [3, 1]), values(3, 1)).ran() == []


@pytest.mark.parametrize(("dims", "order"), [([1], [0, 1, 2, 3]), ([1, 2], [0, 1, 2, 3]), ([0, -2], [1, 3, 0, 2])])
def test_collapse_to_3d(dims, order):
    x = values(2, 3, 4, 5)
    found = result_of(lambda x: axes.collapse_to_3d(x, dims), x)
    assert found.dim() == 3 and found.shape[1] == torch.Size(x.shape[dim] for dim in dims).numel()
    assert torch.equal(found.flatten(), x.permute(order).flatten())


@pytest.mark.parametrize("other", [(2, 5, 1), (2, 5, 3), (5, 1), (2, 1, 3)])
def test_summed_product(other):
    assert_same(
        lambda aten, a, b: aten.sum(a * b, [1], True),
        lambda a, b: axes.summed_product(a, b, 1),
        values(2, 5, 3),
        values(*other),
        dynamic=[5],
    )


def test_unexpanded_looks_through_a_cast_and_keeps_the_named_dims():
    def model(aten, x):
        return aten.neg(aten._to_copy(aten.expand(x, [4, 2, 3]), dtype=torch.float64))

    x = values(2, 1)
    found = Built(model, lambda x: axes.unexpanded(operand_of(x, 0), [0]), [x]).run()
    assert torch.equal(found, x.double().expand(4, 2, 1))
