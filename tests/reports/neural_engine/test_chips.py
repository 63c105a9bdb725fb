import json
import re
import subprocess
import sys

import pytest
import torch

import engine
from engine.language.rules.chips import CHIPS
from engine.language.rules.devices import Device, describe_chips
from tests.cli.support import ROOT, run, run_json
from tests.models import export, values

RULE = "rules: [{id: mine, summary: s, scope: mil, ops: [mil.relu], verdict: not_ane, %s}]"


def statuses(answer):
    return {op["op"]: op["status"] for delegate in answer["delegates"] for op in delegate["ops"]}


@pytest.mark.parametrize(
    ("written", "chip"),
    [
        ("m4", "M4"),
        ("Apple M3 Max", "M3"),
        ("A17 Pro", "A17"),
        ("A12Z Bionic", "A12"),
        ("iPhone 15", "A16"),
        ("iphone-15-pro", "A17"),
        ("iPhone SE (3rd generation)", "A15"),
        ("iPad Pro 13-inch (M4)", "M4"),
    ],
)
def test_a_chip_is_named_as_people_name_it(written, chip):
    assert Device.named(written, None).chip == chip


@pytest.mark.parametrize(("flag", "value"), [("--chip", "M44"), ("--chip", ""), ("--chip", "iPhone 99"), ("--os", "7")])
def test_an_unknown_device_is_refused_before_the_model_is_loaded(flag, value):
    assert re.search("unknown (chip|OS)", run("check", "gone.py:build", flag, value, status=2).stderr)


@pytest.mark.parametrize(
    ("applies", "device", "holds"),
    [
        ("chip: '<M4'", Device(), True),
        ("chip: '<M4'", Device("A18"), False),
        ("chip: '>=A14, <iPhone 15 Pro'", Device("M2"), True),
        ("chip: M2 Pro", Device(), False),
        ("os: macOS 15", Device(os="18.4"), True),
        ("os: '>18'", Device(os="18.4"), False),
        ("os: '>=27'", Device(), True),
        ("os: '<18'", Device(), False),  # A model for iOS 18 runs on nothing older.
    ],
)
def test_ranges_of_chips_and_systems(rule_file, applies, device, holds):
    spec = engine.load_rules(rule_file(RULE % f"applies: {{{applies}}}"))["mine"].spec.applies
    assert device.within(spec.chip, spec.os, 18) is holds


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ("applies: {chip: '<M9'}", "mine.yaml:1:.*unknown chip 'M9'"),
        ("applies: {chip: 'M1, M2'}", "no chip is in"),
        ("overrules: [ane-sine]", "unknown rule 'ane-sine'; did you mean 'ane-sin'"),
    ],
)
def test_a_mistake_in_a_rule_is_named(rule_file, keys, problem):
    with pytest.raises(engine.EngineError, match=problem):
        engine.RulesPartitioner(rule_file(RULE % keys))


def test_consecutive_chips_are_printed_as_ranges():
    assert describe_chips(["A12", "A13", "A14", "M2", *CHIPS[-5:]]) == "A12 to A14, M2, M4 and later"


def test_a_refusal_measured_on_a_device_names_the_device():
    for rule in engine.load_rules():
        spec = rule.spec
        if spec.verdict == "not_ane" and all(evidence.grade != "documented" for evidence in spec.evidence):
            for part in spec.cases.values() or [spec]:
                assert re.search(r"\b[AM]\d|iPhone", part.reason or spec.reason or spec.summary), rule.id


def test_the_default_is_the_oldest_chips_and_says_where_others_differ(lowered):
    oldest, m4 = (run_json("ane", lowered / "plan.json", *chip) for chip in ([], ["--chip", "MacBook Air M4"]))
    assert [statuses(oldest)[op] for op in ("sin", "cumsum", "gather")] == ["not eligible"] * 3
    assert [statuses(m4)[op] for op in ("sin", "cumsum", "gather")] == ["eligible", "not eligible", "eligible"]
    differing = {
        other["chips"][0]: [(c["op"], c["status"]) for c in other["changes"]] for other in oldest["other_chips"]
    }
    assert differing == {"A16": [("sin", "no evidence")], "M4": [("sin", "eligible"), ("gather", "eligible")]}
    assert (m4["chip"], m4["other_chips"]) == ("M4", [])
    assert re.search(r"M4 and later +[\d.]+% +eligible: sin \(1\), gather", run("ane", lowered / "plan.json").stdout)


@pytest.mark.parametrize(("chip", "os"), [("iPhone 15 Pro", "27"), ("M4", "macOS 15")])
def test_the_long_gather_is_unknown_where_neither_source_reaches(lowered, chip, os):
    assert statuses(run_json("ane", lowered / "plan.json", "--chip", chip, "--os", os))["gather"] == "no evidence"


def test_the_file_with_its_plan_says_what_the_plan_says(lowered):
    from_file = engine.neural_engine(lowered / "model.pte", plan=lowered / "plan.json", chip="M4")
    assert json.loads(json.dumps(from_file.to_dict())) == run_json("ane", lowered / "plan.json", "--chip", "M4")
    assert from_file.prediction.costliest[0].source.endswith("model.py:11")


def test_another_models_plan_gives_no_lines(lowered):
    other = ROOT / "tests/released/plan-without-estimates.json"
    assert "is not this file's plan" in run("ane", lowered / "model.pte", "--plan", other, status=2).stderr


def test_a_saved_plan_answers_for_a_chip_without_torch(lowered):
    script = "import sys; from engine.cli import app; app(standalone_mode=False); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "ane", lowered / "plan.json", "--chip", "M4"]
    assert subprocess.check_output(command, text=True, cwd=ROOT).startswith("estimate for an M4: 99.")


def test_a_plan_without_estimates_still_loads_and_refuses_a_chip():
    old = ROOT / "tests/released/plan-without-estimates.json"
    assert statuses(run_json("ane", old)) == {"relu": "eligible", "cumsum": "not eligible"}
    assert "save it again" in run("ane", old, "--chip", "M4", status=2).stderr


@pytest.mark.parametrize(("chip", "stored", "fires"), [(None, True, True), ("M4", True, False), (None, False, False)])
def test_the_long_gather_is_flagged_for_a_stored_index_on_early_chips(chip, stored, fires):
    index = torch.arange(12) % 5
    program = export(lambda s, x, i: x[s.kept if stored else i], values(5, 2), index, kept=index.clone())
    (node,) = (node for node in program.graph.nodes if "index.Tensor" in str(node.target))
    found = engine.explain(node, "ios18", chip=chip, program=program).to_dict()["findings"]
    assert ("gather-long-index" in [finding["rule"] for finding in found]) is fires
