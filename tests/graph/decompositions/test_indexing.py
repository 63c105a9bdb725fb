"""Scatters, scans, sorts, bags of embeddings, and the suppression of boxes."""

import math

import pytest
import torch
import torchvision

from engine.graph.rewriting.decompositions import embeddings, non_maximum_suppression, scatters, sequences
from tests.graph.decompositions.support import assert_same, result_of
from tests.models import values


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
@pytest.mark.parametrize(("dtype", "include_self"), [(torch.float32, False), (torch.int64, True)])
def test_scatter_reduced_with_an_index_that_is_smaller_than_the_data(reduce, dtype, include_self):
    assert_same(
        lambda aten, x, index, src: aten.scatter_reduce(x, -1, index, src, reduce, include_self=include_self),
        lambda x, index, src: scatters.scatter_reduced(x, -1, index, src, reduce, include_self),
        (values(3, 3) * 5).to(dtype),
        torch.tensor([[0, 2], [1, 1]]),
        (values(2, 4) * 5).to(dtype),
    )


@pytest.mark.parametrize(
    ("mask", "by_rows"),
    [
        ([[False], [True], [True]], True),
        ([[False], [True], [True]], False),
        ([True, False], False),
        ([False, False], False),
    ],
)
def test_masked_scatter(mask, by_rows):
    assert_same(
        lambda aten, *given: aten.masked_scatter(*given),
        lambda x, mask, source: scatters.masked_scatter(x.builder, x, mask, source, by_rows=by_rows),
        values(3, 2),
        torch.tensor(mask),
        values(8),
    )


@pytest.mark.parametrize("x", [values(5, 2), torch.tensor([-math.inf, -math.inf, -200, 1, 100, 99]), values(1)])
def test_scans(x):
    assert torch.equal(result_of(lambda x: sequences.running_maximum(x, 0, 16), x, dynamic=[5]), x.cummax(0).values)
    torch.testing.assert_close(result_of(lambda x: sequences.running_logsumexp(x, 0, 6), x), x.logcumsumexp(0))


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("x", [values(2, 40).long() * 2**40, torch.zeros(30, dtype=torch.int64), torch.tensor([3])])
def test_stable_sort(x, descending):
    assert_same(
        lambda aten, x: aten.sort(x, stable=True, dim=-1, descending=descending),
        lambda x: sequences.stable_sort(x, -1, descending),
        x,
    )


def test_split_around_empty_parts():
    assert_same(
        lambda aten, x: aten.split_with_sizes(x, [0, 2, 0, 1], 1),
        lambda x: sequences.split_around_empty_parts(x, [0, 2, 0, 1], 1),
        values(2, 3),
    )


@pytest.mark.parametrize(
    ("offsets", "has_last", "padding"), [([0, 3, 3], False, None), ([0, 1, 5], True, -3), ([0], False, 3)]
)
def test_bags(offsets, has_last, padding):
    weight, indices, offsets, factors = values(4, 3), torch.tensor([1, 2, 1, 3, 3]), torch.tensor(offsets), values(5)

    def pooled(weight, indices, offsets, factors):
        rows = weight.builder.aten.embedding(weight, indices)
        members = embeddings.bag_members(weight, indices, offsets, has_last, padding)
        sums = [embeddings.bag_sums(rows, members, each) for each in (None, factors)]
        return [*sums, embeddings.bag_means(rows, members), embeddings.bag_maxima(rows, members)]

    options = {"include_last_offset": has_last, "padding_idx": padding}
    wanted = [
        torch.nn.functional.embedding_bag(indices, weight, offsets, mode=mode, per_sample_weights=each, **options)
        for mode, each in [("sum", None), ("sum", factors), ("mean", None), ("max", None)]
    ]
    torch.testing.assert_close(result_of(pooled, weight, indices, offsets, factors), wanted)


@pytest.mark.parametrize("threshold", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("nms", [non_maximum_suppression.nms, non_maximum_suppression.nms_after_padding])
def test_nms_in_more_slots_than_boxes(nms, threshold):
    corners, scores = values(9, 2).abs(), values(9)
    boxes = torch.cat([corners, corners + 1], 1)
    found = result_of(lambda boxes, scores: nms(boxes, scores, threshold, 24), boxes, scores, dynamic=[9])
    assert torch.equal(found, torchvision.ops.nms(boxes, scores, threshold))
