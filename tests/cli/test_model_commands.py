import json
import os
import re
import subprocess
import sys

import jsonschema
import pytest
import torch
from executorch.exir import to_edge

import engine
from examples import camera_policy
from tests.cli.support import POLICY, ROOT, assert_snapshot, run, run_json

README_EXAMPLES = re.findall(
    r"```console\n\$ engine (explain .*?)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL
)
# In a process of its own, since the libraries print much of their output as they are imported.
QUIET_SCRIPT = """
import logging, sys, torch, engine
from examples import camera_policy
rules = engine.RulesPartitioner("ios18")
from executorch.exir import to_edge_transform_and_lower
program = torch.export.export(*camera_policy.build())
engine.to_executorch(to_edge_transform_and_lower({"a": program, "b": program}, partitioner=[rules]))
small = torch.nn.Linear(4, 4), (torch.ones(1, 4),)
assert engine.verify(*small)
print("asked for", file=sys.stderr)
logging.getLogger("coremltools").setLevel(logging.WARNING)
engine.verify(*small)
"""


def test_the_readme_shows_what_explain_prints(only_the_policy):
    (first, start), (second, whole) = README_EXAMPLES
    assert run(*first.split()).stdout.startswith(start.removesuffix("...\n")) and "gelu-tanh" in start
    assert run(*second.split()).stdout == whole
    assert all(words in whole for words in ("index-put-beside-slice", "has 4 entries", "self.memory[:, slots]"))


@pytest.mark.slow
def test_python_is_quiet_unless_it_is_asked_for_the_libraries_output():
    environment = {name: value for name, value in os.environ.items() if name != "TQDM_DISABLE"}
    done = subprocess.run([sys.executable, "-c", QUIET_SCRIPT], capture_output=True, text=True, env=environment)
    before, _, after = done.stderr.partition("asked for")
    assert (done.returncode, done.stdout, before) == (0, "", "") and "Converting PyTorch Frontend" in after


def test_lower_writes_a_pte_from_a_pt2(tmp_path):
    torch.export.save(torch.export.export(*camera_policy.build()), tmp_path / "policy.pt2")
    result = run("lower", tmp_path / "policy.pt2", "-o", tmp_path / "out.pte", "--rules", "ios18", "--verify")
    summary, _, rest = result.stdout.partition("passed:")
    assert summary in (ROOT / "README.md").read_text() and "not a run on Apple hardware" in rest
    assert len(run_json("ane", tmp_path / "out.pte")["delegates"]) == 2


def test_the_stock_partitioner_crashes_on_the_example():
    assert "error:" in run("verify", POLICY, "--stock", "--rules", "ios18", status=1).stderr


@pytest.mark.parametrize(
    ("expression", "flags"),
    [("(x * 9).exp().sqrt()", ["--verify", "--ignore", "float16-range"]), ("torch.linalg.inv(x[:, :3])", [])],
)
def test_a_failed_lowering_leaves_the_output_alone(model_file, tmp_path, expression, flags):
    (tmp_path / "out.pte").write_text("old")
    run("lower", model_file(expression), "-o", tmp_path / "out.pte", *flags, status=1)
    assert (tmp_path / "out.pte").read_text() == "old"


def test_check_text_and_json(saved, only_the_policy):
    assert_snapshot("check.txt", run("check", saved).stdout)
    text = run("check", POLICY, "--rules", "ios18", "--format", "json").stdout
    assert_snapshot("check.json", text)
    jsonschema.validate(json.loads(text), json.loads((ROOT / "schema" / "plan.schema.json").read_text()))
    assert [(c["rule"], c["delegates_saved"]) for c in json.loads(text)["causes"][:2]] == [
        ("index-put-beside-slice", 1),
        ("8-bit-input", 0),
    ]


def test_explain_text_and_json(saved):
    assert_snapshot("explain.txt", run("explain", "camera_policy.py:17", "--model", saved).stdout)
    assert_snapshot("explain.json", run("explain", "index_put", "--model", saved, "--format", "json").stdout)


