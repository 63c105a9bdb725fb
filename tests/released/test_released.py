"""Each release's names, flags, JSON and files keep working. A folder beside this file holds what one release had, by
its commit, and is never regenerated."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
import yaml

import engine
from tests.cli.support import POLICY, ROOT, run
from tests.models import export, lower, values
from tests.released import surface
from tests.runtime.conftest import simulator  # noqa: F401

HERE = Path(__file__).parent
RELEASES = ["316a3a8", "dfd3175", "e2dcfa2"]
SURFACES = {release: json.loads((HERE / release / "surface.json").read_text()) for release in RELEASES}
each_release = pytest.mark.parametrize("release", RELEASES)


def lost(part, now):
    return [f"{release}{path}" for release in RELEASES for path in surface.missing(SURFACES[release][part], now)]


@pytest.fixture(autouse=True)
def _in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.fixture
def released_rules(tmp_path, release):
    zipfile.ZipFile(HERE / release / "rules.zip").extractall(tmp_path)
    return tmp_path / "rules"


def test_python_names_keywords_and_attributes():
    assert lost("python", surface.python_surface()) == []
    assert issubclass(engine.RuleError, engine.EngineError) and issubclass(engine.EngineError, ValueError)
    assert issubclass(engine.LoweringError, RuntimeError)


def test_commands_and_flags():
    assert lost("commands", surface.command_surface()) == []


@pytest.mark.slow
def test_the_keys_of_each_commands_json(tmp_path):
    assert lost("json", surface.json_surface(tmp_path)) == []


@pytest.mark.slow
def test_the_results_of_export_run_and_extract(tmp_path, simulator):  # noqa: F811
    assert surface.missing(SURFACES["e2dcfa2"]["folders"], surface.folder_surface(tmp_path)) == []


def test_rule_ids_facts_and_helpers(rule_file):
    assert lost("rules", engine.load_rules()) == []
    # The reference lists what a new file may name. An old file may name more, through the migration.
    old = engine.load_rules(rule_file("format: 2"))
    definitions = [each.name for each in old.definitions_for(old.files[-1]).visible]
    now = surface.language_surface() | {"Shared definitions": definitions}
    now["Functions in replace"].append("around")
    assert lost("language", now) == []


@each_release
def test_every_id_that_fix_took_is_still_taken(release):
    fixable = SURFACES[release]["fixable"]
    assert engine.RulesPartitioner(fix=fixable).settings.fix == fixable


def test_exit_status(tmp_path):
    run("check", POLICY, "--fail-on", "cpu", status=1)
    run("check", tmp_path / "gone.pt2", status=2)
    run("check", POLICY, "--ignore", "no-such-rule", status=2)
    run("lower", POLICY, status=2)
    torch.export.save(export(lambda s, x: torch.linalg.inv(x), values(3, 3)), tmp_path / "nowhere.pt2")
    run("lower", tmp_path / "nowhere.pt2", "-o", tmp_path / "m.pte", status=1)


@each_release
@pytest.mark.parametrize("pack", ["ios15", "ios16", "ios17", "ios18", "ios26"])
def test_released_rule_files_load_whole(released_rules, release, pack):
    assert [rule.id for rule in engine.load_rules(released_rules / f"{pack}.yaml")] == SURFACES[release]["rules"]


@pytest.mark.parametrize("release", ["e2dcfa2"])
def test_a_users_copy_of_a_released_rule_needs_no_definitions_of_its_own(released_rules, release):
    for path in released_rules.rglob("*.yaml"):
        data = yaml.load(path.read_text(), yaml.CSafeLoader)
        path.write_text(json.dumps({key: data[key] for key in data if key not in ("groups", "let", "patterns")}))
    assert [rule.id for rule in engine.load_rules(released_rules / "ios18.yaml")] == SURFACES[release]["rules"]


@each_release
def test_released_rule_files_still_repair(released_rules):
    program = export(lambda s, x: (y := s.b - x @ s.w, y.clone()), values(1, 2, 2, 3), w=values(3, 4), b=values(4))
    lowered = lower(program, released_rules / "ios18.yaml", trial=False)
    assert lowered.rules("repair") == {"matmul-bias-fusion", "repeated-output"}


@pytest.mark.parametrize("release", ["dfd3175"])
def test_keys_of_the_old_formats_still_act(released_rules):
    """`rewrite` keeps a size from an edge, and `unless_converted` lets a rule's own conversion through."""
    program = export(
        lambda s, x: x.view(x.shape[0], 2, 2).asinh().view(x.shape[0], 4).unfold(1, 2, 1),
        values(3, 4),
        dynamic=({0: torch.export.Dim("rows", max=9)},),
    )
    lowered = lower(program, released_rules / "ios18.yaml")
    assert {"size-from-operand", "unfold"} <= lowered.rules("repair") and lowered.on_cpu == ["asinh"]


@each_release
def test_a_released_plan_is_a_baseline(release):
    assert "no change" in run("check", POLICY, "--rules", "ios18", "--baseline", HERE / release / "plan.json").stdout


@pytest.mark.parametrize("release", ["dfd3175", "e2dcfa2"])
def test_a_released_plan_answers_every_command(tmp_path, release):
    plan = HERE / release / "plan.json"
    assert "index-put-beside-slice" in run("explain", "index_put", "--model", plan).stdout
    assert "M4" in run("ane", plan, "--chip", "M4").stdout
    run("report", plan, "-o", tmp_path / "report.html")
