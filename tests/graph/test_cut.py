"""The partitioning, on seeded random graphs."""

import graphlib
import random

import pytest
import torch
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from engine.graph.planning.cut import assign_stages


def random_graph(rng):
    count, refused = rng.randint(1, 40), rng.choice([0.1, 0.3, 0.6])
    sources = [rng.sample(range(max(0, n - 8), n), min(n, rng.randint(0, 3))) for n in range(count)]
    return sources, [rng.random() > refused for _ in range(count)]


def stock_partition_count(sources, inside):
    graph = torch.fx.Graph()
    x, nodes = graph.placeholder("x"), []
    for reads in sources:
        nodes.append(graph.call_function(torch.cat, ([x, *(nodes[n] for n in reads)],)))
    graph.output([node for node in nodes if not node.users])
    supported = {node for node, kept in zip(nodes, inside, strict=True) if kept}
    support = create_op_support(lambda _, node: node in supported)
    partitioner = CapabilityBasedPartitioner(
        torch.fx.GraphModule({}, graph), support, allows_single_node_partition=True
    )
    return len(partitioner.propose_partitions())


@pytest.mark.parametrize("seed", range(8))
def test_no_cycle_no_refused_node_and_no_more_partitions_than_stock(seed):
    rng = random.Random(seed)
    for _ in range(50):
        sources, inside = random_graph(rng)
        everything = range(len(inside))
        groups = [rng.sample(everything, min(3, len(inside))) for _ in range(3)]
        stages = assign_stages(sources, inside, groups, {n for n in everything if rng.random() < 0.2})
        assert [stage is not None for stage in stages] == inside
        units = [f"node {n}" if stage is None else stage for n, stage in enumerate(stages)]
        merged = graphlib.TopologicalSorter()
        for node, reads in enumerate(sources):
            merged.add(units[node], *(units[n] for n in reads if units[n] != units[node]))
        merged.prepare()  # Raises on a cycle.
        assert len(set(stages) - {None}) <= stock_partition_count(sources, inside)


def test_a_group_and_a_late_node_join_the_second_partition():
    # 0 -> 1 (outside) -> 4, which also reads 2 and 3.
    sources, inside = [[], [0], [], [], [1, 2, 3]], [True, False, True, True, True]
    assert assign_stages(sources, inside) == [0, None, 0, 0, 1]
    assert assign_stages(sources, inside, [[2, 4]], {3}) == [0, None, 1, 1, 1]
    assert assign_stages(sources, inside, [[0, 4]]) == [0, None, 0, 0, 1]
