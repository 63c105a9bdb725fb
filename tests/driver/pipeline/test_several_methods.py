"""Buffers in a program with several methods."""

import copy

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass

import engine
from examples import decoder
from tests.models import export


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


def test_each_plan_has_one_delegate_and_says_which_loaders_can_run_it(lowered):
    for plan in lowered[0]:
        assert len(plan.partitions) == 1
        assert all(loader in " ".join(plan.notes) for loader in ("Python's Runtime", "share_memory_arenas", "Swift"))


def counter(size):
    return export(lambda s, x: s.total.add_(x) * 2, torch.ones(size), total=torch.zeros(size))


def first_values(file, *calls):
    program = engine.interpret(file.buffer)
    return [round(float(program(method, torch.ones(size))[0][0])) for method, size in calls]


def test_a_buffer_survives_another_method():
    programs = {"step": counter(32), "encode": export(lambda s, x: x.cos() * 100, torch.ones(512))}
    partitioner, calls = engine.RulesPartitioner("ios17", trial=False), [("step", 32), ("encode", 512), ("step", 32)]
    edge = to_edge_transform_and_lower(programs, partitioner=[partitioner])
    assert {plan.method for plan in partitioner.plans if "overwrite the buffer" in " ".join(plan.notes)} == {"step"}
    plain = copy.deepcopy(edge).to_executorch()
    assert first_values(plain, *calls) == [2, 54, 110]  # As on the runtime.
    assert "encode overwrites a buffer of step" in engine.verify(programs, lowered=plain).faults[0]
    assert first_values(engine.to_executorch(edge), *calls) == [2, 54, 4]


def test_buffers_of_one_name_and_two_shapes_stay_apart_with_a_planner_for_each_method():
    programs, partitioner = {"small": counter(32), "large": counter(64)}, engine.RulesPartitioner("ios17", trial=False)
    edge = to_edge_transform_and_lower(programs, partitioner=[partitioner])
    config = ExecutorchBackendConfig(memory_planning_pass={"small": MemoryPlanningPass(alloc_graph_input=False)})
    assert first_values(engine.to_executorch(edge, config), *[("small", 32), ("large", 64)] * 2) == [2, 2, 4, 4]


def test_interpret_refuses_a_call_that_the_file_lacks(lowered):
    program = engine.interpret(lowered[1])
    with pytest.raises(engine.EngineError, match="no method 'forward'; the methods are decode, prefill"):
        program("forward")
    with pytest.raises(engine.EngineError, match="decode takes 2 inputs, and was given 1"):
        program("decode", torch.ones(1, 1, dtype=torch.long))
