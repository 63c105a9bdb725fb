"""A cache that one method writes and another reads."""

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower

import engine
from examples import decoder


@pytest.fixture(scope="module")
def lowered():
    partitioner = engine.RulesPartitioner("ios18", fix=True)
    edge = to_edge_transform_and_lower(decoder.methods(), partitioner=[partitioner])
    return partitioner.plans, engine.to_executorch(edge).buffer


def test_decode_sees_what_prefill_wrote(lowered):
    tokens, program = torch.arange(9)[None] * 7 + 1, engine.interpret(lowered[1])
    program("prefill", tokens[:, :8], torch.arange(8))
    (found,) = program("decode", tokens[:, 8:], torch.tensor([8]))
    wanted = decoder.export(9).module()(tokens, torch.arange(9))[:, 8:]
    torch.testing.assert_close(found, wanted, atol=0.02, rtol=0)
    (alone,) = engine.interpret(lowered[1])("decode", tokens[:, 8:], torch.tensor([8]))
    assert (alone - wanted).abs().max() > 0.1


def test_each_plan_has_one_delegate_and_says_what_the_app_must_do(lowered):
    assert [(len(plan.partitions), "share_memory_arenas" in str(plan)) for plan in lowered[0]] == [(1, True)] * 2


def test_interpret_refuses_a_call_that_the_file_lacks(lowered):
    program = engine.interpret(lowered[1])
    with pytest.raises(engine.EngineError, match="no method 'forward'; the methods are decode, prefill"):
        program("forward")
    with pytest.raises(engine.EngineError, match="decode takes 2 inputs, and was given 1"):
        program("decode", torch.ones(1, 1, dtype=torch.long))
