import itertools
import random

import pytest
from coremltools.converters.mil import Builder as mb
from executorch.exir import to_edge_transform_and_lower

import engine
from engine.backend.coreml.specs import specs_for
from engine.backend.executorch.settings import Settings
from engine.language.rules.devices import Device
from engine.reports.neural_engine.eligibility import Charges
from engine.reports.neural_engine.placement import shortest_path
from tests.cli.support import run, run_json
from tests.models import export, values
from tools.m4 import models, score

CHARGES = Charges({"ane": 125}, 125, {"ane": 125})


def total(ops, path):
    runs = [backend for backend, _ in itertools.groupby(path)]
    return sum(op[b] for op, b in zip(ops, path, strict=True)) + 125 * (
        runs.count("ane") + len(runs) - 1 + (runs[-1] == "ane")
    )


def test_the_path_is_the_cheapest_of_all():
    chance = random.Random(0)
    for _ in range(200):
        backends = [chance.sample(["ane", "bnns", "classic_cpu"], chance.randint(1, 3)) for _ in range(5)]
        ops = [{backend: chance.randrange(0, 500, 125) for backend in taken} for taken in backends]
        found = shortest_path(ops, CHARGES)
        assert found.microseconds == total(ops, found.backends) == min(total(ops, p) for p in itertools.product(*ops))


def test_ties_stay_where_they_are():
    heavy, even = {"ane": 5, "bnns": 900}, {"ane": 2.6, "bnns": 2.6}
    assert shortest_path([heavy, even], CHARGES).backends == ["ane", "ane"]
    assert shortest_path([heavy, even, {"bnns": 1}, even, heavy], CHARGES).backends == ["ane"] * 2 + ["bnns"] * 2 + [
        "ane"
    ]
    assert shortest_path([{"ane": 0, "bnns": 250}], CHARGES).backends == ["bnns"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conv_transpose", "sw_conv_k17x1", "add_f32", "gather_nd"])
def test_some_of_the_m4s_plans(name):
    found = score.outcomes(name, score.read_plans()[name], Settings(None, device=Device("M4")))
    assert {result.rpartition(" ")[2] for _, *results in found for result in results} == {"right"}


@pytest.fixture(scope="module")
def four_convolutions(tmp_path_factory):
    """They save 382 microseconds, and the casts of its float32 input and output little."""

    def body(x):
        for _ in range(4):
            x = mb.conv(x=x, weight=models.noise(64, 64, 3, 3).astype("float32"), pad_type="same")
        return x

    path = tmp_path_factory.mktemp("package") / "model.mlpackage"
    models.convert(body, [(models.IMAGE, "fp32")]).save(str(path))
    return path


def devices(answer):
    (delegate,) = answer["delegates"]
    return [{op["device"] for op in delegate[key]} for key in ("ops", "edge_casts")]


@pytest.mark.slow
def test_casts_at_the_edges_follow_the_chip(four_convolutions):
    assert devices(run_json("ane", four_convolutions, "--chip", "M4")) == [{"ane"}, {"ane"}]
    assert devices(run_json("ane", four_convolutions)) == [{"ane"}, {"cpu"}]


@pytest.mark.parametrize(
    "text", ["charges: {launch: {ane: 300}, switch: 125, finish: {}}", "times: [{ops: [mil.conv], ane: 5, bnns: 50}]"]
)
def test_a_users_estimates_replace_the_bundled_ones(four_convolutions, rule_file, text):
    assert devices(run_json("ane", four_convolutions, "--rules", rule_file(text))) == [{"cpu"}, {"cpu"}]


def test_an_estimate_that_is_no_time_is_refused(four_convolutions, rule_file):
    rules = rule_file("times: [{ops: [mil.conv], ane: -flops, bnns: 1}]")
    assert "mine.yaml:1" in run("ane", four_convolutions, "--rules", rules, status=2).stderr


def test_a_package_takes_the_apps_compute_units(four_convolutions):
    assert devices(run_json("ane", four_convolutions, "--compute-units", "cpu_and_gpu")) == [{"cpu"}, {"cpu"}]


def test_ineligible_ops_are_ranked_by_the_switches_that_they_force(lowered):
    answer = run_json("ane", lowered / "plan.json")
    placed = [(op["op"], op["device"]) for op in answer["delegates"][0]["ops"]]
    assert [op for op, device in placed if device == "ane"] == ["conv", "conv", "relu", "conv"]
    costs = {blocker["op"]: blocker["microseconds"] for blocker in answer["costliest"]}
    # In the middle an op costs a second launch and two switches. Beside the output's cast it costs none.
    assert next(iter(costs)) == "sin" and 375 < costs["sin"] < 400 and costs["gather"] < 100
    assert 0.99 < answer["summary"]["estimated_share"] < 1
    assert "model.py:10" in run("ane", lowered / "plan.json").stdout.split("\n\n")[1]


def test_a_cpu_only_file_has_nothing_eligible(tmp_path):
    partitioner = engine.RulesPartitioner(compile_specs=specs_for("fp16", "cpu_only"), trial=False)
    edge = to_edge_transform_and_lower(export(lambda s, x: x.relu(), values(4)), partitioner=[partitioner])
    (tmp_path / "m.pte").write_bytes(edge.to_executorch().buffer)
    text = run("ane", tmp_path / "m.pte", "--fail-on", "not_ane", status=1).stdout
    assert "compute units are cpu_only" in text.splitlines()[1] and "not eligible  1 (100%)" in text


def test_methods_that_share_weights_keep_their_nodes():
    methods = {name: export(lambda s, x: x.cumsum(0).relu(), values(size)) for name, size in (("a", 4), ("b", 8))}
    found = engine.neural_engine(methods, rules="ios18", trial=False).prediction
    assert [op.node for op in found.ops] == ["aten_cumsum_default", "aten_relu_default"] * 2
