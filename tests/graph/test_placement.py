"""Where ops land when rules meet in one model. `lower` also checks the values."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from engine.backend.coreml import internals
from tests.models import export, lower, values

FRAME = torch.arange(48, dtype=torch.uint8).reshape(1, 3, 4, 4)


@pytest.mark.parametrize(
    ("entries", "pack", "fires"), [(9, "ios18", False), (10, "ios18", True), (10, "ios17", False), (10, "ios26", True)]
)
def test_a_long_gather_stays_and_is_flagged(entries, pack, fires):
    lowered = lower(
        export(lambda s, x: x[:, s.index], values(2, 20), index=torch.ones(entries, dtype=torch.long)), pack
    )
    assert lowered.on_cpu == []
    assert [(f.rule, f.evidence[0].grade) for f in lowered.findings("not_ane")] == [
        ("gather-long-index", "reported")
    ] * fires


def test_advice_on_a_dynamic_size_says_so(rule_file):
    rules = rule_file("rules: [{id: long, summary: s, ops: [aten.index], when: result.numel > 9, verdict: not_ane}]")
    program = export(lambda s, x, i: x[i], values(20, 2), torch.arange(4), dynamic=(None, {0: Dim("n", min=2, max=16)}))
    before = dict(program.range_constraints)
    assert "depends on size" in lower(program, rules).findings("not_ane")[0].reason
    assert program.range_constraints == before


@pytest.mark.parametrize(
    "first",
    [lambda x: x, lambda x: torch.zeros_like(x) + x, lambda x: x.masked_fill(x > 9, 0), lambda x: x.flip(1).roll(1, 2),
     lambda x: x.max(1, keepdim=True).values.expand(-1, 3, -1, -1)],
)  # fmt: skip
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_8_bit_ops_run_on_the_cpu_up_to_the_cast(first, dtype):
    lowered = lower(export(lambda s, x: s.conv(first(x).float() / 255), FRAME.to(dtype), conv=nn.Conv2d(3, 2, 1)))
    assert "_to_dim_order_copy" in lowered.on_cpu
    assert {"div", "conv2d"} <= {node.op.split(".")[1] for node in lowered.plan.nodes if node.placement == "coreml"}
    assert len(lowered.plan.partitions) == 1


def test_an_int8_result_is_made_on_the_cpu():
    assert lower(export(lambda s, x: (x * 8).to(torch.int8), torch.arange(8.0))).on_cpu == ["_to_dim_order_copy"]


def quantized_linear(s, x):
    ops = torch.ops.quantized_decomposed
    activation = ops.dequantize_per_tensor(
        ops.quantize_per_tensor(x, 0.125, 0, -128, 127, torch.int8), 0.125, 0, -128, 127, torch.int8
    )
    return functional.linear(activation, ops.dequantize_per_tensor(s.weight, 0.5, 0, -128, 127, torch.int8))


def test_quantized_values_inside_a_partition_are_untouched_and_weights_stay_with_their_user():
    weight = torch.arange(8, dtype=torch.int8).reshape(2, 4)
    lowered = lower(
        export(lambda s, x: quantized_linear(s, torch.fmod(x * 2, 3.0)), torch.arange(4.0)[None], weight=weight)
    )
    assert lowered.on_cpu == ["fmod"]
    assert {node.partition for node in lowered.plan.nodes if "quantize" in node.op} == {1}


def test_no_partition_has_a_size_on_its_edge():
    dynamic = ({2: Dim("height", min=4, max=32)},)
    lowered = lower(export(lambda s, x: x.float().cos() * torch.arange(x.shape[2])[:, None], FRAME, dynamic=dynamic))
    sizes = {node.name for node in lowered.plan.nodes if node.op.startswith(("sym.", "aten.sym_size"))}
    assert sizes
    assert all(partition.inputs and not sizes & set(partition.inputs) for partition in lowered.plan.partitions)


def test_a_derived_size_may_cross_in_a_shape_and_views_stay_inside():
    def body(s, x):
        doubled = torch.cat([x, x]).view(2 * x.shape[0], 2, 2)
        return doubled.asinh().view(2 * x.shape[0], 4).cos()

    assert lower(export(body, values(3, 4), dynamic=({0: Dim("rows", min=2, max=9)},))).on_cpu == ["asinh"]


@pytest.mark.parametrize(("pack", "delegates"), [("ios17", 0), ("ios18", 1), (None, 1)])
def test_a_partition_without_inputs_needs_ios18(pack, delegates):
    assert len(lower(export(lambda s: torch.arange(6.0).cos()), pack).plan.partitions) == delegates


@pytest.mark.parametrize(
    "reduce",
    [
        torch.min,
        torch.max,
        lambda b: b.amin(1),
        lambda b: b.amax(1),
        lambda b: b[0].minimum(b[1]),
        lambda b: b[0].maximum(b[1]),
    ],
)
def test_bool_extremes_run_on_the_cpu_unless_fixed(reduce):
    program = export(lambda s, x: reduce(x > 0), values(3, 4))
    assert lower(program).rules("cpu") == {"bool-min-max"}
    assert lower(program, fix=["bool-min-max"]).on_cpu == []


def test_bfloat16_pieces_are_not_left_whole_without_a_kernel():
    layer = nn.Linear(4, 4, bias=False).bfloat16()
    lowered = lower(export(lambda s, x, a: (s.fc(x), a @ a), values(2, 3, 4).bfloat16(), values(2, 4, 4), fc=layer))
    assert "mm" in lowered.on_cpu and "matmul" not in lowered.on_cpu
    assert [node.op for node in lowered.plan.nodes if node.placement == "coreml"] == ["aten.matmul.default"]
    assert "model.float()" in lowered.findings("cpu")[0].help


FILLS = {
    "full": lambda x: torch.full((4,), 2),
    "zeros": lambda x: torch.zeros(4, dtype=x.dtype),
    "ones_like": torch.ones_like,
    "zeros_like": lambda x: torch.zeros_like(x.float(), dtype=x.dtype),
    "full_like": lambda x: torch.full_like(x, 2.0),
    "new_zeros": lambda x: x.new_zeros(4),
    "new_full": lambda x: x.new_full((4,), 2.0),
    "fill": lambda x: x.clone().fill_(2.0),
    "scalar_tensor": lambda x: torch.scalar_tensor(2.0, dtype=x.dtype),
    "empty": lambda x: torch.empty(4, dtype=x.dtype).copy_(x),
    "new_empty": lambda x: x.new_empty(4).fill_(3),
    "empty_like": lambda x: torch.empty_like(x).fill_(3),
}


@pytest.mark.parametrize("fill", FILLS)
def test_fills_keep_integers_that_float16_lacks(fill):
    lowered = lower(export(lambda s, x: FILLS[fill](x) + x, torch.full((4,), 4097)), trial=False)
    assert lowered.on_cpu == [] and "fill-dtype" in lowered.rules("repair")


@pytest.mark.parametrize("norm", [nn.RMSNorm(8), nn.RMSNorm(8, eps=1e-5), nn.GELU("tanh")])
def test_float16_models_stay_inside(norm):
    assert lower(export(lambda s, x: s.norm(x), values(2, 8).half() * 0.05, norm=norm.half()), trial=False).on_cpu == []


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize(
    "body",
    [
        lambda s, x: (x.clone(), x * 2),
        lambda s, x: (y := x * 2, y.clone(), y.clone(), y.view(4)),
        lambda s, x: x.clone(),
    ],
)
def test_each_output_is_a_value_of_its_own(body, precision):
    (saved,) = lower(export(body, values(4)), precision=precision).saved()
    assert len({*saved.inputs, *saved.outputs}) == len(saved.inputs) + len(saved.outputs)


def test_a_constant_read_inside_and_from_a_list_outside():
    def body(s, x):
        return torch.ops.aten.index_put(x, [None, s.index], x.index_select(1, s.index) * 2)

    assert lower(export(body, values(2, 4), index=torch.tensor([0, 2]))).on_cpu == ["index_put"]


def test_a_high_rank_layout_chain_stays_unless_it_is_cut():
    program = export(lambda s, x: x.view(2, 3, 2, 2, 2, 2).permute(0, 1, 3, 2, 5, 4).reshape(96).cos(), values(96))
    assert lower(program).on_cpu == []
    assert "cos" not in lower(program, skip_ops_for_coreml_delegation=["aten.permute_copy.default"]).on_cpu


@pytest.mark.slow
def test_an_op_in_a_branch_is_not_kept_whole():
    def body(s, x):
        return torch.cond(x.sum() > 0, lambda x: functional.silu(x), lambda x: x.cos(), (functional.silu(x),))

    lowered = lower(export(body, values(4)))
    assert {"cond", "sigmoid", "cos"} <= set(lowered.on_cpu) and "silu" not in lowered.on_cpu


@pytest.mark.skipif(internals.EXECUTORCH.startswith("1.5"), reason="bucketize has a kernel from ExecuTorch 1.6")
def test_an_op_outside_core_aten_runs_on_its_portable_kernel():
    assert lower(
        export(lambda s, x: torch.bucketize(x * 2, s.edges), values(6), edges=torch.linspace(-1, 1, 5))
    ).on_cpu == ["bucketize"]
