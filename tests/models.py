"""Small models, and a lowering whose outcome is easy to assert on."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir import to_edge_transform_and_lower

from engine import RulesPartitioner
from engine.backend.coreml.packages import coreml_delegates, read_lowered
from engine.backend.coreml.specs import specs_for
from engine.numerics.tolerance import Tolerance
from engine.runtime.verification.verifier import verify_lowered


class Model(torch.nn.Module):
    """`body(self, *inputs)`, with tensors as buffers and modules as children."""

    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            (self.register_buffer if isinstance(member, torch.Tensor) else self.add_module)(name, member)
        self.eval()

    def forward(self, *inputs):
        return self.body(self, *inputs)


def export(body, *inputs, dynamic=None, **members):
    return torch.export.export(Model(body, **members), inputs, dynamic_shapes=dynamic and (dynamic,))


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@dataclass
class Lowered:
    program: Any
    edge: Any
    plan: Any

    @property
    def on_cpu(self):
        return [node.op.split(".")[1] for node in self.plan.nodes if node.placement == "cpu"]

    def findings(self, verdict):
        return [finding for node in self.plan.nodes for finding in node.findings if finding.verdict == verdict]

    def rules(self, verdict):
        return {finding.rule for finding in self.findings(verdict)}

    def saved(self):
        return [read_lowered(module) for module in coreml_delegates(self.edge.exported_program())]

    def mil_ops(self):
        return [op.op_type for saved in self.saved() for op in saved.function.operations]

    def float32_ops(self):
        ops = (op for saved in self.saved() for op in saved.function.operations if op.op_type not in ("const", "cast"))
        return [op.op_type for op in ops if op.outputs[0].is_tensor_or_scalar_of("fp32")]

    def verify(self, **tolerance):
        return verify_lowered(
            self.program, self.edge.exported_program(), Tolerance(self.plan.precision, **tolerance), False
        )


def lower(program, rules="ios18", precision="fp16", right=True, **options):
    """Also checks that it gives eager's values, becomes a .pte, and has a reason for each op outside."""
    partitioner = RulesPartitioner(rules, compile_specs=specs_for(precision), **options)
    lowered = Lowered(program, to_edge_transform_and_lower(program, partitioner=[partitioner]), partitioner.plan)
    assert all(node.refusals for node in lowered.plan.nodes if node.placement == "cpu")
    assert len(lowered.saved()) == len(lowered.plan.partitions)
    if right:
        report = lowered.verify()
        assert report.passed, str(report)
    assert copy.deepcopy(lowered.edge).to_executorch().buffer  # It changes the program that it is called on.
    return lowered
