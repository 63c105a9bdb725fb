"""Compressed weights on every route, through a bare partitioner."""

import math
import re

import pytest
import torch
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import engine
from engine.backend.compression.allocation import Option, allocate
from engine.backend.compression.quantizers import Rounder
from engine.backend.compression.sensitivity import Sensitivity
from engine.backend.compression.weight_matrix import LearnedWeight
from engine.backend.coreml import internals, specs
from engine.language.rules.weight_formats import FORMATS, parse_size
from tests.models import Model, export, lower, values


class Mixed(nn.Module):
    """A weight of each kind: tied, convolved, transposed and stacked. The mask and the table are not learned."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.conv, self.head = nn.Embedding(96, 64), nn.Conv1d(64, 64, 3, padding=1), nn.Linear(64, 96)
        self.head.weight = self.table.weight
        self.by_columns, self.stack = nn.Parameter(values(64, 64) / 8), nn.Parameter(values(2, 64, 64) / 8)
        self.register_buffer("waves", torch.outer(torch.arange(64.0), torch.arange(64.0)).cos() / 8)

    def forward(self, ids):
        x = self.conv(self.table(ids).mT).mT.tanh() @ self.by_columns
        return self.head((x @ self.stack).sum(0, keepdim=True) @ self.waves / 8)


IDS = torch.arange(12)[None] * 7


def lowered_file(program, rules="ios18", **options):
    partitioner = engine.RulesPartitioner(rules, **options)
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner])
    assert not any("not checked" in note for note in partitioner.plan.notes)
    return engine.to_executorch(edge).buffer, partitioner.plan


def backend_quantizer(**config):
    config = {"mode": "linear_symmetric", "dtype": "int4", "granularity": "per_channel"} | config
    return CoreMLBackend.generate_compile_specs(
        minimum_deployment_target=internals.opset(18), op_linear_quantizer_config=config
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rules", "words", "decibels"),
    [
        ("int8", "ios18", "int8 by channel", (35, 50)),
        ("int4", None, "int4 in blocks", (12, 25)),
        ("palette4", "ios18", "4-bit palette", (12, 25)),
        ("palette6", "ios16", "6-bit palette", (22, 35)),
    ],
)
def test_every_learned_weight_gets_the_format_and_a_file_alone_verifies(name, rules, words, decibels):
    program = torch.export.export(Mixed(), (IDS,))
    file, plan = lowered_file(program, rules, weights=name)
    *learned, waves = sorted(plan.weights, key=lambda weight: weight.bits)
    assert len(learned) == 4 and {weight.bits for weight in learned} == {FORMATS[name].bits}
    assert (waves.bits, waves.bytes) == (16, 8192) and words in str(plan)
    assert 0 < len(file) - sum(weight.bytes for weight in plan.weights) < 45_000
    assert ("leave the Neural Engine" in plan.weights[0].neural_engine) == (name == "int4")
    report = engine.verify(program, lowered=file, max_kl=10)
    assert report.passed and min(row.snr_db for row in report.outputs) > 50, str(report)
    loss = report.compression
    assert decibels[0] < loss.snr_db < decibels[1] and 0 < loss.kl_divergence < 1 and len(loss.layers) == 4
    assert ("warning" in str(report).splitlines()[0]) == loss.is_large


@pytest.mark.parametrize("axes", [2, 3])
def test_a_convolutions_palettes_stay_in_core_ml_although_they_have_more_than_5_dims(axes):
    torch.manual_seed(0)
    layer = (nn.Conv2d if axes == 2 else nn.Conv3d)(16, 32, 3)
    lowered = lower(torch.export.export(layer, (values(1, 16, *[4] * axes),)), weights="palette4")
    assert lowered.on_cpu == [] and [weight.bits for weight in lowered.plan.weights] == [4]


def stack(**layers):
    torch.manual_seed(1)
    layers = {name: nn.Linear(64, 64) for name in "abc"} | layers
    return Model(lambda s, x: s.c(s.b(s.a(x).relu()).relu()), **layers).requires_grad_(False)


def test_the_loss_names_its_layer_and_can_be_a_gate():
    model = stack()
    model.a.bias[0], model.b.weight[:, 0] = -100, 30
    report = engine.verify(model, (values(4, 64),), weights="int8", min_db=60)
    assert report.compression.layers[0].module == "b" and report.compression.layers[0].share > 0.9
    assert all(row.passed for row in report.outputs) and report.status == "failed" and "over the limit" in str(report)


@pytest.mark.slow
def test_torchaos_int8_stays_int8_and_is_measured_against_its_original():
    original, model = stack(), stack()
    quantize_(model, Int8WeightOnlyConfig())
    program = torch.export.export(model, (values(2, 3, 64),))
    file, plan = lowered_file(program)
    assert [(weight.module, weight.bits) for weight in plan.weights] == [("a", 8), ("b", 8), ("c", 8)]
    assert 35 < engine.verify(program, lowered=file, original=original).compression.snr_db < 60
    assert engine.verify(program, lowered=file, min_db=20).status == "not checked"


@pytest.mark.slow
def test_the_backends_quantizer_leaves_masks_and_tables_and_its_fused_weights_are_found():
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(64).requires_grad_(False)
    norm.weight.uniform_(-2, 2)

    def body(s, x):
        y = s.norm(s.conv(x)) @ s.waves
        return s.lstm(((y + s.mask).softmax(-1) @ y)[:, -2:])[0]

    members = {"conv": nn.Conv1d(64, 64, 1), "norm": norm, "lstm": nn.LSTM(64, 16, batch_first=True)}
    constants = {"waves": values(64, 64) / 8, "mask": torch.full((64, 64), -math.inf).triu(1)}
    program = export(body, values(1, 64, 64), **members, **constants)
    file, plan = lowered_file(program, compile_specs=backend_quantizer())
    assert sorted(weight.bits for weight in plan.weights) == [4, 4, 16, 16]
    report = engine.verify(program, lowered=file)
    assert report.passed and report.outputs[0].snr_db > 45 and report.compression.snr_db < 30, str(report)


@pytest.mark.slow
def test_a_fault_smaller_than_the_loss_is_caught():
    model = Model(lambda s, x: s.layer(x) + (x % 1) * 0.02, layer=nn.Linear(64, 64))
    report = engine.verify(model, (values(4, 64),), rules="ios18", compile_specs=backend_quantizer(), stock=True)
    assert (report.status, report.culprit.cause) == ("failed", "pass")
    assert report.outputs[0].snr_db > report.compression.snr_db + 3


def with_quantized_activations(after=lambda x: x):
    torch.manual_seed(0)
    steps = torch.ops.quantized_decomposed

    def body(s, x):
        for layer in s.layers:
            grid = (0.03, 0, -128, 127, torch.int8)
            x = layer(steps.dequantize_per_tensor(steps.quantize_per_tensor(after(x), *grid), *grid)) * 3
            x = x.tanh()
        return x

    return export(body, values(8, 32), layers=nn.ModuleList(nn.Linear(32, 32) for _ in range(8)))


@pytest.mark.slow
def test_a_flipped_step_is_a_tie_for_fix_and_for_verify():
    lowered = lower(with_quantized_activations(), fix=True)
    assert lowered.findings("float32") == [] and lowered.verify().outputs[0].snr_db > 50
    off_by_a_step = with_quantized_activations(lambda x: x + 0.03)
    assert not engine.verify(off_by_a_step, lowered=lowered.edge).passed


def correlated(rows, seed):
    mixing = values(64, 64) * torch.logspace(0, -2, 64)[:, None]
    return torch.randn(rows, 64, generator=torch.Generator().manual_seed(seed)) @ mixing


@pytest.mark.parametrize("name", ["int4", "palette4"])
def test_rounding_makes_up_for_its_errors_on_unseen_inputs(name):
    weight, measured = LearnedWeight(values(48, 64)), Sensitivity(48, 64)
    measured.add_products(correlated(2000, 0), torch.ones(2000, 48))

    def error(sensitivity):
        rounded = Rounder(weight, sensitivity, 18).rounded(FORMATS[name])
        if name == "int4":
            stored = rounded.codes * rounded.levels.repeat_interleave(32, 1)
        else:
            stored = (
                rounded.levels.flatten(1)
                .repeat_interleave(48 // len(rounded.levels), 0)
                .gather(1, rounded.codes.long())
            )
        return float((correlated(500, 1) @ (stored - weight.tensor).T).norm())

    assert error(measured) < 0.5 * error(Sensitivity(48, 64))


def test_blocks_are_chosen_only_where_they_gain_much():
    def chosen(loss_in_blocks):
        options = [Option(FORMATS["palette4"], 100, 1.0), Option(FORMATS["int4"], 110, loss_in_blocks)]
        return allocate({"w": [*options, Option(FORMATS["int8"], 200, 0.01)]}, 150)["w"].format.name

    assert (chosen(0.9), chosen(0.5)) == ("palette4", "int4")


@pytest.mark.slow
def test_a_size_is_met_by_mixing_widths_and_the_draft_repeats_the_choice(rule_file):
    torch.manual_seed(0)
    layers = {"loud": nn.Linear(128, 128), "faint": nn.Linear(128, 128)}
    program = export(lambda s, x: s.loud(x) + s.faint(x.cos()) / 100, values(16, 128), **layers)
    options = {"samples": [(values(16, 128),)], "compile_specs": specs.specs_for("fp16", "cpu_and_ne")}
    with pytest.raises(engine.EngineError, match="the smallest that it can be") as refusal:
        lowered_file(program, max_size="1KB", **options)
    smallest = int(re.search(r"be is ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    assert 0.9 * smallest < len(lowered_file(program, max_size=smallest, **options)[0]) <= smallest
    file, plan = lowered_file(program, max_size=smallest + 15_000, **options)
    bits = {weight.module: weight.bits for weight in plan.weights}
    assert len(file) <= smallest + 15_000 and bits["loud"] == 8 and bits["faint"] <= 3
    assert lowered_file(program, ["ios18", rule_file(plan.draft_rules())], **options)[1].weights == plan.weights


@pytest.mark.slow
def test_methods_that_share_weights_meet_a_size_together():
    model = stack()
    programs = {name: torch.export.export(model, (values(rows, 64),)) for name, rows in (("one", 1), ("many", 5))}
    limit = len(lowered_file(programs)[0]) - 14_000
    file, _ = lowered_file(programs, max_size=limit)
    assert limit - 4000 < len(file) <= limit and engine.verify(programs, lowered=file).compression.snr_db > 15


@pytest.mark.slow
@pytest.mark.parametrize("skipped", [None, ["aten.relu.default", "aten.add.Tensor"]], ids=["delegated", "on the CPU"])
def test_a_file_that_turns_out_over_its_size_is_refused_in_a_users_script(skipped):
    model = Model(lambda s, x: x.relu() + s.offset, offset=values(64))
    partitioner = engine.RulesPartitioner("ios18", max_size=200_000, skip_ops_for_coreml_delegation=skipped)
    edge = to_edge_transform_and_lower(torch.export.export(model, (values(1, 64),)), partitioner=[partitioner])
    assert len(partitioner.plan.partitions) == (not skipped)
    # The trial lowering cannot know this config, which pads the file.
    with pytest.raises(engine.EngineError, match="over max_size"):
        engine.to_executorch(edge, ExecutorchBackendConfig(segment_alignment=2**18))


def test_rules_give_modules_their_formats_and_a_weight_on_the_cpu_still_works(rule_file):
    path = rule_file(
        """rules:
          - {id: first, summary: s, modules: [a, d], verdict: repair, weights: float16}
          - {id: second, summary: s, modules: [b], verdict: repair, weights: palette6}
          - {id: third, summary: s, modules: [c], ops: ['*'], verdict: cpu}"""
    )
    plan = lower(torch.export.export(stack(), (values(4, 64),)), ["ios18", path], weights="int8").plan
    assert {weight.module: weight.bits for weight in plan.weights if weight.module != "c"} == {"a": 16, "b": 6}
    assert any("'d' matches no weight" in note for note in plan.notes)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weights": "int3"}, "no weight format 'int3'"),
        ({"weights": "int4", "rules": "ios17"}, "needs iOS 18"),
        ({"weights": "int8", "max_size": 10**6}, "not both"),
        ({"max_size": "80 apples"}, "such as 80MB"),
        ({"max_size": 0}, "positive"),
        ({"weights": "int8", "compile_specs": backend_quantizer()}, "twice"),
    ],
)
def test_a_request_that_cannot_be_met_is_named(options, words):
    with pytest.raises(engine.EngineError, match=words):
        engine.RulesPartitioner(**options)


def test_sizes_are_read_as_people_write_them():
    assert [parse_size(text) for text in ("80MB", "1.5 gb", "2MiB", "512k", "700")] == [8e7, 1.5e9, 2**21, 512e3, 700]


@pytest.mark.parametrize(("bits", "block"), [(torch.uint4, [-1, -1]), (torch.uint8, [4, -1])])
def test_a_palette_of_torchao_needs_no_target(bits, block):
    from torchao.prototype.quantization.codebook_coreml import CodebookWeightOnlyConfig
    from torchao.quantization import quantize_

    model = torch.nn.Sequential(torch.nn.Linear(96, 8)).requires_grad_(False)
    quantize_(model, CodebookWeightOnlyConfig(dtype=bits, block_size=block))
    lowered = lower(torch.export.export(model, (values(2, 96),)), rules=None)
    assert lowered.on_cpu == [] and "constexpr_lut_to_dense" in lowered.mil_ops()
