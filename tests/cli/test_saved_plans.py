import json
import re
import subprocess
import sys

import jsonschema
import pytest

from tests.cli.support import POLICY, ROOT, run, run_json

QUESTIONS = [["check"], ["ane", "--all"], ["explain", "camera_policy.py:18", "--model"]]


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_saved_plan_gives_the_models_answers_without_torch(saved, only_the_policy, question):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "engine", *question, saved],
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout == run(*question, POLICY, "--rules", "ios18").stdout
    assert "engine.reports.saved_plan" in done.stderr and not re.search(
        r"\| +(torch|coremltools)$", done.stderr, re.MULTILINE
    )


def test_the_report_the_gates_and_the_schema(saved, only_the_policy, tmp_path):
    run("report", saved, "-o", tmp_path / "a.html")
    run("report", POLICY, "-o", tmp_path / "b.html", "--rules", "ios18")
    assert (tmp_path / "a.html").read_text() == (tmp_path / "b.html").read_text()
    run("check", saved, "--max-delegates", 1, status=1)
    assert "no change" in run("check", saved, "--baseline", saved).stdout
    jsonschema.validate(json.loads(saved.read_text()), json.loads((ROOT / "schema/plan.schema.json").read_text()))


def test_options_that_would_change_the_plan_are_refused(saved, tmp_path):
    run("check", saved, "--rules", "ios18")
    assert "was not planned with this --fix" in run("check", saved, "--fix", status=2).stderr
    assert "holds no model" in run("lower", saved, "-o", tmp_path / "m.pte", status=2).stderr


def test_a_released_plan_is_a_model():
    released = ROOT / "tests/released/316a3a8/plan.json"
    assert run_json("explain", "index_put", "--model", released)["nodes"][0]["placement"] == "cpu"
    assert "save it with --plan" in run("ane", released, status=2).stderr


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:500], "is not JSON"),
        (lambda text: "[]", "is not a plan"),
        (lambda text: text.replace('"format": 1', '"format": 7', 1), "newer than this release"),
        (lambda text: text.replace('"name": "aten_gelu_default"', '"name": "x"', 1), "the plan lacks"),
    ],
)
def test_a_damaged_plan_gets_one_line(saved, tmp_path, damage, words):
    (tmp_path / "bad.json").write_text(damage(saved.read_text()))
    error = run("check", tmp_path / "bad.json", status=2).stderr
    assert words in error and error.count("\n") == 1


def test_check_fails_where_lower_does_and_the_plan_remembers(model_file, tmp_path):
    pool = "torch.nn.functional.avg_pool3d(x, 2, ceil_mode=True, divisor_override=3)"
    model, path = model_file(pool, "torch.ones(1, 1, 3, 3, 3)"), tmp_path / "plan.json"
    assert "can run nowhere" in run("lower", model, "-o", tmp_path / "m.pte", status=1).stderr
    for args in [model, "--plan", path], [path]:
        result = run("check", *args, status=1)
        assert "can run nowhere" in result.stderr and "avg-pool-divisor" in result.stdout
    assert "does not lower" in run("explain", "model.py:5", "--model", path).stdout
