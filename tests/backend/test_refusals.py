"""A model either lowers, or gets an error of ours with its line and a way out."""

import pytest
import torch
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch._export.verifier import SpecViolationError

import engine
from tests.models import export, lower, values


class Unique(torch.nn.Module):
    def forward(self, x):
        return x.unique()


class Repeated(torch.nn.Module):
    def forward(self, x):
        return x.repeat_interleave(x.long().abs())


class Branching(torch.nn.Module):
    def forward(self, x):
        return x.cos() if len(x[x > 0]) > 2 else x


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Unique, "can run nowhere"),
        (Repeated, "no upper bound.*torch._check"),
        (Branching, "depends on data.*torch.where"),
    ],
)
def test_the_error_has_the_line_and_a_way_out(model, words):
    line = model.forward.__code__.co_firstlineno + 1
    with pytest.raises(engine.EngineError, match=f"(?s)test_refusals.py:{line}.*{words}"):
        engine.verify(model(), (values(4),))


def test_ops_outside_core_aten_that_have_kernels_lower_with_our_partitioner_only():
    def body(s, x, counts):
        repeated = x.cos().repeat_interleave(counts)
        torch._check(repeated.shape[0] <= 20)
        return repeated, x.masked_select(x > 0)

    program = export(body, values(3), torch.tensor([1, 0, 2]))
    assert {"repeat_interleave", "masked_select"} <= set(lower(program).on_cpu)
    with pytest.raises(SpecViolationError):
        to_edge_transform_and_lower(export(lambda s, x: x.masked_select(x > 0), values(3)), None, [CoreMLPartitioner()])
