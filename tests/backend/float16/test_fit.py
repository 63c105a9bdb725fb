"""Measuring, rescaling and float32, through a bare partitioner. `lower` also checks the values."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from engine import EngineError, RuleError, load_rules, verify
from engine.graph.planning.records import MEASURED
from engine.runtime.execution.edge import EdgeRunner
from tests.models import export, lower, values


def residual(gain=3e4, example=None):
    """As in T5: each branch adds to a stream that only norms read, and that outgrows float16."""
    torch.manual_seed(0)
    layers = {name: nn.Linear(16, 16).requires_grad_(False) for name in ("up", "gate", "down", "head")}
    layers["down"].weight *= gain

    def body(s, x):
        for _ in range(2):
            normed = functional.rms_norm(x, [16], eps=1e-6)
            x = x + s.down(functional.gelu(s.gate(normed)) * s.up(normed) * 20)
        return s.head(functional.layer_norm(x, [16]))

    return export(body, values(4, 16) if example is None else example, **layers)


@pytest.mark.parametrize("ignore", [["float16-range"], ["float16-range", "float16-error"]])
def test_an_ignored_overflow_is_left_and_the_plan_says_so(ignore):
    lowered = lower(residual(), ignore=ignore, right=False)
    (note,) = lowered.plan.notes
    assert "ignored" in note and ("not measured" if len(ignore) == 2 else "infinities or NaNs") in note
    assert lowered.findings("warn") == lowered.float32_ops() == [] and not lowered.verify().passed


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"trial": False}, {"fix": ["float16-range"]}], ids=str)
def test_the_stream_is_rescaled_and_every_op_stays_in_float16(options):
    lowered = lower(residual(), **options)
    assert (len(lowered.plan.partitions), lowered.float32_ops(), lowered.findings("warn")) == (1, [], [])
    (finding,) = (f for f in lowered.findings("repair") if f.rule == "float16-range" and f.draft)
    assert "it peaks at" in finding.reason and finding.draft["scale"] <= 1 / 16
    touched = [node.op for node in lowered.plan.nodes if any(f.rule == "float16-range" for f in node.findings)]
    assert [op.split(".")[1] for op in touched] == ["linear", "add", "rms_norm", "linear", "add", "layer_norm"]


def test_a_model_that_fits_is_left_alone():
    assert not {"float16-range", "float16-error"} & lower(residual(1.0)).rules("repair")


def test_samples_are_measured_and_leave_headroom():
    def body(s, x):
        return functional.layer_norm(x * 100 + s.fc(x), [8])

    fc, small, large = nn.Linear(8, 8), values(2, 8), values(2, 8) * 300
    assert lower(export(body, small, fc=fc)).rules("repair") == set()
    lowered = lower(export(body, small, fc=fc), samples=[(small,), (large,)])
    lowered.program = export(body, large * 4, fc=fc)
    assert lowered.rules("repair") == {"float16-range"} and lowered.verify().passed


def test_a_later_call_is_measured_with_the_state_before_it():
    def body(s, x):
        return functional.layer_norm(s.total.add_(x) * 100, [32])

    program = export(body, values(32) * 3, total=torch.zeros(32))
    assert lower(program, samples=[(values(32) * 3,)], right=False).rules("repair") <= {"float16-operand"}
    assert "float16-range" in lower(program, samples=[(values(32) * 3,)] * 9).rules("repair")


def test_a_buffer_that_outgrows_float16_stays_in_the_program():
    def body(s, x):
        return s.energy.add_(x * x * 1e5).sqrt() + s.total.add_(x)

    lowered = lower(export(body, values(32), energy=torch.zeros(32), total=torch.zeros(32)))
    assert {state.name: state.placement for state in lowered.plan.state} == {"energy": "cpu", "total": "coreml"}


def test_an_input_of_rank_0_is_measured_too():
    program = export(lambda s, x, gain: functional.layer_norm(x * gain + x, [8]), values(2, 8) * 300, torch.tensor(2e2))
    lowered = lower(program)
    assert "float16-range" in lowered.rules("repair") and lowered.plan.notes == []


def test_a_mask_is_no_peak():
    def body(s, x, keep):
        return (x @ x.T + (1 - keep.float()) * torch.finfo(torch.float32).min).softmax(-1) @ x

    lowered = lower(export(body, values(4, 8), torch.tensor([1, 1, 0, 1])))
    assert lowered.float32_ops() == [] and "float16-range" not in lowered.rules("repair")


def test_what_no_scale_can_repair_stays_in_float32_inside_the_delegate():
    lowered = lower(export(lambda s, x: s.fc((x * 9).exp().log().tanh()), values(2, 8), fc=nn.Linear(8, 8)))
    assert (len(lowered.plan.partitions), lowered.float32_ops()) == (1, ["exp", "log"])


@pytest.mark.parametrize("outside", [[], ["aten.log.default"]], ids=["returned", "passed to the CPU"])
def test_an_output_stays_in_float32_with_its_op_and_the_others_do_not(outside):
    def body(s, x):
        return (x * 9).exp().log() if outside else (x * 9).exp(), x.tanh()

    lowered = lower(export(body, torch.linspace(-1, 2, 8)), skip_ops_for_coreml_delegation=outside)
    assert sorted(out.is_tensor_or_scalar_of("fp32") for out in lowered.saved()[0].function.outputs) == [False, True]


@pytest.mark.parametrize(
    ("body", "x"),
    [(lambda s, x: x.t().contiguous(), values(2, 8) * 1e5), (lambda s, n: n.float(), torch.tensor([1, 100_000]))],
    ids=["a clone", "a cast"],
)
def test_a_large_output_is_right_whatever_makes_it(body, x):
    assert lower(export(body, x)).rules("warn").isdisjoint(MEASURED)


def oscillator():
    return export(
        lambda s, hz: s.fc(torch.sin(2 * math.pi * (hz / 2400).cumsum(1)).view(-1, 8)),
        values(1, 1200) + 220,
        fc=nn.Linear(8, 8),
    )


@pytest.mark.slow
def test_rounding_is_repaired_with_few_ops_and_no_costly_one():
    ignored = lower(oscillator(), ignore=["float16-error"], right=False)
    assert ignored.float32_ops() == [] and "float16-error is ignored" in ignored.plan.notes[0]
    kept = lower(oscillator()).float32_ops()
    assert "cumsum" in kept and "linear" not in kept and len(kept) <= 4


@pytest.mark.slow
@pytest.mark.parametrize("model", [residual, oscillator])
def test_the_choices_can_be_reused_without_data(rule_file, model):
    measured = lower(model())
    path = rule_file(measured.plan.draft_rules())
    reused = lower(model(), ["ios18", path], ignore=MEASURED)
    assert reused.mil_ops() == measured.mil_ops() and reused.float32_ops() == measured.float32_ops()


def test_a_users_rule_keeps_a_module_in_float32(rule_file):
    path = rule_file("rules: [{id: mine, summary: s, modules: [second], verdict: float32}]")
    program = export(
        lambda s, x: s.second(s.first(x).tanh()).relu(),
        values(2, 4),
        first=nn.Linear(4, 4),
        second=nn.Sequential(nn.Linear(4, 4), nn.Mish()),
    )
    lowered = lower(program, ["ios18", path])
    assert len(lowered.plan.partitions) == 1 and lowered.mil_ops().count("linear") == 2
    assert lowered.float32_ops().count("linear") == 1 and lowered.float32_ops()[-1] == "mul"


def test_a_scale_is_a_power_of_two(rule_file):
    with pytest.raises(RuleError, match="power of two"):
        load_rules(rule_file("rules: [{id: a, summary: s, ops: [aten.add], verdict: repair, scale: 0.1}]"))


@pytest.mark.parametrize(
    ("samples", "words"),
    [
        ([], "is empty"),
        (values(2), "a list of calls"),
        ([(values(3),)], "has shape"),
        ([("other", ())], "no method"),
        ([{"y": 1}], "no input 'y'"),
    ],
)
def test_bad_samples_are_named(samples, words):
    with pytest.raises(EngineError, match=words):
        lower(export(lambda s, x: x.cos(), values(2)), samples=samples)


@pytest.mark.parametrize("outside", [[], ["aten.embedding.default"]], ids=["in Core ML", "outside"])
def test_a_sample_that_cannot_run_is_told_of_and_hides_nothing(outside):
    def body(s, ids, x):
        return (s.table(ids) + x).exp().log1p()

    ids, bad, x = torch.tensor([1, 2]), torch.tensor([1, 99]), values(2, 4)
    program = export(body, ids, x / 9, table=nn.Embedding(8, 4))
    samples = [(bad, x * 4), (ids, x / 9), (ids, x * 2)]
    lowered = lower(program, samples=samples, skip_ops_for_coreml_delegation=outside)
    (note,) = lowered.plan.notes
    assert ("samples[0]" if outside else "1 of 3 calls") in note
    assert verify(program, lowered=lowered.edge, samples=[(ids, x * 16)]).passed


def test_a_random_op_does_not_hide_an_overflow():
    program = export(lambda s, x: functional.layer_norm((x + torch.randn(4, 8)) * 3e4, [8]), values(4, 8))
    assert "float16-range" in lower(program, right=False).rules("repair")


def test_results_that_are_all_nan_are_said_to_check_nothing():
    notes = lower(export(lambda s, x: (-x.abs() - 1).sqrt(), values(8)), right=False).plan.notes
    assert len(notes) == 2 and all("NaN" in note for note in notes)


@pytest.mark.slow
def test_codes_that_float16_gets_wrong_in_bulk_are_repaired_for_other_inputs_too():
    def body(s, x):
        return (x.square().sum(-1, keepdim=True) - 2 * x @ s.book.T + s.book.square().sum(-1)).argmin(-1)

    program, other = export(body, values(200, 8) + 20, book=values(256, 8) + 20), values(201, 8)[1:] + 20
    assert not lower(program, ignore=["float16-error"], right=False).verify().passed
    assert verify(program, lowered=lower(program).edge, samples=[(other,)]).passed


def in_float16(body, example, **layers):
    """Returns the program in float16, and the same weights in float32."""
    narrow = {name: layer.half() for name, layer in layers.items()}
    wide = {name: copy.deepcopy(layer).float() for name, layer in narrow.items()}
    return export(body, example.half(), **narrow), export(body, example.half().float(), **wide)


def loud_layer(gain):
    torch.manual_seed(0)
    layer = nn.Linear(16, 16).requires_grad_(False)
    layer.weight *= gain
    return layer


FLOAT16_MODELS = {
    "scaled": lambda s, x: functional.layer_norm(x + s.fc(s.fc(x)), [16]),
    "kept in float32": lambda s, x: (s.fc(x) / 30).exp().log1p(),
    "with state": lambda s, x: s.total.add_(functional.layer_norm(s.fc(s.fc(x)), [16])) * 2,
    "with casts": lambda s, x: functional.layer_norm(s.fc(s.fc(x).float().relu().to(x.dtype)).float(), [16]),
}


@pytest.mark.parametrize("name", FLOAT16_MODELS)
def test_a_model_that_comes_in_float16_is_repaired(name):
    x = values(4, 16).half()
    narrow, wide = in_float16(FLOAT16_MODELS[name], x, fc=loud_layer(500), total=torch.zeros(4, 16))
    lowered = lower(narrow, right=False)
    got = EdgeRunner({"forward": lowered.edge.exported_program()})("forward", [x])[0]
    torch.testing.assert_close(got.float(), wide.module()(x.float()), atol=0.02, rtol=0.01)
    assert "linear" not in lowered.float32_ops() and lowered.rules("warn").isdisjoint(MEASURED)


def test_an_output_that_overflows_in_a_float16_model_too_is_no_warning():
    lowered = lower(export(lambda s, x: (x * 300) * 300 + x, values(4, 8).half()))
    assert lowered.rules("warn").isdisjoint(MEASURED)


def test_a_rule_keeps_an_op_of_a_float16_model_in_float32(rule_file):
    path = rule_file("rules: [{id: mine, summary: s, modules: [fc], verdict: float32}]")
    program = in_float16(lambda s, x: s.fc(x).tanh(), values(4, 16), fc=loud_layer(1))[0]
    assert lower(program, ["ios18", path]).float32_ops() == ["linear"] and lower(program).float32_ops() == []


@pytest.mark.slow
def test_a_bfloat16_model_is_one_delegate_and_keeps_its_edges():
    def body(s, x):
        s.total.add_(s.fc(x).float().softmax(-1).to(torch.bfloat16))
        return s.total * 2

    program = export(
        body, values(2, 32).bfloat16(), fc=nn.Linear(32, 32).bfloat16(), total=torch.zeros(2, 32).bfloat16()
    )
    assert "--fix" in lower(program, right=False).findings("cpu")[0].help
    lowered = lower(program, fix=True)
    edge = lowered.edge.exported_program().graph
    assert (len(lowered.plan.partitions), lowered.on_cpu, lowered.float32_ops()) == (1, ["_to_dim_order_copy"] * 2, [])
    assert {n.meta["val"].dtype for n in [*edge.find_nodes(op="placeholder"), *edge.output_node().args[0]]} == {
        torch.bfloat16
    }
    assert program.state_dict["fc.weight"].dtype == torch.bfloat16


def test_an_epsilon_below_float16s_range_still_keeps_a_row_of_zeros_finite():
    padded = functional.pad(values(2, 8), [0, 0, 0, 1])
    lowered = lower(export(lambda s, x: s.norm(x), padded, norm=nn.LayerNorm(8, eps=1e-12)))
    assert [finding for node in lowered.plan.nodes for finding in node.findings] == []


SILENCE_AND_SOUND = torch.tensor([0.0, 0.0, 1e-3, 0.5, 30.0])


@pytest.mark.parametrize(
    "floored",
    [
        lambda x: x.clamp(min=1e-10).log10(),
        lambda x: x.clamp_min(1e-12).log2(),
        lambda x: torch.clip(x, 1e-10, 10.0).log(),
        lambda x: torch.maximum(torch.tensor(1e-10), x).log10(),
        lambda x: (1e-20 + x).log(),
    ],
)
def test_the_log_of_silence_is_that_of_its_floor_even_if_the_example_is_loud(floored):
    lowered = lower(export(lambda s, x: floored(x), SILENCE_AND_SOUND + 1))
    assert (len(lowered.plan.partitions), lowered.on_cpu, lowered.float32_ops()) == (1, [], [])
    assert verify(lowered.program, lowered=lowered.edge, samples=[(SILENCE_AND_SOUND,)]).passed


def test_a_constant_that_float16_must_raise_is_measured_as_raised():
    program = export(lambda s, x: x.clamp(min=1e-12) ** 0.05, SILENCE_AND_SOUND)
    assert "pow" in lower(program).float32_ops()


def attention_with_a_large_key_bias():
    torch.manual_seed(0)
    layers = {name: nn.Linear(64, 64).requires_grad_(False) for name in ("query", "key")}
    layers["key"].bias *= 1e4

    def body(s, x):
        query, key = (layer(x).view(1, 8, 2, 32).transpose(1, 2) for layer in (s.query, s.key))
        return (query @ key.transpose(2, 3) * 0.2).softmax(-1)

    return export(body, values(1, 8, 64), **layers)


@pytest.mark.slow
def test_a_large_key_bias_is_left_out_and_the_layer_keeps_its_module(rule_file):
    assert not lower(attention_with_a_large_key_bias(), ignore=["key-bias", *MEASURED], right=False).verify().passed
    path = rule_file("rules: [{id: mine, summary: s, modules: [key], verdict: float32}]")
    lowered = lower(attention_with_a_large_key_bias(), ["ios18", path])
    assert "key-bias" in lowered.rules("repair") and "linear" in lowered.float32_ops()
    assert {weight.module for weight in lowered.plan.weights} == {"query", "key"}