def test_a_rule_that_did_not_fire_is_shown_only_if_it_is_asked_for(saved):
    def explain(*flags, status=0):
        return run("explain", *flags, "--model", saved, status=status).output

    assert "complex-operand" not in explain("camera_policy.py:17") + explain("div")
    nodes = run_json("explain", "camera_policy.py:17", "--model", saved)["nodes"]
    whole = explain("camera_policy.py:17", "--all")
    assert len(nodes) == 4 and all(f"{node['name']} (" in whole for node in nodes)
    assert whole.count(": false that ") == sum(len(node["checked"]) for node in nodes) > 20
    for named in (explain("camera_policy.py:17", "--rule", "complex-operand"), explain("complex-operand")):
        assert "complex-operand: false that any(" in named and "bfloat16" not in named
    assert "gelu-tanh: not checked here" in explain("aten_div_tensor", "--rule", "gelu-tanh")
    assert "gelu-tanh was checked on none" in explain("camera_policy.py:17", "--rule", "gelu-tanh")
    assert "'gelu-tanh'" in explain("div", "--rule", "gelu", status=2)


OWN_RULES = """
rules:
  - {id: long-sum, summary: ours, ops: [aten.cumsum], when: self.numel > 10, verdict: cpu}
  - {id: long-abs, summary: s, ops: [aten.abs], when: self.rank == 2 and self.numel > 100, verdict: cpu}
  - {id: far-off, summary: s, ops: [aten.abs], when: self.rank == 3 and self.numel > 100, verdict: cpu}
  - {id: by-hand, summary: no tanh, ops: [aten.tanh], verdict: warn, convert: mil.tanh(x=self)}
  - {id: worded, summary: s, ops: [aten.neg], verdict: warn, convert: self * -1.0, fixed: "rank {self.rank} is scaled"}
"""


def test_explain_leads_with_what_needs_attention(model_file, rule_file, tmp_path):
    model, plan = model_file("(-x.abs().tanh().tanh()).cumsum(1).relu()"), tmp_path / "plan.json"
    run("check", model, "--rules", rule_file(OWN_RULES), "--fix", "--plan", plan)
    text = run("explain", "model.py:5", "--model", plan).stdout
    assert text.startswith("aten_cumsum_default (aten.cumsum.default) runs on the CPU") and text.count("\n") < 30
    assert "the same rules hold for 1 more node: aten_tanh_default_1" in text
    assert re.search(
        r"2 other nodes in Core ML with no finding.*: abs, relu\n  rules that nearly fired: long-abs\n", text
    )
    assert "no tanh; the rule converts it in its own way" in text and "rank 2 is scaled" in text
    near = run("explain", "abs", "--model", plan).stdout
    assert "long-abs: it needs self.numel > 100, but self.numel = 12" in near and "far-off" not in near


@pytest.mark.parametrize("query", ["aten_gelu_default", "gelu", "aten.gelu.default", "encoder.1", "gelu-tanh"])
def test_explain_finds_a_node(saved, query):
    (node,) = run_json("explain", query, "--model", saved)["nodes"]
    assert (node["name"], node["source"]) == ("aten_gelu_default", "examples/camera_policy.py:18")


def test_explain_offers_near_matches_and_lists_an_ops_rules(saved):
    assert "'index_put'" in run("explain", "index_putt", "--model", saved, status=2).stderr
    named = [rule["id"] for rule in run_json("explain", "index_select", "--rules", "ios17")["rules"]]
    assert "int16-narrowing" in named and "gather-long-index" not in named
    short, whole = (run("explain", "gelu", *flags).stdout for flags in ([], ["--all"]))
    assert "gelu-tanh" in short and "when: " in whole and "when: " not in short


@pytest.mark.parametrize("to_graph", [lambda p: p, lambda p: to_edge(p).exported_program()])
def test_explain_takes_any_fx_node(to_graph):
    nodes = list(to_graph(torch.export.export(*camera_policy.build())).graph.nodes)
    texts = [engine.explain(node, rules="ios18") for node in nodes]
    assert any("`frame`, which is uint8" in text for text in texts)
    (gelu,) = (text for node, text in zip(nodes, texts, strict=True) if "gelu" in node.name)
    assert gelu.to_dict()["findings"][0]["rule"] == "gelu-tanh"


def test_check_gates(saved, only_the_policy, tmp_path):
    run("check", saved, "--max-delegates", 1, status=1)
    run("check", saved, "--fail-on", "cpu", status=1)
    run("check", saved, "--max-delegates", 2, "--fail-on", "warn")
    fixed = tmp_path / "fixed.json"
    fixed.write_text(run("check", POLICY, "--rules", "ios18", "--fix", "--format", "json").stdout)
    better, worse = run("check", fixed, "--baseline", saved), run("check", saved, "--baseline", fixed, status=1)
    assert (
        "better: delegates: 2 -> 1" in better.stdout and "worse: cpu by index-put-beside-slice: 0 -> 1" in worse.stdout
    )
    assert (
        "converted as a scatter" in run("check", fixed, "--all").stdout and "only 1 converts" not in fixed.read_text()
    )


