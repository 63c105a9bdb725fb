"""The fixes that split an op for the Neural Engine. The rules' own examples compare each case with eager."""

import itertools

import coremltools as ct
import pytest
import torch
from coremltools.converters.mil import Builder as mb
from torch import nn
from torch.nn import functional

from engine import RulesPartitioner
from engine.backend.coreml.packages import coreml_delegates
from engine.backend.coreml.passes.guards import GuardedPasses, PassObserver
from engine.backend.coreml.passes.split_ops import spans
from engine.numerics.interpreter.execution import Interpreter
from engine.reports.neural_engine.op_support import judge_lowered
from tests.models import export, lower, values


def objections(lowered):
    delegates = list(coreml_delegates(lowered.edge.exported_program()))
    ops = judge_lowered(delegates, lowered.plan, RulesPartitioner("ios18").settings).ops
    return {(op.op, finding.rule) for op in ops for finding in op.findings if finding.verdict == "not_ane"}


@pytest.mark.slow
def test_the_parts_are_eligible_even_if_an_op_passes_two_limits():
    def body(s, x):
        return s.fc(functional.silu(functional.max_pool1d(s.conv(x), 9, 1, 4)))

    program = export(body, values(1, 1, 17000), conv=nn.Conv1d(1, 1, 31, padding=15), fc=nn.Linear(17000, 2))
    rules = {"split-conv-kernel", "split-pool-kernel", "split-long-axis", "split-summed-axis"}
    before, after = lower(program), lower(program, fix=True)
    assert before.rules("not_ane") == rules
    assert {op for op, _ in objections(before)} == {"conv", "max_pool", "silu", "linear"}
    assert after.rules("repair") >= rules and objections(after) == set()


def test_a_matmul_is_eligible_in_parts_and_a_tied_weight_is_not_stored_twice():
    def body(s, ids, x):
        return functional.linear(s.table(ids), s.table.weight), x @ x.T

    lowered = lower(export(body, torch.tensor([7]), values(2, 40000) / 8, table=nn.Embedding(65537, 2)), fix=True)
    assert (lowered.mil_ops().count("linear"), lowered.mil_ops().count("matmul")) == (1, 2)
    assert "matmul" not in {op for op, _ in objections(lowered)}


@pytest.mark.slow
def test_no_part_of_a_weight_of_2_mib_is_near_1_mib():
    lowered = lower(export(lambda s, x: s.conv(x), values(1, 8192, 16, 8), conv=nn.Conv2d(8192, 1, (16, 8))), fix=True)
    parts = [op.weight.shape[1] for op in lowered.saved()[0].function.operations if op.op_type == "conv"]
    assert parts == [2816, 2816, 2560]


def test_a_chain_of_pools_has_every_window_right():
    book = RulesPartitioner("ios18", fix=True).settings.book(18)
    (point,) = {point for rule in book.compiled if rule.rule.id == "split-pool-kernel" for point in rule.points}
    for width, stride, half_pads, spare, ceil_mode in itertools.product([12, 33], [1, 3, 12], [0, 1], [0, 5], [0, 1]):
        pad = half_pads * width // 2
        given = values(1, 2, max(width - 2 * pad, 1) + spare + (not pad))
        options = {"strides": [stride], "pad_type": "custom", "pad": [pad, pad], "ceil_mode": bool(ceil_mode)}
        program = mb.program([mb.TensorSpec(tuple(given.shape))])(pooling(width, options))
        function = program.functions["main"]
        (wanted,) = Interpreter(function).run({"x": given})
        GuardedPasses(book, PassObserver()).run_pipeline(program, ct.PassPipeline([point]))
        assert max(op.kernel_sizes.val[0] for op in function.operations if op.op_type == "max_pool") <= 8
        assert torch.equal(Interpreter(function).run({"x": given})[0], wanted), (width, options, given.shape)


def pooling(width, options):
    return lambda x: mb.max_pool(x=x, kernel_sizes=[width], **options)


def test_spans_cover_an_axis_and_refuse_to_make_too_many():
    assert spans(31, 15) == [[0, 11], [11, 22], [22, 31]] and spans(16385, 16384) == [[0, 8320], [8320, 16385]]
    with pytest.raises(ValueError, match="1 to 1024 parts"):
        spans(10**12, 1)
