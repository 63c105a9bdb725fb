import gc
import inspect
import weakref

import coremltools as ct
import pytest
import torch
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch import nn
from torch.nn import functional

import engine
from engine import EngineError, LoweringError, RulesPartitioner
from engine.backend.coreml import specs
from engine.backend.coreml.packages import coreml_delegates, read_lowered
from engine.backend.executorch import internals
from engine.errors import LimitError
from engine.numerics.tolerance import Tolerance
from engine.runtime.verification.verifier import verify_lowered
from tests.models import export, lower, values

MINE = "rules: [{id: mine, summary: s, ops: [%s], verdict: cpu, reason: 'because {result.shape}', %s}]"


def two_layers():
    return export(
        lambda s, x: s.second(s.first(x).relu()).cos(), values(2, 4), first=nn.Linear(4, 4), second=nn.Linear(4, 3)
    )


def test_takes_every_stock_keyword():
    assert set(inspect.signature(CoreMLPartitioner).parameters) <= set(inspect.signature(RulesPartitioner).parameters)


@pytest.mark.parametrize("with_pack", [True, False])
def test_a_yaml_file_alone_moves_an_op_and_gives_the_reason(rule_file, with_pack):
    path = rule_file(MINE % ("aten.relu", ""))
    lowered = lower(two_layers(), ["ios18", path] if with_pack else path)
    assert (lowered.on_cpu, [f.reason for f in lowered.findings("cpu")]) == (["relu"], ["because [2, 4]"])


def test_a_refused_op_takes_its_pieces_along_and_other_calls_stay_whole(rule_file):
    lowered = lower(two_layers(), ["ios18", rule_file(MINE % ("aten.linear", "when: 'weight.shape[0] == 3'"))])
    assert sorted(lowered.on_cpu) == ["addmm", "permute_copy"]
    assert [node.module for node in lowered.plan.nodes if node.op == "aten.linear.default"] == ["first"]


def test_a_rule_selects_by_module_path(rule_file):
    lowered = lower(two_layers(), ["ios18", rule_file(MINE % ("'*'", "modules: [first]"))])
    assert {node.module for node in lowered.plan.nodes if node.placement == "cpu"} == {"first"}


def test_attention_survives_a_mix_of_verdicts(rule_file):
    def body(s, q):
        first = functional.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3).transpose(1, 2).reshape(1, 4, 16)
        return s.second(s.first(first))

    program = export(body, values(1, 4, 2, 8), first=nn.Linear(16, 4), second=nn.Linear(4, 3))
    lowered = lower(program, ["ios18", rule_file(MINE % ("'*'", "modules: [second]"))], "fp32")
    assert "scaled_dot_product_attention" in lowered.mil_ops()


def test_a_user_can_supply_a_missing_converter_without_registering_it(rule_file):
    program = export(lambda s, x: x.isinf(), torch.tensor([1.0, torch.inf]))
    path = rule_file(
        "rules: [{id: short-conversion, summary: s, ops: [aten.isinf], verdict: repair, convert: abs(self) == inf}]"
    )
    assert lower(program, ["ios18", path]).on_cpu == []
    assert not list(
        coreml_delegates(to_edge_transform_and_lower(program, partitioner=[CoreMLPartitioner()]).exported_program())
    )


def test_a_rule_that_raises_refuses_and_says_so(rule_file):
    lowered = lower(two_layers(), ["ios18", rule_file(MINE % ("aten.relu", "when: 'self.shape[7] > 1'"))])
    assert lowered.on_cpu == ["relu"] and "the rule failed" in lowered.findings("cpu")[0].reason


def test_a_rule_that_would_hang_is_an_error(rule_file):
    endless = "when: 'any(False for a in range(9999) for b in range(9999))'"
    with pytest.raises(LimitError, match=r"mine\.yaml"):
        lower(two_layers(), ["ios18", rule_file(MINE % ("aten.relu", endless))])


def test_the_stock_partitioner_and_the_program_are_left_as_they_were():
    program = export(
        lambda s, x: functional.silu(functional.gelu(x, approximate="tanh")).triu(),
        torch.linspace(-3, 0, 16).view(4, 4),
    )

    def snapshot():
        return str(program), [(sorted(node.meta), node.meta.get("custom")) for node in program.graph.nodes]

    before = snapshot()
    lower(program, precision="fp32", skip_ops_for_coreml_delegation=["aten.silu.default"])
    assert snapshot() == before
    assert engine.verify(program, stock=True, precision="fp32", atol=1e-5).culprit.op == "aten.gelu.default"


def test_to_backend_on_an_edge_program_sees_real_weights():
    program = export(
        lambda s, x: s.total.add_(functional.gelu(x, approximate="tanh")) * 2, values(32), total=torch.zeros(32)
    )
    partitioner = RulesPartitioner("ios18")
    lowered = to_edge(program).to_backend(partitioner).exported_program()
    assert {f.rule for node in partitioner.plan.nodes for f in node.findings} == {"gelu-tanh"}
    assert verify_lowered(program, lowered, Tolerance("fp16")).passed


