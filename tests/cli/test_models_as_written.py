"""MODEL and the options, as people use them."""

import os
import signal
import subprocess
import sys
import time

import pytest
from executorch.exir._serialize._program import deserialize_pte_binary

from engine.backend.coreml.packages import read_file
from tests.cli.support import ROOT, run, run_json

MODEL = """
import collections, torch
class M(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(4, 4)
    def forward(self, x, scale=None):
        return self.fc(x).relu() * (1 if scale is None else scale)
x = torch.ones(2, 4)
def build():
    return %s
"""


@pytest.fixture
def returning(tmp_path):
    def write(expression, before=""):
        (tmp_path / "m.py").write_text(before + MODEL % expression)
        return f"{tmp_path / 'm.py'}:build"

    return write


@pytest.mark.parametrize("made", ["M(), (x,), {'scale': x + 1}", "M(), collections.UserDict(x=x, scale=x + 1)"])
def test_keywords_and_any_mapping(returning, made):
    assert run_json("check", returning(made))["partitions"][0]["inputs"] == ["x", "scale"]


def test_every_command_takes_a_dict_of_methods(returning, tmp_path):
    model, plan = (
        returning("{'prefill': (M(), (x,)), 'decode': torch.export.export(M(), (x[:1],))}"),
        tmp_path / "p.json",
    )
    lowered = run_json("lower", model, "-o", tmp_path / "m.pte", "--rules", "ios18", "--plan", plan, "--verify")
    assert [each["method"] for each in lowered["plans"]] == ["prefill", "decode"] and lowered["verification"]["passed"]
    assert sorted(read_file(tmp_path / "m.pte")) == ["decode", "prefill"]
    assert [node["method"] for node in run_json("explain", "relu", "--model", plan)["nodes"]] == ["prefill", "decode"]
    assert [delegate["method"] for delegate in run_json("ane", plan)["delegates"]] == ["prefill", "decode"]
    assert "no change" in run("check", plan, "--baseline", plan).stdout
    run("report", plan, "-o", tmp_path / "r.html")
    assert "decode/aten_relu_default" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(("package", "model"), [("pkg_a", "pkg_a/m.py:build"), ("pkg_b", "pkg_b.m:build")])
def test_a_model_imports_its_package_and_parses_its_own_arguments(tmp_path, monkeypatch, package, model):
    (tmp_path / package).mkdir()
    (tmp_path / package / "sizes.py").write_text("WIDTH = 4")
    own = f"import argparse, {package}.sizes\nfrom .sizes import WIDTH\nargparse.ArgumentParser().parse_args()\n"
    (tmp_path / package / "m.py").write_text(own + MODEL % "M(), (x,)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["engine", "check", model])
    assert run_json("check", model)["summary"]["delegates"] == 1


def delegates_in(path):
    return deserialize_pte_binary(path.read_bytes()).program.execution_plan[0].delegates


def test_compute_units_and_a_fallback(returning, rule_file, tmp_path):
    rules = rule_file("rules: [{id: mine, summary: s, ops: [aten.linear], verdict: cpu}]")
    flags = ["--rules", rules, "--compute-units", "cpu_and_ne", "--fallback", "xnnpack"]
    run("lower", returning("M(), (x,)"), "-o", tmp_path / "m.pte", *flags)
    fallback, ours = delegates_in(tmp_path / "m.pte")
    assert (fallback.id, ours.id) == ("XnnpackBackend", "CoreMLBackend")
    assert {spec.key: spec.value for spec in ours.compile_specs}["compute_units"] == b"cpu_and_ne"


def test_enumerated_shapes(returning, tmp_path):
    run("lower", returning("M(), (x,)"), "-o", tmp_path / "m.pte", "--shapes", "x=2x4,8x4")
    assert read_file(tmp_path / "m.pte")["forward"][0].flexibility == "enumerated"


def test_enumerated_shapes_of_token_ids(returning, tmp_path):
    model = returning("torch.nn.Embedding(9, 4), (torch.ones(1, 2, dtype=torch.long),)")
    run("lower", model, "-o", tmp_path / "m.pte", "--shapes", "input=1x2,1x8")
    assert read_file(tmp_path / "m.pte")["forward"][0].flexibility == "enumerated"


@pytest.mark.parametrize(
    ("made", "shapes", "words"),
    [
        ("M(), (x,)", "x=2x4", "two or more"),
        ("M(), (x,)", "2x4,8x4", "INPUT=1x16,1x64"),
        ("M(), (x,)", "y=2x4,8x4", "the inputs are x"),
        ("M(), (x,)", "x=2,8", "has 2 dims"),
        ("torch.export.export(M(), (x,))", "x=2x4,8x4", "use dynamic_shapes"),
    ],
)
def test_shapes_that_cannot_be_had(returning, made, shapes, words):
    assert words in run("check", returning(made), "--shapes", shapes, status=2).stderr


CACHES = """
import torch
class Caches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for layer in range(4):
            self.register_buffer(f"cache_{layer}", torch.zeros(2, 4))
    def forward(self, x):
        for cache in self.buffers():
            x = cache.add_(x).sin()
        return x
"""


def test_check_lists_similar_buffers_once(returning):
    text = run("check", returning("Caches(), (x,)", CACHES), "--rules", "ios18").stdout
    assert text.count("state:") == 1 and "like 3 other buffers" in text


@pytest.mark.skipif(not os.path.isdir("/proc"), reason="needs a folder that nobody can write to")
@pytest.mark.parametrize("flags", [["lower", "-o", "/proc/m.pte"], ["check", "--plan", "/proc/p.json"]])
def test_an_unwritable_output_is_found_before_the_model_is_loaded(flags):
    assert "cannot write /proc/" in run(*flags, "missing.py:build", status=2).stderr


@pytest.mark.slow
def test_ctrl_c_leaves_nothing_behind(returning, tmp_path):
    """The model stops the conversion once coremltools has made its folder."""
    stall = (
        "import pathlib, time, coremltools as ct\n"
        f"ct.models.MLModel.save = lambda *_: (pathlib.Path({str(tmp_path / 'ready')!r}).touch(), time.sleep(99))\n"
    )
    for folder in "tmp", "out":
        (tmp_path / folder).mkdir()
    command = [sys.executable, "-m", "engine", "lower", returning("M(), (x,)", stall), "-o", tmp_path / "out/m.pte"]
    with subprocess.Popen(
        command,
        cwd=ROOT,
        stderr=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path / "tmp")},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        while not (tmp_path / "ready").exists() and child.poll() is None:
            time.sleep(0.1)
        assert list((tmp_path / "tmp").iterdir())
        child.send_signal(signal.SIGINT)
        assert child.stderr.read() == b""  # Nor does any notice of the libraries get through.
    assert child.returncode == 130
    assert [*(tmp_path / "tmp").iterdir(), *(tmp_path / "out").iterdir()] == []
