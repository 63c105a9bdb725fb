"""Running a part of an FX graph."""

import pytest
import torch

from engine.graph.evaluation.eager import EagerInterpreter


@pytest.fixture
def nodes():
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    doubled = graph.call_function(torch.mul, (x, 2))
    broken = graph.call_function(torch.reshape, (doubled, [7]))
    negated, noisy = graph.call_function(torch.neg, (broken,)), graph.call_function(torch.rand_like, (doubled,))
    graph.output([negated, noisy])
    return x, doubled, broken, negated, noisy


def test_a_part_runs_alone_and_draws_the_same_numbers_each_time(nodes):
    x, *_, noisy = nodes
    state = torch.get_rng_state()
    first, second = (EagerInterpreter(x.graph).run_part([noisy], {x: torch.ones(3)}) for _ in range(2))
    assert list(first) == [noisy] and torch.equal(first[noisy], second[noisy])
    assert torch.equal(torch.get_rng_state(), state)


def test_an_op_that_fails_takes_only_its_users_along(nodes):
    x, doubled, broken, negated, noisy = nodes
    walk, given, failed = EagerInterpreter(x.graph), {x: torch.ones(3)}, []
    values = walk.run_part([doubled, negated, noisy], given, lambda node, error: failed.append(node))
    assert list(values) == [doubled, noisy] and values[doubled].tolist() == [2, 2, 2] and failed == [broken]
    with pytest.raises(RuntimeError, match="invalid for input"):
        walk.run_part([negated], given)
