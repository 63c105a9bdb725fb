"""The forms that are reported to fail on a device are not in the saved model, or the plan says that they are."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from engine.backend.coreml.specs import compute_units_of
from tests.models import export, lower, values


def ops_of(lowered, kind):
    return [op for saved in lowered.saved() for op in saved.function.operations if op.op_type == kind]


@pytest.mark.slow
def test_no_converter_pass_or_rule_leaves_a_reported_form():
    def body(s, counts, signal, image, q):
        resized = functional.interpolate(image, (8, 8), mode="bilinear")
        attended = functional.scaled_dot_product_attention(q, q, q, s.mask)
        return counts @ s.matrix + s.matrix[0], s.conv(signal), resized, attended, counts % -3

    inputs = torch.tensor([[1, 2], [-3, 4]], dtype=torch.int32), values(2, 16, 11), values(1, 2, 4, 5), values(1, 3, 4)
    members = {"matrix": inputs[0] * 2, "mask": torch.full([3, 3], -torch.inf).triu(1)}
    conv, dynamic = nn.Conv1d(16, 2, 3, dilation=2, groups=2), ({}, {}, {2: Dim("h", max=9)}, {})
    lowered = lower(export(body, *inputs, dynamic=dynamic, conv=conv, **members))
    assert (lowered.on_cpu, lowered.findings("warn")) == ([], [])
    assert not {"linear", "resize_bilinear", "scaled_dot_product_attention", "mod"} & set(lowered.mil_ops())
    assert [op.groups.val for op in ops_of(lowered, "conv")] == [1, 1]
    (softmax,) = ops_of(lowered, "softmax")
    assert (softmax.x.op.op_type, softmax.x.op.y.val) == ("maximum", -40000)


def test_a_size_that_may_be_zero_is_declared_from_one():
    lowered = lower(export(lambda s, x: x[:, 1].cos(), values(3, 4), dynamic=({0: Dim("n", max=100)},)))
    assert list(lowered.saved()[0].default_shapes.values()) == [[1, 4]]


def test_a_size_and_one_derived_from_it_are_declared_from_the_users_minimum():
    n = Dim("n", min=1, max=9)
    program = export(lambda s, x, y: (x.cos(), y.sin()), values(3, 4), values(6, 4), dynamic=({0: n}, {0: 2 * n}))
    assert list(lower(program).saved()[0].default_shapes.values()) == [[1, 4], [2, 4]]


def test_a_size_that_export_has_fixed_is_static():
    automatic = dict.fromkeys([0, 1], Dim.AUTO(max=20))
    lowered = lower(export(lambda s, x: x.unbind(0), values(5, 4), dynamic=(automatic,)))
    (given,) = lowered.saved()[0].function.inputs.values()
    assert given.shape[0] == 5 and given.shape[1] != 4


def test_a_value_that_is_stored_and_returned_keeps_its_buffer_in_the_program():
    def body(s, x):
        merged = s.cache + x
        s.cache[:] = merged
        return merged

    lowered = lower(export(body, values(2, 32), cache=torch.zeros(2, 32)))
    assert (lowered.on_cpu, ops_of(lowered, "coreml_update_state")) == ([], [])


@pytest.mark.slow
def test_an_ordinary_encoder_gets_no_warning_and_its_masked_mean_a_repair():
    def body(s, x, padding):
        return s.layer(x, src_key_padding_mask=padding)

    def pooled(s, x, padding):
        weight = (~padding).unsqueeze(-1)
        return (body(s, x, padding) * weight).sum(1) / weight.float().sum(1)

    layer, length = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), {1: Dim("n", min=2, max=9)}
    inputs = values(2, 3, 8), torch.tensor([[False, False, True], [False, True, True]])
    plans = [
        lower(export(each, *inputs, dynamic=(length, length), layer=layer), right=False) for each in (body, pooled)
    ]
    assert [lowered.rules("warn") for lowered in plans] == [set(), set()]
    assert ["masked-mean-dynamic" in lowered.rules("repair") for lowered in plans] == [False, True]


def test_a_masked_mean_is_a_matrix_product_and_no_mask_is_expanded_to_a_run_time_shape():
    def body(s, x, mask):
        weight = mask.unsqueeze(-1).expand(x.size()).float()
        return (x * weight).sum(1) / weight.sum(1).clamp(min=1e-9)

    length = {1: Dim("n", min=2, max=9)}
    lowered = lower(export(body, values(1, 3, 8), torch.tensor([[1, 1, 0]]), dynamic=(length, length)))
    assert (lowered.on_cpu, lowered.findings("warn"), len(ops_of(lowered, "matmul"))) == ([], [], 1)
    assert "shape" not in lowered.mil_ops()


def test_the_saved_model_has_joined_tokens_and_a_clipped_quantized_product():
    def rounded(x, scale):
        grid, ops = (scale, 3, -128, 127, torch.int8), torch.ops.quantized_decomposed
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid), *grid)

    def body(s, x):
        tokens = torch.cat([s.first.expand(2, -1, -1), s.registers.expand(2, -1, -1), x], 1)
        return tokens, rounded(x.cos() * rounded(x, 1 / 16), 0.25)

    lowered = lower(export(body, values(2, 5, 4), first=values(1, 1, 4), registers=values(1, 4, 4)))
    assert [len(op.values) for op in ops_of(lowered, "concat")] == [2]
    assert [(op.alpha.val, op.beta.val) for op in ops_of(lowered, "clip")] == [(-131 / 4, 124 / 4)]


@pytest.mark.slow
def test_under_fix_attention_repeats_no_keys_and_slices_its_queries():
    def repeated(x):
        return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)

    def body(s, q, k):
        return functional.scaled_dot_product_attention(q, repeated(k), repeated(k.cos()), scale=0.3)

    program = export(body, values(1, 4, 640, 4), values(1, 2, 5, 4))
    plain, fixed = (lower(program, "ios26", fix=fix).mil_ops() for fix in (False, True))
    assert [(ops.count("tile"), ops.count("softmax")) for ops in (plain, fixed)] == [(2, 1), (0, 16)]


def units_of(lowered):
    """As the file has them."""
    plan = copy.deepcopy(lowered.edge).to_executorch().executorch_program.execution_plan[0]
    return [compute_units_of(delegate.compile_specs) for delegate in plan.delegates]


def remembering(rows, dynamic=None):
    def body(s, x):
        return s.layer(s.memory.add_(x.sum(0)))

    return export(body, values(3, 100), dynamic=dynamic, memory=torch.zeros(rows, 100), layer=nn.Linear(100, 100))


@pytest.mark.slow
def test_state_of_an_odd_width_never_meets_the_neural_engine():
    small, ranged, large = map(lower, (remembering(2), remembering(64, ({0: Dim("n", max=9)},)), remembering(512)))
    for lowered in (small, ranged):
        assert (units_of(lowered), len(ops_of(lowered, "coreml_update_state"))) == (["cpu_and_gpu"], 1)
        assert "state-width" in lowered.rules("repair")
    assert (units_of(large), ops_of(large, "coreml_update_state")) == (["all"], [])
    assert units_of(lower(remembering(2), ignore=["state-width"])) == ["all"]


def test_only_the_delegate_with_a_fault_loses_a_compute_unit():
    def body(s, x, weight):
        return torch.conv1d(x, weight).flatten().argmax().float().cos()

    assert units_of(lower(export(body, values(1, 2, 5), values(3, 2, 3)), precision="fp32")) == ["cpu_and_ne", "all"]


def test_an_output_that_the_passes_would_merge_with_state_is_computed_apart():
    lowered = lower(export(lambda s, x: s.memory.add_(x) * 1.0, values(32), memory=torch.zeros(32)))
    (output,) = lowered.saved()[0].function.outputs
    assert (output.op.op_type, lowered.findings("warn")) == ("maximum", [])