def test_xnnpack_takes_what_is_left():
    program = export(
        lambda s, x: s.second(s.first(x).relu()), values(2, 4), first=nn.Linear(4, 4), second=nn.Linear(4, 3)
    )
    ours = RulesPartitioner("ios18", skip_ops_for_coreml_delegation=["aten.linear.default"])
    pte = to_edge_transform_and_lower(program, partitioner=[ours, XnnpackPartitioner()]).to_executorch()
    plan = pte.executorch_program.execution_plan[0]
    assert [delegate.id for delegate in plan.delegates] == ["XnnpackBackend", "CoreMLBackend", "XnnpackBackend"]


@pytest.mark.parametrize(
    ("pack", "second", "shares"),
    [("ios18", torch.sinh, True), ("ios18", torch.asinh, False), ("ios17", torch.sinh, False)],
)
def test_methods_share_weights_where_they_can(pack, second, shares):
    programs = {"a": two_layers(), "b": export(lambda s, x: second(x.cos()).sin(), values(4))}
    partitioner = RulesPartitioner(pack)
    edge = to_edge_transform_and_lower(programs, partitioner=[partitioner])
    assert [(plan.method, not plan.notes) for plan in partitioner.plans] == [("a", shares), ("b", shares)]
    for name, program in programs.items():
        assert verify_lowered(program, edge.exported_program(name), Tolerance("fp16"), thorough=False).passed
        for module in coreml_delegates(edge.exported_program(name)):
            assert (read_lowered(module).name, f"ios{read_lowered(module).ios}") == (name if shares else "main", pack)
    to_edge_transform_and_lower(programs["a"], partitioner=[partitioner])
    assert len(partitioner.plans) == 1


@pytest.mark.slow
def test_the_target_comes_from_the_pack_or_the_specs_and_two_are_an_error():
    asked = CoreMLBackend.generate_compile_specs(minimum_deployment_target=ct.target.iOS16)
    partitioner = RulesPartitioner(compile_specs=asked)
    to_edge_transform_and_lower(two_layers(), partitioner=[partitioner])
    assert (
        partitioner.plan.target,
        lower(two_layers(), None).saved()[0].ios,
        lower(two_layers(), "ios26").saved()[0].ios,
    ) == ("iOS16", 15, 26)
    with pytest.raises(EngineError, match=r"iOS18.*iOS16"):
        RulesPartitioner("ios18", compile_specs=asked)


def test_a_users_passes_are_kept_beside_a_rules():
    passes = [name for name in ct.PassPipeline.DEFAULT.passes if name != "common::fuse_gelu_exact"]
    partitioner = RulesPartitioner("ios18", compile_specs=CoreMLBackend.generate_compile_specs(pass_names=passes))
    program = export(lambda s, x: s.b - x @ s.w, values(1, 2, 2, 3), w=values(3, 4), b=values(4))
    (module,) = coreml_delegates(to_edge_transform_and_lower(program, partitioner=[partitioner]).exported_program())
    assert specs.passes_in(module.compile_specs) == [
        name for name in passes if name != "common::fuse_matmul_weight_bias"
    ]


def test_constants_can_stay_outside():
    (saved,) = lower(two_layers(), take_over_constant_data=False).saved()
    assert len(saved.inputs) == 5


@pytest.mark.parametrize(
    ("option", "hint"),
    [({"ignore": ["gelu-tan"]}, "gelu-tanh"), ({"fix": ["diagonl"]}, "diagonal"),
     ({"fix": ["foreign-dtype"]}, "no optional"),
     ({"skip_ops_for_coreml_delegation": ["aten.mul.tensr"]}, "aten.mul.Tensor")],
)  # fmt: skip
def test_a_mistyped_name_is_reported(option, hint):
    with pytest.raises(EngineError, match=hint):
        RulesPartitioner("ios18", **option)


def test_a_full_graph_failure_names_the_tensor_the_reason_and_the_way_out():
    program = export(lambda s, x: x.float() / 255, torch.ones(4, dtype=torch.uint8))
    with pytest.raises(LoweringError, match=r"(?s)`inputs_0`, which is uint8.*Cast the tensor.*lower_full_graph=False"):
        lower(program, lower_full_graph=True)


def test_an_op_that_can_run_nowhere_fails_at_lowering():
    program = export(
        lambda s, x: functional.avg_pool3d(x, 2, ceil_mode=True, divisor_override=3), values(1, 1, 3, 3, 3)
    )
    with pytest.raises(
        LoweringError, match=r"(?s)aten_avg_pool3d_default.*can run nowhere.*avg-pool-divisor-ceil-mode"
    ):
        lower(program)


def test_a_dry_run_is_done_only_when_needed_and_once_and_nothing_is_kept_alive(monkeypatch):
    runs, real = [], internals.decompose_except
    monkeypatch.setattr(
        internals, "decompose_except", lambda program, kept: runs.append(weakref.ref(program)) or real(program, kept)
    )
    lower(export(lambda s, x: s.fc(x).triu().transpose(0, 1).asinh(), values(4, 4), fc=nn.Linear(4, 4)))
    assert runs == []
    partitioner = RulesPartitioner("ios18")
    program = export(
        lambda s, x, a: (s.fc(x), a @ a),
        values(2, 3, 4).bfloat16(),
        values(2, 4, 4),
        fc=nn.Linear(4, 4, bias=False).bfloat16(),
    )
    to_edge_transform_and_lower(program, partitioner=[partitioner])
    gc.collect()
    assert [run() for run in runs] == [None]
