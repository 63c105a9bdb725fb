"""Models that are right in ordinary float16 and wrong with the Neural Engine's sums."""

import math

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torch.nn import functional

import engine
from engine.backend.coreml.specs import specs_for
from engine.numerics.tolerance import Tolerance
from engine.runtime.checks.file_format import read_checks
from tests.models import export, lower, values

OFF = {"ignore": ["ane-sums"]}


def layer(scale=1.0, start=(), rows=192):
    """Enough work to be predicted on the Neural Engine. The first sum of each row begins with the terms of `start`."""
    module, x = nn.Linear(1024, 1024, bias=False), values(rows, 1024) * scale
    module.weight.data = values(1024, 1024) / 32
    module.weight.data[0, : len(start)], x[:, : len(start)] = torch.tensor(start) / 100, 100
    return export(lambda s, x: s.fc(x), x, fc=module)


OVERFLOWS, UNDERFLOWS = {"start": [20000, 20000, -20000, -19000]}, {"scale": 0.002}


def with_sums(lowered, *inputs):
    """The signal to noise with exact sums."""
    (got,) = engine.interpret(engine.to_executorch(lowered.edge).buffer, neural_engine=True)("forward", *inputs)
    want = lowered.program.module()(*inputs).detach()
    return 20 * math.log10(want.norm() / (got - want).norm().nan_to_num(1e30, 1e30))


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "words"), [(OVERFLOWS, "reaches 40,000"), (UNDERFLOWS, "loses their digits")])
def test_verify_fails_and_names_the_line_unless_the_lowering_repairs_it(fault, words):
    program = layer(**fault)
    report = engine.verify(program, **OFF)
    assert (report.status, report.culprit.cause) == ("failed", "Neural Engine sums") and words in report.culprit.detail
    assert report.culprit.op == "aten.linear.default" and report.culprit.source in str(report)
    assert report.outputs[0].snr_db > 50 and "activation tables are not simulated" in str(report)
    lowered = lower(program)
    assert lowered.rules("repair") == {"ane-sums"} and not lowered.findings("float32") + lowered.findings("warn")
    assert lowered.plan.partitions[0].float16_accuracy.neural_engine_snr_db > 50 and "simulation" in str(lowered.plan)


@pytest.mark.slow
def test_a_loss_above_30_db_is_named_and_passes_and_so_do_the_saved_checks(tmp_path):
    program = layer(scale=0.03, rows=96)
    file = engine.to_executorch(lower(program, **OFF).edge).buffer
    report = engine.verify(program, lowered=file)
    (warning,) = report.warnings
    assert report.passed and 30 < report.outputs[0].neural_engine_snr_db < 50 and not warning.certain
    engine.save_checks(program, lowered=file, checks=tmp_path / "checks")
    call = read_checks(tmp_path / "checks").calls[0]
    (got,) = engine.interpret(file, neural_engine=True)("forward", *call.inputs)
    assert call.outputs[0].compare(got, Tolerance("fp16")).passed
    assert not call.outputs[0].compare(got * 1.05, Tolerance("fp16")).passed


def test_the_blamed_op_is_the_one_that_matters():
    """The first product loses more of its own digits, but its result is negligible."""
    layers = {name: nn.Linear(1024, 1024, bias=False) for name in ("idle", "vital")}
    program = export(lambda s, x: s.idle(x * 1e-4) + s.vital(x * 0.004) * 100, values(192, 1024), **layers)
    assert engine.verify(program, **OFF).culprit.node == "aten_linear_default_1"


def test_a_healthy_layer_is_left_alone_and_has_both_figures():
    lowered = lower(layer())
    assert not lowered.findings("repair") and "mul" not in lowered.mil_ops()
    (output,) = lowered.verify().outputs
    assert output.snr_db - 3 < output.neural_engine_snr_db <= output.snr_db


@pytest.mark.parametrize("specs", [specs_for("fp32"), specs_for("fp16", "cpu_and_gpu")])
def test_nothing_is_simulated_where_the_neural_engine_is_out_of_the_question(specs):
    program, partitioner = layer(**OVERFLOWS), engine.RulesPartitioner(compile_specs=specs)
    report = engine.verify(program, lowered=to_edge_transform_and_lower(program, partitioner=[partitioner]))
    assert report.passed and not report.simulated_products and "sums" not in str(partitioner.plan)


def test_an_op_that_is_predicted_on_the_cpu_is_not_judged_with_the_sums():
    report = engine.verify(export(lambda s, x: x @ x, values(8, 8) / 1000), **OFF)
    assert report.passed and "ANE" not in str(report)


def written_out(q, k, v, mask):
    return (q @ k.mT / 4 + mask).softmax(-1) @ v


@pytest.mark.parametrize(
    ("attention", "ignore"), [(written_out, []), (functional.scaled_dot_product_attention, ["fused-attention"])]
)
def test_long_attention_is_repaired_even_if_the_example_sees_one_key(attention, ignore):
    q, k, v = values(1, 2, 16, 16) / 2, values(1, 2, 4096, 16), values(1, 2, 4096, 16).flip(2) / 4
    first_only = torch.full((16, 4096), -torch.inf).triu(1)[:1].expand(16, -1).clone()
    program = export(lambda s, *given: attention(*given), q, k, v, first_only)
    unseen = q, k, v, torch.zeros(16, 4096)
    assert with_sums(lower(program, ignore=[*ignore, "ane-sums"]), *unseen) < 25
    assert with_sums(lower(program, ignore=ignore), *unseen) > 50


def test_scores_that_overflow_on_their_way_are_repaired():
    q, k = values(1, 1, 4, 64) / 100, values(1, 1, 6, 64) / 100
    q[..., :4], k[..., :4] = 400, torch.tensor([400.0, 400, -400, -400])
    inputs = q, k * (k.abs() > 1), values(1, 1, 6, 8)
    program = export(lambda s, *given: functional.scaled_dot_product_attention(*given), *inputs)
    assert with_sums(lower(program, **OFF), *inputs) < 0 and with_sums(lower(program), *inputs) > 40


@pytest.mark.parametrize("module", [nn.Conv2d(64, 64, 3, groups=2), nn.ConvTranspose2d(64, 64, 3, 2)])
def test_convolutions_and_compressed_weights_are_repaired_too(module):
    module.bias.data /= 1000
    x = values(1, 64, 8, 8) / 300
    for options, least in (({}, 55), ({"weights": "int8"}, 35)):
        lowered = lower(export(lambda s, x: s.conv(x), x, conv=module), right=False, **options)
        assert with_sums(lowered, x) > least


def test_a_scaled_product_may_be_the_last_op_of_an_ios15_model():
    lowered = lower(layer(**UNDERFLOWS, rows=2), "ios15")
    assert (lowered.rules("repair"), lowered.findings("warn"), lowered.float32_ops()) == ({"ane-sums"}, [], [])


def test_the_drafted_rule_keeps_a_sum_scaled_down(rule_file):
    module = nn.Linear(4, 1, bias=False)
    module.weight.data = torch.tensor([[20000.0, 20000, -20000, -19000]])
    program = export(lambda s, x: s.fc(x).sqrt(), torch.ones(1, 4), fc=module)
    reused = lower(program, ["ios18", rule_file(lower(program).plan.draft_rules())], **OFF)
    assert with_sums(reused, torch.full((1, 4), 3.0)) > 40 > with_sums(lower(program, **OFF), torch.ones(1, 4))
