"""What verify must fail and must pass. The stock partitioner's sign flip of b - x @ w stands for any fault."""

import collections
import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

import engine
from engine.backend.coreml import internals
from engine.graph.inputs.generator import InputGenerator
from engine.graph.inputs.input_roles import roles_of
from tests.models import export, lower, values
from tools import plant_faults

X = values(1, 2, 2, 3)
Pair = collections.namedtuple("Pair", "key value")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def flipped(s, x):
    return s.b - x @ s.w


def verify(body, *inputs, members=None, **options):
    program = export(body, *inputs, w=values(3, 4), b=values(4), **members or {})
    return engine.verify(program, rules="ios18", **options)


def missed(report):
    return [(output.call, output.kind, output.name) for output in report.outputs if not output.passed]


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(lambda s, x: functional.pad(flipped(s, x), (0, 9), value=-1e4), id="mask"),
        pytest.param(lambda s, x: torch.cat([x.exp() * 300, flipped(s, x)[..., :1].sigmoid()], -1), id="boxes"),
        pytest.param(
            lambda s, x: torch.cat([s.b.exp() * x[..., :1] * 50, flipped(s, x).tanh() * 1e-3], 1), id="quiet row"
        ),
        pytest.param(lambda s, x: flipped(s, x).sin() - 120, id="offset"),
    ],
)
def test_no_large_value_hides_a_fault(body):
    report = verify(body, X, stock=True)
    assert missed(report) == [("example", "output", None)]
    assert report.culprit.pass_name == "common::fuse_matmul_weight_bias"


def test_decibels_and_top1_are_given_for_logits():
    report = verify(lambda s, x: (s.head(x) - 40, x.tanh()), values(6, 8), members={"head": nn.Linear(8, 20)})
    logits, features = report.outputs[:2]
    assert report.passed and 25 < logits.snr_db < 50 < features.snr_db
    assert (logits.top1, features.top1) == (1.0, None) and "top-1" in str(report) and "100%" in str(report)


def test_outputs_have_the_models_names_and_only_logits_have_top1():
    def named(s, x):
        hidden = s.head(x)
        return {"embedding": hidden[0], "logits": hidden[1] * 2, "layers": (x.tanh(), Pair(hidden + 1, x.relu()))}

    report = verify(named, values(2, 6, 8), members={"head": nn.Linear(8, 20)})
    assert [(output.name, output.top1) for output in report.outputs if output.call == "example"] == [
        ("embedding", None),
        ("logits", 1.0),
        ("layers[0]", None),
        ("layers[1].key", None),
        ("layers[1].value", None),
    ]
    assert "example   layers[1].key" in str(report)


def test_a_sequence_of_features_has_no_top1():
    report = verify(lambda s, x: s.head(x), values(2, 6, 8), members={"head": nn.Linear(8, 20)})
    assert report.passed and "top-1" not in str(report)


def test_a_written_input_is_compared():
    report = verify(lambda s, x, out: (out.copy_(flipped(s, x)), x + 1)[1], X, torch.zeros(1, 2, 2, 4), stock=True)
    assert missed(report) == [("example", "input", "inputs_1")]


@pytest.mark.parametrize("as_state", [True, False])
def test_a_buffer_that_no_output_shows_is_compared(as_state):
    def step(s, x):
        s.log.add_(flipped(s, x).tanh())
        return x + 1

    members = {"log": torch.zeros(1, 2, 2, 4)}
    report = verify(step, X, members=members, stock=True, take_over_mutable_buffer=as_state)
    assert missed(report) == [("example", "buffer", "log")]


def test_seeded_inputs_show_what_the_example_hides():
    assert missed(verify(lambda s, x: x % 1, torch.zeros(5), stock=True)) == [("seeded 1", "output", None)]


def test_seeded_inputs_stay_valid():
    def body(s, ids, mask, rows, x):
        return s.table(ids) * mask[..., None], x[rows].log()

    inputs = torch.zeros(1, 40).long(), torch.ones(1, 40).bool(), torch.tensor([2, 0, 1]), values(3).abs()
    program = export(body, *inputs, table=nn.Embedding(7, 2))
    ids, mask, rows, _ = map(InputGenerator().out_of_range, inputs, roles_of(program))
    assert (set(ids.flatten().tolist()), sorted(rows.tolist())) == (set(range(7)), [0, 1, 2])
    assert mask[0, 0] and not mask[0, -1]
    report = engine.verify(program, rules="ios18")
    assert report.passed and report.outputs[-1].call == "seeded 2"


def test_an_example_of_nan_proves_nothing():
    rescued = verify(lambda s, x: x * 2, torch.full((4,), torch.nan))
    assert rescued.passed and "proves nothing" in rescued.notes[0] and rescued.outputs[-1].call.startswith("seeded")
    never = verify(lambda s, x: (-1 - x.abs()).sqrt(), values(4))
    assert never.status == "not checked" and "proves nothing" in never.not_checked[0]


