"""Sums that fit float16 and overflow the Neural Engine's accumulator."""

import pytest
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torch.nn import functional

import engine
from engine.coreml.float16.sums import SumTracker
from engine.coreml.specs import specs_for
from engine.interpreter.execution import Interpreter
from tests.models import export, lower, values

GROUPS = {"MIL_SUMS_OVER_CHANNELS": {"mil.conv"}, "MIL_SUMS_OVER_ROWS": {"mil.matmul", "mil.einsum"}}


def reach_of(build, *inputs, floor=32768):
    specs = [mb.TensorSpec(tuple(each.shape), types.fp32) for each in inputs]
    function = mb.program(specs)(build).functions["main"]
    interpreter = Interpreter(function)
    interpreter.inspector = sums = SumTracker(lambda name: GROUPS.get(name, ()), floor)
    interpreter.run(dict(zip(function.inputs, inputs, strict=True)))
    return next(iter(sums.reached.values()), None)


# The study's own probes: a 1x1 conv with weights of 1, and whether an M6 gave infinity.
@pytest.mark.parametrize(
    ("bias", "terms", "overflows"),
    [
        (0, [32752], False),
        (0, [32768], True),
        (0, [16384, 16376], False),
        (0, [16384, 16384], True),
        (0, [16384, 16384, -16384, -16384, 1], True),
        (0, [16384, 2**-16, -16384], False),
        (-16384, [16384, 16384], False),
        (-16384, [16384] * 3, True),
        (32, [32736], True),
    ],
)
def test_the_published_probes(bias, terms, overflows):
    given = functional.pad(torch.tensor(terms).float(), [0, 64 - len(terms)]).view(1, 64, 1, 1)
    reach = reach_of(lambda x: mb.conv(x=x, weight=torch.ones(1, 64, 1, 1).numpy(), bias=[float(bias)]), given)
    assert (reach is not None) == overflows


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (lambda x, y: mb.matmul(x=x, y=y), [(8, 4096), (4096, 8)]),
        (lambda x, y: mb.einsum(values=(x, y), equation="nchw,nwhu->nchu"), [(1, 8, 1, 4096), (1, 4096, 1, 8)]),
    ],
)
def test_a_long_sum_is_bounded_closely(build, shapes):
    x, y = (values(*shape) for shape in shapes)
    products = x.view(8, 4096, 1) * y.view(1, 4096, 8)
    running, any_order = float(products.cumsum(1).abs().max()), float(products.relu().sum(1).max())
    assert running <= reach_of(build, x, y, floor=1).at_most < 1.4 * running < any_order / 3


def summing(terms, after=lambda y: y, module=None):
    """One sum, of these terms at an input of ones."""
    module = module or nn.Linear(len(terms), 1, bias=False)
    module.weight.data = torch.tensor(terms).float().view_as(module.weight)
    return export(lambda s, x: after(s.fc(x)), torch.ones(module.weight.shape), fc=module)


def test_verify_and_the_plan_warn_and_name_the_line():
    program = summing([20000, 20000])
    report = engine.verify(program, rules="ios18", ignore=["float16-range"])
    (warning,) = report.warnings
    assert report.passed and (warning.op, warning.reach, warning.certain) == ("aten.linear.default", 40000, True)
    assert warning.source in str(report) and "32,768" in str(report) and report.to_dict()["warnings"]
    lowered = lower(program, ignore=["float16-range"])
    assert "32,768" in lowered.plan.notes[0]
    assert len(engine.verify(program, lowered=engine.to_executorch(lowered.edge).buffer).warnings) == 1


@pytest.mark.parametrize("specs", [specs_for("fp32"), specs_for("fp16", "cpu_and_gpu")])
def test_no_warning_where_the_neural_engine_is_out_of_the_question(specs):
    program, partitioner = summing([20000, 20000]), engine.RulesPartitioner(compile_specs=specs)
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner])
    assert engine.verify(program, lowered=edge).warnings == [] and "warn" not in str(partitioner.plan)


def test_made_up_inputs_give_no_warning():
    assert engine.verify(summing([16000, 16000]), ignore=["float16-range"]).warnings == []


@pytest.mark.parametrize(
    ("terms", "after", "module"),
    [
        ([20000, 20000, -20000, -19000], lambda y: y.sqrt(), nn.Conv2d(4, 1, 1, bias=False)),
        ([20000, -13000], lambda y: y, None),
    ],
)
def test_a_sum_is_scaled_down_in_float16_and_has_headroom(rule_file, terms, after, module):
    program = summing(terms, after, module)
    lowered = lower(program)
    assert lowered.rules("repair") == {"float16-range"} and not lowered.findings("float32") + lowered.findings("warn")
    thrice = [(3 * program.example_inputs[0][0],)]
    reused = lower(program, ["ios18", rule_file(lowered.plan.draft_rules())], ignore=["float16-range"])
    for each in (lowered, reused):
        assert engine.verify(program, lowered=each.edge.exported_program(), samples=thrice).warnings == []
    assert engine.verify(program, samples=thrice, ignore=["float16-range"]).warnings