def test_an_allowed_rule_passes_the_gate_with_the_nodes_that_follow_it(saved):
    gate = "check", saved, "--fail-on", "cpu", "--allow", "8-bit-input"
    assert run(*gate, status=1).stderr == "failed: iOS18: cpu by index-put-beside-slice\n"
    run(*gate, "--allow", "index-put-beside-slice,trial-conversion")
    assert "'gelu-tanh'" in run(*gate, "--allow", "gelu", status=2).stderr
    assert "--fail-on" in run("check", saved, "--allow", "8-bit-input", status=2).stderr


@pytest.mark.parametrize(("code", "status", "kind"), [(None, 1, "worse"), ("x.relu()", 0, "changed")])
def test_a_baseline_notices_that_a_repair_has_gone(saved, tmp_path, code, status, kind):
    plan = json.loads(saved.read_text())
    (gelu,) = (node for node in plan["nodes"] if node["name"] == "aten_gelu_default")
    gelu.update(findings=[], code=code or gelu["code"])
    (tmp_path / "now.json").write_text(json.dumps(plan))
    text = run("check", tmp_path / "now.json", "--baseline", saved, status=status).stdout
    assert text.endswith(f"{kind}: repair by gelu-tanh: 1 -> 0\n")


def test_packs_side_by_side():
    lines = run("check", POLICY, "--fix", "--rules", "ios17", "--rules", "ios18").stdout.splitlines()
    assert lines[0].split() == ["ios17", "ios18"] and lines[4].split()[-2:] == ["0", "1"]


def test_drafts_are_written_once(model_file, tmp_path):
    args = ("check", model_file("x.acosh()"), "--ignore", "acosh-asinh", "--draft-rules", tmp_path / "drafts.yaml")
    run(*args)
    assert "1 passed, 0 failed" in run("test", tmp_path / "drafts.yaml").stdout
    assert "exists" in run(*args, status=2).stderr


def test_verify_exit_status(model_file):
    model = model_file("(x * 3) % 1")
    assert run_json("verify", model, "--stock", "--precision", "fp32", status=1)["culprit"]["source"].endswith(
        "model.py:5"
    )
    assert run_json("verify", model, "--precision", "fp32")["status"] == "passed"


def test_ane_on_a_finished_file(tmp_path):
    model = "examples/gather_packages.py:export"
    for flags, status in ([], 1), (["--fix"], 0):
        run("lower", model, "-o", tmp_path / "m.pte", "--rules", "ios18", *flags)
        assert (
            "gather-long-index" in run("ane", tmp_path / "m.pte", "--fail-on", "not_ane", status=status).stdout
        ) == bool(status)
        run("ane", tmp_path / "m.pte", "--fail-on", "not_ane", "--allow", "gather-long-index")
    assert run("explain", "index", "--model", model, "--rules", "ios18").stdout.count("not_ane: gather-long-index") == 1


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("gone.pt2", None, "no such file"),
        ("cut.pt2", b"PK\x03\x04 cut", "cut short"),
        ("model.onnx", b"x", "MODEL is"),
        ("cut.pte", b"\0\0\0\0ET12", "not a readable"),
        ("bad.mlpackage", b"x", "not a readable"),
        ("model.py:build", b"def biuld(): pass", "'biuld'"),
        ("model.py:build", b"def build(): return 3", "not an ExportedProgram"),
        ("model.py:build", b"\nraise KeyError('mine')", "model.py:2: KeyError"),
    ],
)
def test_a_bad_model_gets_one_line(tmp_path, name, content, words):
    if content:
        (tmp_path / name.partition(":")[0]).write_bytes(content)
    error = run("ane", tmp_path / name, status=2).stderr
    assert words in error and error.count("\n") == 1


def test_a_checkpoint_is_not_taken_for_a_program(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "weights.pt2")
    assert "torch.export.save" in run("check", tmp_path / "weights.pt2", status=2).stderr


def test_users_text_cannot_drive_the_terminal(model_file):
    text = run("explain", "asinh", "--model", model_file("x.asinh()  # \x1b[2J [bold]hi")).stdout
    assert "\x1b" not in text and r"\x1b[2J [bold]hi" in text
