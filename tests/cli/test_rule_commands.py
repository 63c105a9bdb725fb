import os
import re
import subprocess
import sys

import pytest

from engine.language.rules.loader import read_rules
from tests.cli.support import ROOT, run, run_json

RULE = """
rules:
  - id: mine
    summary: cosine by hand
    ops: [aten.cos]
    when: self.rank == 2
    verdict: repair
    convert: mil.sin(x=self + pi / 2)
    evidence: [{grade: reproduced}]
    examples:
      - {call: "aten.cos(x)", x: "f32[2,3]"}
      - {call: "aten.cos(x)", x: "f32[3]", fires: false}
"""


@pytest.mark.parametrize("args", [["--help"], ["rules"], ["rule", "gelu-tanh"]])
def test_reading_rules_needs_no_torch(args):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "engine", *args], capture_output=True, text=True, check=True
    )
    assert (
        done.stdout
        and "engine.cli" in done.stderr
        and not re.search(r"\| +(torch|coremltools)$", done.stderr, re.MULTILINE)
    )


def test_rules_are_listed_for_a_target_and_read_by_id():
    assert "gather-long-index" not in [rule["id"] for rule in run_json("rules", "--rules", "ios17")]
    assert 'approximate == "tanh"' in run("rule", "gelu-tanh").stdout
    assert "'gelu-tanh'" in run("rule", "gelu", status=2).stderr


@pytest.mark.parametrize(
    ("old", "new", "status", "words"),
    [
        ("", "", 0, "2 passed, 0 failed"),
        ("rank == 2", "rank == 3", 1, "should fire"),
        ("rank == 2", "rank > 0", 1, "should be quiet"),
        ("pi / 2", "pi", 1, "where eager has"),
        (RULE[RULE.index("    examples") :], "", 0, "note: mine"),
        ("f32[2,3]", "f23[2,3]", 2, "unknown dtype"),
        ("aten.cos(x)", "aten.from_file('notes.txt')", 2, "unknown op"),
        ("f32[2,3]", "f32[99999,99999]", 2, "elements"),
    ],
)
def test_engine_test_judges_a_users_file(rule_file, monkeypatch, old, new, status, words):
    # The examples decide these. test_generated_cases.py is about the search, and runs all of it.
    monkeypatch.setattr("engine.authoring.tester._OWN_RULE", 0.2)
    assert words in run("test", rule_file(RULE.replace(old, new, 1)), status=status).output


def test_the_audit_reports_a_rule_whose_fault_is_gone(rule_file):
    others = """
  - {id: heard-of, summary: s, ops: [aten.sin], verdict: warn, evidence: [{grade: reported}]}
  - {id: no-example, summary: s, ops: [aten.tan], verdict: warn, evidence: [{grade: reproduced}]}
"""
    path = rule_file(REFUSING % ("cos", "aten.cos(x)") + others)
    text = run("test", "--audit", path, status=1).stdout
    assert "stale: mine" in text and text.splitlines()[-3:] == [
        "audited 1 of 3 rules: 1 stale",
        "  1 skipped, since no evidence is graded `reproduced`: heard-of",
        "  1 skipped, since no example fires: no-example",
    ]
    text = run("test", "--audit", path, "--rule", "heard-of").stdout
    assert "audited 0 of 1 rule\n" in text and "stale" not in text


def test_the_guides_rules_are_bundled():
    first, wrong, second = re.findall(
        r"```yaml\n(.*?)```", (ROOT / "docs" / "writing-a-rule.md").read_text(), re.DOTALL
    )
    bundled = "".join(path.read_text() for path in (ROOT / "rules").rglob("*.yaml"))
    assert first in bundled and second in bundled and "match:" in second
    assert wrong not in bundled


def test_generated_files_are_up_to_date():
    assert "docs/reference/rules.md: up to date" in run("docs", "--check").stdout


def test_docs_follow_the_rules(rule_file, tmp_path):
    run("docs", "-o", tmp_path)
    mine = rule_file(RULE.replace("by hand", "<script>"))
    assert "rules.md is out of date" in run("docs", "-o", tmp_path, "--rules", mine, "--check", status=1).stderr
    run("docs", "-o", tmp_path, "--rules", mine)
    assert r"cosine \<script>" in (tmp_path / "docs/reference/rules.md").read_text()
    assert re.search(r"`aten.cos.default`.*\[mine\]", (tmp_path / "docs/reference/ops.md").read_text())


REFUSING = """
rules:
  - id: mine
    summary: s
    ops: [aten.%s]
    verdict: cpu
    evidence: [{grade: reproduced}]
    examples: [{call: "%s", x: "f32[2,3]"}]
"""


def test_a_cpu_rules_example_is_lowered_with_the_rule_on(rule_file):
    wrong_next_door = "  - {id: other, summary: s, ops: [aten.sin], verdict: repair, convert: mil.tan(x=self)}\n"
    text = REFUSING % ("cos", "aten.sin(aten.cos(x))")
    assert "1 passed" in run("test", rule_file(text)).stdout
    assert "with the rule on: output 0" in run("test", rule_file(text + wrong_next_door), status=1).stdout


def test_the_audit_does_not_take_any_error_for_the_fault(rule_file):
    broken = "  - {id: other, summary: s, ops: [aten.cos], verdict: repair, convert: 'self.shape[7]'}\n"
    result = run("test", "--audit", rule_file(REFUSING % ("cos", "aten.cos(x)") + broken), status=1)
    assert "the audit shows nothing" in result.stdout and "without it" not in result.stdout


def test_an_op_is_named_as_python_spells_it():
    assert run_json("explain", "torch.ops.aten.gelu.default")["rules"][0]["id"] == "gelu-tanh"


def test_text_that_the_terminal_cannot_show_is_escaped(rule_file):
    path = rule_file(RULE.replace("cosine by hand", "cosinus à la main"))
    command = [sys.executable, "-m", "engine", "rule", "mine", "--rules", path]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True)
    assert b"cosinus \\xe0 la main" in done.stdout


def test_every_bundled_repair_says_what_it_did():
    for spec in (rule.spec for rule in read_rules("ios18")):
        for part in spec.cases.values() or [spec]:
            repairs = any(each.convert or each.replace or each.passes for each in (spec, part))
            if repairs or spec.avoids:
                key = "reason" if spec.verdict == "repair" else "fixed"
                assert getattr(part, key) or getattr(spec, key), spec.id


def test_the_version_is_the_newest_in_the_changelog():
    newest = re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert run("--version").stdout == f"coreml-rules {newest}\n"
