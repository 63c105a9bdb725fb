"""What counts as work, in the plan and in the Neural Engine's share."""

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower

import engine
from engine.graph.planning.plan_text import headline
from tests.models import export, values

SLOTS, WIDTH = 512, 64
# The two products of `attend`, and the layer before them.
PRODUCTS = 2 * WIDTH * WIDTH + 2 * 2 * SLOTS * WIDTH


def lowered(program, **options):
    partitioner = engine.RulesPartitioner("ios18", trial=False, **options)
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner])
    return partitioner.plan, partitioner.neural_engine(edge)


def by_select(cache, new, position):
    cache.copy_(torch.where(torch.arange(SLOTS)[:, None] == position, new, cache))


def by_products(cache, new, position):
    mask = (torch.arange(SLOTS)[:, None] == position).float()
    cache[0] = cache[0] * (1 - mask) + new.repeat(SLOTS, 1) * mask


def by_index(cache, new, position):
    cache.index_copy_(1, position, new[None])


@pytest.mark.parametrize(
    ("write", "as_state"), [(by_select, True), (by_products, True), (by_products, False), (by_index, True)]
)
def test_writing_a_cache_and_dequantizing_are_not_work(write, as_state):
    def attend(self, x, position):
        x = self.layer(x)
        write(self.cache, x, position)
        keys = self.cache[0].clone()
        return x @ keys.T @ keys

    members = {"layer": torch.nn.Linear(WIDTH, WIDTH), "cache": torch.zeros(1, SLOTS, WIDTH)}
    program = export(attend, values(1, WIDTH), torch.tensor([3]), **members)
    plan, answer = lowered(program, weights="int8", take_over_mutable_buffer=as_state)
    assert any("dequantize" in node.op for node in plan.nodes)
    for flops in (plan.summary.flops, sum(op.flops for op in answer.prediction.ops)):
        assert PRODUCTS <= flops <= PRODUCTS + 4 * SLOTS


def test_a_sum_like_one_that_updates_state_is_still_work():
    def body(self, x):
        y = (x + self.total).sin()
        return self.total.copy_(y + y.cos()).sin()

    plan, answer = lowered(export(body, values(4, 32), total=torch.zeros(4, 32)))
    assert [node.flops for node in plan.nodes if node.op == "aten.add.Tensor"] == [128, 0]
    assert [op.flops for op in answer.prediction.ops if op.op == "add"] == [128, 0]


@pytest.mark.slow
def test_a_model_that_only_moves_data_is_counted_by_its_ops():
    plan, answer = lowered(export(lambda s, x: torch.cat([x, x]), values(2048, 2048)))
    assert "100% of estimated FLOPs" in headline(plan)
    assert answer.prediction.estimated_share == 1