def squares_of_the_cache(s, row, position):
    """One row of 200 can be squared in float16, and the sum of two cannot."""
    s.cache[position] = row
    return s.cache.sum(0).square().sqrt()


@pytest.mark.slow
def test_later_steps_read_earlier_rows():
    row, members = torch.full((1, 8), 200.0), {"cache": torch.zeros(16, 8)}
    report = verify(squares_of_the_cache, row, torch.tensor([0]), members=members, stock=True)
    assert (missed(report), report.culprit.cause) == ([("call 2", "output", None)], "float16 range")
    samples = ((row * scale, torch.tensor([n])) for n, scale in enumerate((0.5, 0.5, 1)))
    report = verify(squares_of_the_cache, row, torch.tensor([0]), members=members, stock=True, samples=samples)
    assert missed(report) == [("sample 3", "output", None)]


def test_only_what_places_a_write_is_a_position():
    def step(s, ids, position):
        s.cache.index_copy_(0, position, s.table(ids))
        return s.cache.sum(0)

    program = export(step, torch.tensor([3]), torch.tensor([0]), table=nn.Embedding(9, 2), cache=torch.zeros(4, 2))
    assert [(role.is_position, role.vocabulary) for role in roles_of(program)] == [(False, 9), (True, None)]


@pytest.mark.slow
def test_what_the_runtime_does_at_an_edge_is_a_fault():
    conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    assert (
        "dim order" in verify(lambda s, x: s.conv(x), values(1, 3, 6, 6), members={"conv": conv}, stock=True).faults[0]
    )
    assert "is empty" in verify(lambda s, x: (x > 9).nonzero(), values(5), stock=True).faults[0]


def test_the_overhang_is_counted_as_devices_do():
    def pool(s, x):
        return functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True)

    assert not verify(pool, values(1, 1, 8, 8), stock=True).passed
    assert verify(pool, values(1, 1, 8, 8)).passed


def test_bools_indices_and_steps_may_differ_at_a_tie():
    def body(s, x):
        scores = s.conv(x)
        return scores.sigmoid() > 0.5, scores.argmax(1), (scores * 4).floor()

    report = verify(body, values(1, 3, 64, 64), members={"conv": nn.Conv2d(3, 48, 3)})
    assert report.passed and all(output.near_ties for output in report.outputs[:3])
    assert f"{report.outputs[0].near_ties} differ" in str(report)


def test_a_wrong_bool_is_no_tie():
    assert missed(verify(lambda s, x: flipped(s, x) > 0, X, stock=True)) == [("example", "output", None)]


def test_right_programs_with_awkward_values_pass():
    def body(s, x, row):
        return (x * 12).softmax(-1), (s.layer(x) - 1).relu(), s.norm(x), (s.rows * 2, s.rows.copy_(row))[0]

    norm = nn.LayerNorm(32)
    norm.weight.data[:3] = 1e-30
    members = {"layer": nn.Linear(32, 32), "norm": norm, "rows": torch.zeros(3, 4)}
    report = verify(body, values(16, 32), values(4), members=members, take_over_mutable_buffer=False)
    assert report.passed, str(report)


def test_a_bfloat16_models_own_rounding_is_not_a_mismatch():
    layers = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 8))
    wide = export(lambda s, x: s.layers(x), values(4, 32), layers=layers.bfloat16().float())
    narrow = export(lambda s, x: s.layers(x.bfloat16()).float(), values(4, 32), layers=copy.deepcopy(layers).bfloat16())
    assert engine.verify(narrow, lowered=lower(wide).edge).passed


def test_cancellation_is_too_much_rounding():
    report = verify(lambda s, x: ((x + 700).abs() - 700).sin(), values(64), stock=True)
    assert (report.status, report.culprit.cause) == ("failed", "float16 rounding")


@pytest.mark.slow
def test_diagnosis_converts_at_most_once(monkeypatch):
    calls, frontend = [], internals.run_frontend
    monkeypatch.setattr(internals, "run_frontend", lambda *args: calls.append(args) or frontend(*args))
    assert verify(lambda s, x: (x * 9).exp().sqrt(), values(4) + 3, stock=True).culprit.cause == "float16 range"
    assert len(calls) == 0
    assert verify(flipped, X, stock=True).culprit.cause == "pass"
    assert len(calls) == 1


def test_planted_faults_are_caught():
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 16), nn.Softmax(-1))
    tally = plant_faults.try_model("small", model, values(8, 16), count=12, seed=0)
    assert tally["clear caught"] == tally["clear"] >= 8 and not tally["false alarms"]


def test_underflow_is_named():
    report = verify(lambda s, x: x * x.square().mean(-1, keepdim=True).rsqrt(), values(2, 8) * 1e-4, stock=True)
    assert report.culprit.cause == "float16 range" and "underflows" in report.culprit.detail, str(report)


def test_weights_that_the_model_quantized_itself_pass():
    layers = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))
    quantize_(layers, IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(32)))
    report = verify(lambda s, x: s.layers(x), values(8, 64), members={"layers": layers})
    assert report.passed, str(report)
