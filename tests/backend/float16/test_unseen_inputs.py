"""Float16 on inputs that the lowering never saw. Each model is lowered on one example by a bare partitioner."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from engine import verify
from engine.backend.coreml.specs import enumerated_inputs, enumerated_shapes_spec
from engine.graph.inputs.shapes import DynamicSizes
from engine.runtime.execution.edge import EdgeRunner
from tests.models import export, lower, values


def decibels(lowered, *inputs):
    with torch.no_grad():
        want = lowered.program.module()(*inputs).double()
        got = EdgeRunner({"forward": lowered.edge.exported_program()})("forward", list(inputs))[0]
    return float(20 * (want.norm() / (got - want).norm()).log10().nan_to_num(-math.inf, math.inf, -math.inf))


def linear(inputs, outputs, gain=1.0):
    torch.manual_seed(inputs + outputs)
    layer = nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
    layer.weight *= gain
    return layer


def normed(x):
    return functional.layer_norm(x, x.shape[-1:])


def peaking_at(peak, body, x):
    gain = peak / float(body(x).abs().max())
    return export(lambda s, x: normed(body(x) * gain), x)


@pytest.mark.parametrize("peak", [3_000, 9_000, 16_000, 500_000])
def test_a_value_that_a_norm_reads_has_wide_headroom_on_both_sides(peak):
    x = values(4, 32)
    lowered = lower(peaking_at(peak, lambda x: x * torch.linspace(1, 2, 32), x))
    assert min(decibels(lowered, x * gain) for gain in (0.003, 8, 32)) > 40 and lowered.float32_ops() == []
    assert lowered.plan.partitions[0].float16_room.times >= 32


def test_a_gated_layer_takes_inputs_8_times_as_large():
    layers = {"gate": linear(32, 64, 40), "up": linear(32, 64, 41), "down": linear(64, 32, 0.1)}
    x = values(4, 32)
    program = export(lambda s, x: normed(s.down(functional.silu(s.gate(x)) * s.up(x))), x, **layers)
    lowered = lower(program)
    assert min(decibels(lowered, x * gain) for gain in (0.03, 8)) > 40 and lowered.float32_ops() == []


def test_a_quiet_value_is_scaled_up_and_stays_in_float16():
    x = values(4, 32)
    lowered = lower(export(lambda s, x: s.norm(x * 1e-5), x, norm=nn.LayerNorm(32, eps=1e-14)))
    assert decibels(lowered, x * 0.1) > 40 and lowered.float32_ops() == []


def with_a_rare_token():
    torch.manual_seed(0)
    table = nn.Embedding(5000, 16).requires_grad_(False)
    table.weight[4321] *= 2000
    return export(lambda s, ids: normed(s.fc(s.table(ids))), torch.arange(8), table=table, fc=linear(16, 16, 100))


def with_a_rare_direction(norm):
    """No random input comes near the one row of the weight that is large."""
    fc = linear(1024, 8)
    fc.weight[0] *= 6000
    return export(lambda s, x: normed(s.fc(norm(x))), values(2, 1024), fc=fc), (fc.weight[:1] / 100).repeat(2, 1)


def with_a_long_sum():
    length = {1: Dim("length", min=2, max=4096)}
    return export(lambda s, x: x.sum(1) / x.sum((1, 2))[:, None].sqrt(), values(1, 8, 2) + 40, dynamic=(length,))


UNSEEN = {
    "other token ids": lambda: (with_a_rare_token(), torch.full([8], 4321)),
    "the weights let": lambda: with_a_rare_direction(normed),
    "a value after a norm": lambda: with_a_rare_direction(lambda x: functional.rms_norm(x, [1024], eps=1e-6)),
    "the largest declared size": lambda: (with_a_long_sum(), values(1, 4096, 2) + 40),
    "stand in": lambda: (
        export(lambda s, x: normed(s.fc(x)), torch.zeros(4, 32), fc=linear(32, 32, 2e5)),
        values(4, 32),
    ),
}


@pytest.mark.parametrize("evidence", UNSEEN)
def test_what_the_example_does_not_show_is_repaired(evidence):
    program, unseen = UNSEEN[evidence]()
    plain = lower(program, ignore=["float16-range"], right=False)
    assert evidence in plain.plan.notes[0] and decibels(plain, unseen) < 0
    fixed = lower(program)
    assert decibels(fixed, unseen) > 40 and not fixed.rules("warn") & {"float16-range", "float16-error"}


def test_the_weights_of_two_layers_after_a_norm_decide_a_free_scale():
    up, down = linear(1024, 2, 50), linear(2, 8, 300)

    def body(s, x):
        return normed(s.down(s.up(normed(x)).relu()) + x[:, :8])

    rest = values(2, 1024)
    example = rest - 0.9 * rest @ up.weight.pinverse() @ up.weight + up.weight.sum(0) * 0.005
    lowered = lower(export(body, example, up=up, down=down))
    assert decibels(lowered, up.weight) > 40 and lowered.float32_ops() == []
    assert any("the weights allow" in finding.reason for finding in lowered.findings("repair"))


@pytest.mark.parametrize(("fill", "word"), [(0.0, "is 0 "), (1.0, "is 1 "), (math.nan, "is NaN ")])
def test_an_example_that_tells_nothing_is_said_to_and_a_mask_is_kept(fill, word):
    def body(s, x, keep):
        return (s.fc(x) + (1 - keep) * -1e4).softmax(-1)

    lowered = lower(export(body, torch.full([4, 8], fill), torch.ones(8), fc=linear(8, 8)), right=False)
    (note,) = lowered.plan.notes
    assert "`inputs_0` " + word in note and "stood in" in note and lowered.findings("warn") == []


def test_verify_tries_the_largest_declared_size():
    program = with_a_long_sum()
    report = verify(program, lowered=lower(program, ignore=["float16-range"], right=False).edge)
    assert not report.passed and [row.call for row in report.outputs if not row.passed] == ["[1, 4096, 2]"]


def test_a_size_beyond_the_memory_limit_is_halved_and_said_to_be():
    length = {1: Dim("length", min=2, max=1 << 17)}
    program = export(lambda s, x: functional.scaled_dot_product_attention(x, x, x), values(1, 4, 8), dynamic=(length,))
    largest = DynamicSizes(program).largest({})
    assert largest.shapes == {0: [1, 4096, 8]} and "[1, 131072, 8], would take more than 1 GB" in largest.shortfall
    assert DynamicSizes(program).largest({0: [[1, 4, 8], [1, 64, 8]]}).shapes == {0: [1, 64, 8]}


def speech(pitch):
    time, harmonics = torch.arange(2400) / 16_000, torch.arange(1, 20)[:, None]
    buzz = (torch.sin(2 * math.pi * pitch * harmonics * time) / harmonics).sum(0) * torch.sin(25 * time).abs()
    return (0.1 * buzz + 0.003 * values(2400))[None]


@pytest.mark.slow
@pytest.mark.parametrize(
    "spectrum",
    [
        lambda z: z.abs() ** 2,
        lambda z: (z.real * 32768).square() + (z.imag * 32768).square(),
        lambda z: (torch.view_as_real(z).pow(2).sum(-1) + 1e-12).sqrt(),
    ],
    ids=["power", "power of 16-bit samples", "magnitude"],
)
def test_a_log_mel_front_end_is_right_from_quiet_speech_to_full_scale(spectrum):
    def body(s, sound):
        frames = torch.stft(sound, 400, 160, window=s.window, return_complex=True)
        return (s.bank @ spectrum(frames)).clamp(min=1e-10).log10()

    bank = (1 - (torch.arange(201) - torch.linspace(3, 196, 40)[:, None]).abs() / 5).clamp(min=0) / 40
    lowered = lower(export(body, speech(110), window=torch.hann_window(400), bank=bank))
    other = speech(190)
    assert min(decibels(lowered, other * gain) for gain in (0.003, 1, 1 / other.abs().max())) > 35
    assert "conv" not in lowered.float32_ops() and lowered.findings("warn") == []


def test_much_work_in_float32_is_warned_of_and_a_little_is_not():
    def large(s, x):
        return s.fc(x).sin()

    program = export(large, values(4, 64) * 30, fc=linear(64, 64, 100))
    (warning,) = lower(program).findings("warn")
    assert warning.rule == "float32-share" and "leave the Neural Engine" in warning.reason
    assert lower(program, ignore=["float32-share"]).findings("warn") == []
    little = lower(export(lambda s, x: s.fc((x * 9).exp().log().tanh()), values(2, 8).repeat(1, 8), fc=linear(64, 64)))
    assert little.float32_ops() and little.findings("warn") == []


def test_the_plan_states_the_headroom_of_the_tightest_value():
    lowered = lower(export(lambda s, x: (x * 1000).tanh() + x, torch.tensor([1.0, -6.5504, 2.0])))
    headroom = lowered.plan.partitions[0].float16_room
    assert (headroom.times, headroom.node) == (10, "aten_mul_tensor")
    assert "inputs at least 8 times as large; the tightest value peaks at 6,550 of 65,504, in aten_mul" in str(
        lowered.plan
    )
    ids = lower(export(lambda s, ids: s.table[ids] * 1000, torch.tensor([0, 1]), table=torch.tensor([1.0, -6.5504])))
    assert "headroom for values 10 times as large" in str(ids.plan)


def softplus_by_hand():
    x = torch.linspace(-3, 3, 64)
    return export(lambda s, x: (1 + x.exp()).log(), x), x


def test_the_stated_headroom_holds_for_a_value_that_grows_faster_than_the_input():
    program, x = softplus_by_hand()
    lowered = lower(program, ignore=["float16-range"], right=False)
    times = lowered.plan.partitions[0].float16_room.input_times
    assert decibels(lowered, x * times) > 40 > decibels(lowered, x * 4) and "headroom for inputs" in str(lowered.plan)


def test_the_stated_headroom_holds_at_the_largest_size():
    length = {1: Dim("length", min=2, max=512)}
    lowered = lower(export(lambda s, x: x.sum(1), values(1, 8, 2) + 40, dynamic=(length,)))
    assert 2 < lowered.plan.partitions[0].float16_room.input_times < 4


AMPLIFIED_OVERFLOWS = {
    "exponential": lambda s, x: (1 + x.exp()).log(),
    "softmax by hand": lambda s, x: x.exp() / x.exp().sum(),
    "power": lambda s, x: (x**4 + 1).rsqrt() * x,
    "result": lambda s, x: x * 5000,
}


@pytest.mark.parametrize("name", AMPLIFIED_OVERFLOWS)
def test_what_overflows_on_the_amplified_probe_is_repaired(name):
    x = softplus_by_hand()[1]
    lowered = lower(export(AMPLIFIED_OVERFLOWS[name], x))
    assert decibels(lowered, x * 8) > 40


def test_an_overflow_on_the_amplified_probe_that_does_no_harm_is_left():
    x = softplus_by_hand()[1]
    lowered = lower(export(lambda s, x: 1 / (1 + x.exp()), x))
    assert lowered.float32_ops() == [] and lowered.plan.partitions[0].float16_room.input_times == 8


def test_ids_are_tried_as_a_text_has_them():
    """As in T5, the peak comes with one frequent token, whose own row is ordinary."""
    torch.manual_seed(0)
    table = nn.Embedding(30_000, 16).requires_grad_(False)
    table.weight[1, 0], table.weight[2:, 0], table.weight[0, 0] = 1, 0, 0
    program = export(
        lambda s, ids: normed((x := s.table(ids)) + x[:, :1] * x * 6e4), torch.arange(500, 520), table=table
    )
    assert "float16-range" in lower(program).rules("repair")


def test_the_probes_get_each_inputs_enumerated_shapes():
    length = {1: Dim("length", min=2, max=512)}
    program = export(lambda s, bias, x: x + bias, values(2), values(1, 8, 2), dynamic=(None, length))
    shapes = [[1, 8, 2], [1, 64, 2]]
    assert enumerated_inputs([enumerated_shapes_spec(program, {"inputs_1": shapes})], program) == {1: shapes}
