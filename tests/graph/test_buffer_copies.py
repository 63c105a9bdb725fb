"""A last `copy_` into a buffer, which torch drops whenever it decomposes a program."""

import pytest
import torch
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch.export import Dim

import engine
from tests.models import Model, export, lower, values

ROWS = values(4, 2) * 3


def converting(s, x):
    return [
        s.rows.copy_(x[0]).sum(0),
        s.filled.fill_(x.sum()).sum(0),
        s.counted.copy_(x.shape[0]).sum(0),
        s.whole.copy_(x[:2]) * 2,
        s.flags.copy_(x[:2].relu()) * x[0],
        s.part[1:3].copy_(x[1]).sum(0) + s.part.sum(0),
    ]


def delayed(s, x):
    seen = s.older * 3 + s.old * 2 + s.twin
    s.older.copy_(s.old)
    s.old.copy_(x)
    s.twin.copy_(x)
    return seen


def swapped(s, x):
    kept = s.old.clone()
    s.old.copy_(s.older)
    s.older.copy_(kept)
    return s.old * x + s.older


def zeros(*names):
    return {name: torch.zeros(4, 2) for name in names}


def assert_calls_match(body, members, *calls, dynamic=None, **options):
    """Runs the finished file, since the buffers are written back only there."""
    eager = Model(body, **{name: member.clone() for name, member in members.items()})
    lowered = lower(export(body, calls[0], dynamic=dynamic, **members), right=False, **options)
    loaded = engine.interpret(engine.to_executorch(lowered.edge).buffer)
    for x in calls:
        want = eager(x)
        torch.testing.assert_close(loaded("forward", x), want if type(want) is list else [want], atol=0.05, rtol=0.01)
    assert lowered.on_cpu == []


@pytest.mark.slow
@pytest.mark.parametrize("rules", ["ios17", "ios18"])
def test_readers_get_what_was_broadcast_or_cast(rules):
    members = zeros("rows", "filled", "counted", "part")
    members |= {"whole": torch.zeros(2, 2).long(), "flags": torch.zeros(2, 2).bool()}
    assert_calls_match(converting, members, ROWS, -ROWS[:3], dynamic=({0: Dim("n", min=3, max=8)},), rules=rules)


@pytest.mark.parametrize("body", [delayed, swapped])
def test_a_buffer_is_copied_before_it_is_overwritten(body):
    members = zeros("old", "twin") | {"older": torch.ones(4, 2)}
    assert_calls_match(body, members, ROWS, ROWS + 1, -ROWS, ROWS, rules="ios17")


def test_a_buffer_keeps_its_own_strides():
    assert_calls_match(lambda s, x: s.rows.copy_(x.t()).view(-1) * 2, zeros("rows"), values(2, 4))


def broadcast():
    return export(lambda s, x: s.rows.copy_(x).sum(0) + x, values(2), **zeros("rows"))


def test_a_program_that_has_already_lost_the_copy_is_refused():
    with pytest.raises(engine.LoweringError, match=r"(?s)buffer `rows`.*to_edge_transform_and_lower"):
        to_edge(broadcast()).to_backend(engine.RulesPartitioner("ios18"))


@pytest.mark.slow
def test_the_stock_partitioner_still_loses_the_copy():
    program = broadcast()
    lower(program)
    stock = to_edge_transform_and_lower(program, partitioner=[CoreMLPartitioner(take_over_mutable_buffer=False)])
    assert not engine.verify(program, lowered=stock).passed
