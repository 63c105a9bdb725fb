import json
import subprocess
import sys

import jsonschema
import pytest
import torch
from executorch.exir import to_edge

import engine
from examples import camera_policy
from tests.commands.support import POLICY, ROOT, assert_snapshot, run, run_json


def test_the_readme_shows_real_output_and_nothing_goes_to_stderr():
    command = [sys.executable, "-m", "engine", "explain", "index_put", "--model", POLICY, "--rules", "ios18"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    assert all(
        words in done.stdout for words in ("index-put-beside-slice", "has 4 entries", "self.memory[:, slots] = tokens")
    )
    assert done.stdout in (ROOT / "README.md").read_text()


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


def test_check_text_and_json():
    assert_snapshot("check.txt", run("check", POLICY, "--rules", "ios18").stdout)
    text = run("check", POLICY, "--rules", "ios18", "--format", "json").stdout
    assert_snapshot("check.json", text)
    jsonschema.validate(json.loads(text), json.loads((ROOT / "schema" / "plan.schema.json").read_text()))
    assert [(c["rule"], c["delegates_saved"]) for c in json.loads(text)["causes"][:2]] == [
        ("index-put-beside-slice", 1),
        ("8-bit-input", 0),
    ]


def test_explain_text_and_json():
    assert_snapshot("explain.txt", run("explain", "camera_policy.py:17", "--model", POLICY, "--rules", "ios18").stdout)
    assert_snapshot(
        "explain.json", run("explain", "index_put", "--model", POLICY, "--rules", "ios18", "--format", "json").stdout
    )


@pytest.mark.parametrize("query", ["aten_gelu_default", "gelu", "aten.gelu.default", "encoder.1"])
def test_explain_finds_a_node(query):
    (node,) = run_json("explain", query, "--model", POLICY)["nodes"]
    assert (node["name"], node["source"]) == ("aten_gelu_default", "examples/camera_policy.py:18")


def test_explain_offers_near_matches_and_lists_an_ops_rules():
    assert "'index_put'" in run("explain", "index_putt", "--model", POLICY, status=2).stderr
    named = [rule["id"] for rule in run_json("explain", "index_select", "--rules", "ios17")["rules"]]
    assert "int16-narrowing" in named and "gather-long-index" not in named


@pytest.mark.parametrize("to_graph", [lambda p: p, lambda p: to_edge(p).exported_program()])
def test_explain_takes_any_fx_node(to_graph):
    nodes = list(to_graph(torch.export.export(*camera_policy.build())).graph.nodes)
    texts = [engine.explain(node, rules="ios18") for node in nodes]
    assert any("`frame`, which is uint8" in text for text in texts)
    (gelu,) = (text for node, text in zip(nodes, texts, strict=True) if "gelu" in node.name)
    assert gelu.to_dict()["findings"][0]["rule"] == "gelu-tanh"


def test_check_gates(tmp_path):
    run("check", POLICY, "--max-delegates", 1, status=1)
    run("check", POLICY, "--fail-on", "cpu", status=1)
    run("check", POLICY, "--max-delegates", 2, "--fail-on", "warn")
    for name, flags in {"plain": [], "fixed": ["--fix"]}.items():
        (tmp_path / name).write_text(run("check", POLICY, "--format", "json", *flags).stdout)
    assert "better: delegates: 2 -> 1" in run("check", POLICY, "--fix", "--baseline", tmp_path / "plain").stdout
    assert (
        "worse: cpu by index-put-beside-slice: 0 -> 1"
        in run("check", POLICY, "--baseline", tmp_path / "fixed", status=1).stdout
    )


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
