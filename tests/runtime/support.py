"""Files to run, each lowered once."""

import functools

import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch.export import Dim

import engine
from engine.backend.coreml import specs
from tests.models import export, values


def lowered(programs, rules="ios18", **options):
    return to_edge_transform_and_lower(programs, partitioner=[engine.RulesPartitioner(rules, trial=False, **options)])


def pte(programs, rules="ios18", **options):
    return engine.to_executorch(lowered(programs, rules, **options)).buffer


def on_runtime(file):
    """Called as `engine.interpret`'s result is, but through ExecuTorch's public API alone. Methods load when needed."""
    program = Runtime.get().load_program(file)
    return lambda method, *inputs: program.load_method(method).execute(inputs)


@functools.cache
def ranged():
    sizes = ({0: Dim("rows", min=4, max=8), 1: Dim("columns", min=4, max=8)},)
    return pte(export(lambda s, x: x.sin(), values(5, 6), dynamic=sizes))


@functools.cache
def enumerated():
    program = export(lambda s, x: x.cos(), values(1, 4), dynamic=({1: Dim("n", min=2, max=64)},))
    shapes = specs.enumerated_shapes_spec(program, {"inputs_0": [[1, 4], [1, 16]]})
    return pte(program, compile_specs=[*specs.specs_for("fp16"), shapes], lower_full_graph=True)


@functools.cache
def two_counters():
    """Two methods that are functions of one Core ML model, each with Core ML state."""
    up = export(lambda s, x: s.high.add_(x) * 2, values(32), high=torch.zeros(32))
    down = export(lambda s, x: s.low.sub_(x) * 2, values(32), low=torch.zeros(32))
    return pte({"up": up, "../down": down})
