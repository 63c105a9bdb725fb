"""The first release's names, flags, JSON and files keep working. The data beside this file is never regenerated."""

import json
import zipfile
from pathlib import Path

import pytest
import torch

import engine
from tests.commands.support import POLICY, ROOT, run
from tests.models import export, lower, values
from tests.released import surface

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "surface.json").read_text())


@pytest.fixture(autouse=True)
def _in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.fixture
def released_rules(tmp_path):
    zipfile.ZipFile(HERE / "rules-format-1.zip").extractall(tmp_path)
    return tmp_path / "rules"


def test_python_names_keywords_and_attributes():
    assert surface.missing(RELEASED["python"], surface.python_surface()) == []
    assert issubclass(engine.RuleError, engine.EngineError) and issubclass(engine.EngineError, ValueError)
    assert issubclass(engine.LoweringError, RuntimeError)


def test_commands_and_flags():
    assert surface.missing(RELEASED["commands"], surface.command_surface()) == []


def test_the_keys_of_each_commands_json(tmp_path):
    assert surface.missing(RELEASED["json"], surface.json_surface(tmp_path)) == []


def test_rule_ids_facts_and_helpers():
    assert surface.missing(RELEASED["rules"], engine.load_rules()) == []
    assert surface.missing(RELEASED["language"], surface.language_surface()) == []


def test_every_id_that_fix_took_is_still_taken():
    assert engine.RulesPartitioner(fix=RELEASED["fixable"]).settings.fix == RELEASED["fixable"]


def test_exit_status(tmp_path):
    run("check", POLICY, "--fail-on", "cpu", status=1)
    run("check", tmp_path / "gone.pt2", status=2)
    run("check", POLICY, "--ignore", "no-such-rule", status=2)
    run("lower", POLICY, status=2)
    torch.export.save(export(lambda s, x: torch.linalg.inv(x), values(3, 3)), tmp_path / "nowhere.pt2")
    run("lower", tmp_path / "nowhere.pt2", "-o", tmp_path / "m.pte", status=1)


@pytest.mark.parametrize("pack", ["ios15", "ios16", "ios17", "ios18", "ios26"])
def test_released_rule_files_load_whole(released_rules, pack):
    assert [rule.id for rule in engine.load_rules(released_rules / f"{pack}.yaml")] == RELEASED["rules"]


def test_released_rule_files_still_repair(released_rules):
    program = export(lambda s, x: (y := s.b - x @ s.w, y.clone()), values(1, 2, 2, 3), w=values(3, 4), b=values(4))
    lowered = lower(program, released_rules / "ios18.yaml", trial=False)
    assert lowered.rules("repair") == {"matmul-bias-fusion", "repeated-output"}


def test_a_released_plan_is_a_baseline():
    assert "no change" in run("check", POLICY, "--rules", "ios18", "--baseline", HERE / "plan-format-1.json").stdout
