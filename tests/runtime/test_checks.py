"""Checks files: saved with the model, and replayed on the runtime without it."""

import json
import os
import random
import zipfile

import pytest
import torch
from executorch.exir import to_edge
from executorch.extension.pybindings import portable_lib

import engine
from engine.runtime.checks.file_format import read_checks
from engine.runtime.execution import native
from engine.runtime.execution.simulator import backend
from tests.cli.support import ROOT, run, run_json
from tests.models import export, values
from tests.runtime.support import pte

pytestmark = pytest.mark.usefixtures("simulator")

# Two delegates, the first with Core ML state, and an op on the CPU between them.
MODEL = """
import torch

class Running(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.gain = torch.nn.Linear(32, 32).requires_grad_(False), gain
        self.register_buffer("total", torch.zeros(1, 32))

    def forward(self, x):
        return self.total.add_(self.layer(x) * self.gain).tanh().asinh().sin()

def build(gain=1.0):
    return Running(gain), (torch.linspace(-1, 1, 32)[None],)

def other():
    return build(1.05)
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checks")
    (folder / "model.py").write_text(MODEL)
    files = ["--checks", folder / "m.checks", "--bundled", folder / "m.bpte"]
    assert "m.checks" in run("lower", f"{folder}/model.py:build", "-o", folder / "m.pte", "--no-trial", *files).stdout
    run("lower", f"{folder}/model.py:other", "-o", folder / "other.pte", "--no-trial")
    (folder / "model.py").unlink()
    return folder


def replay(saved, *options, file="m.pte", status=0):
    return run_json("run", saved / file, "--checks", saved / "m.checks", *options, status=status)


def plant(monkeypatch, fault, has_state):
    """Makes the simulated backend, and not the interpreter, get one of the two delegates wrong."""
    right = backend.SimulatedDelegate.run

    def wrong(self, inputs, outputs):
        results = right(self, inputs, outputs)
        return (
            fault(self._loaded.interpreter, results) if bool(self._loaded.interpreter.state) == has_state else results
        )

    monkeypatch.setattr(backend.SimulatedDelegate, "run", wrong)


def test_the_calls_are_replayed_in_order_and_called_simulated(saved):
    result = replay(saved)
    assert [row["call"] for row in result["outputs"]] == ["example", "call 2", "call 3", "seeded 1", "seeded 2"]
    assert (result["status"], result["coreml"], result["cause"]) == ("passed", "simulated", None)
    assert result["same_file"] and not result["notes"]
    assert "not a run on Apple hardware" in run("run", saved / "m.pte", "--checks", saved / "m.checks").stdout


def test_a_backend_that_is_not_ours_is_called_real(saved, monkeypatch):
    monkeypatch.setattr(backend, "_installed", [])
    assert "with real Core ML" in str(engine.run_checks(saved / "m.pte", saved / "m.checks"))


def test_another_models_file_is_blamed_and_no_delegate(saved):
    result = replay(saved, file="other.pte", status=1)
    assert (result["cause"], [each["passed"] for each in result["delegates"]]) == ("file", [True, True])
    assert "saved with another file" in result["notes"][0]
    passing = replay(saved, "--atol", "0.5", file="other.pte")
    assert passing["passed"] and not passing["same_file"] and passing["notes"] == result["notes"]


@pytest.mark.parametrize("has_state", [True, False])
def test_a_fault_in_the_backend_is_traced_to_its_delegate(saved, monkeypatch, has_state):
    plant(monkeypatch, lambda _, results: [result * 1.1 for result in results], has_state)
    result = replay(saved, status=1)
    assert (result["cause"], [each["passed"] for each in result["delegates"]]) == (
        "delegate",
        [not has_state, has_state],
    )
    assert f"delegate {int(not has_state)} of forward" in result["detail"]


def test_a_backend_that_loses_its_state_misses_on_the_second_call(saved, monkeypatch):
    def forget(interpreter, results):
        interpreter.state = {name: value * 0 for name, value in interpreter.state.items()}
        return results

    plant(monkeypatch, forget, True)
    result = engine.run_checks(saved / "m.pte", saved / "m.checks")
    assert not result and [(each.passed, each.call) for each in result.delegates] == [(False, "call 2"), (True, None)]
    assert "where the interpreter has" in str(result)


def test_a_backend_that_only_rounds_otherwise_passes(saved, monkeypatch):
    plant(monkeypatch, lambda _, results: [result * (1 + 2**-10) for result in results], True)
    assert replay(saved)["passed"]


def test_a_delegate_that_fails_is_named(saved, monkeypatch):
    plant(monkeypatch, lambda _, results: 1 / 0, False)
    result = replay(saved, status=1)
    assert "ZeroDivisionError" in result["faults"][0] and "delegate 1 of forward" in result["detail"]


def test_a_wrong_kernel_outside_core_ml_is_not_blamed_on_a_delegate(saved, monkeypatch):
    right = native.NativeProgram.__call__

    def wrong(self, *call):
        return [output + bool(self.file.plans["forward"].operators) for output in right(self, *call)]

    monkeypatch.setattr(native.NativeProgram, "__call__", wrong)
    assert replay(saved, status=1)["cause"] == "runtime"


def test_a_runtime_that_aborts_gives_an_error(saved, monkeypatch):
    plant(monkeypatch, lambda _, results: os._exit(134), True)
    assert "runtime crashed" in run("run", saved / "m.pte", status=1).stderr


def test_the_bundled_program_passes_on_the_runtime(saved):
    bundle = portable_lib._load_bundled_program_from_buffer((saved / "m.bpte").read_bytes())
    for case in range(3):
        bundle.verify_result_with_bundled_expected_output("forward", case, rtol=0, atol=0.01)
    with pytest.raises(RuntimeError):  # The state has moved on.
        bundle.verify_result_with_bundled_expected_output("forward", 0, rtol=0, atol=0.01)


def test_a_script_saves_checks_of_methods_that_share_a_buffer(tmp_path):
    programs = {
        "write": export(lambda s, x: s.total.add_(x).cos(), values(32), total=torch.zeros(32)),
        "read": export(lambda s, x: (s.total * x).sin(), values(32), total=torch.zeros(32)),
    }
    file, samples = pte(programs), [(method, (values(32),)) for method in ("write", "read", "write", "read")]
    engine.save_checks(programs, lowered=file, checks=tmp_path / "c", samples=samples)
    assert [call.method for call in read_checks(tmp_path / "c").calls[:4]] == ["write", "read", "write", "read"]
    assert engine.run_checks(file, tmp_path / "c").passed
    with pytest.raises(engine.EngineError, match="shares `total` with another method"):
        engine.save_checks(programs, lowered=file, bundled=tmp_path / "b")


def test_written_inputs_integers_and_numbers_are_checked_without_core_ml(tmp_path):
    def model(step):
        return export(lambda s, x, out, n: (x.argmax(1), out.add_(step) * 0, n), values(3, 4), values(2), 7)

    right, wrong = (to_edge(model(step)).to_executorch().buffer for step in (1, 2))
    engine.save_checks(model(1), lowered=right, checks=tmp_path / "c")
    result = engine.run_checks(right, tmp_path / "c")
    assert (result.passed, result.coreml) == (True, "unused")
    assert [row.passed for row in engine.run_checks(wrong, tmp_path / "c").outputs] == [False, True, True, True]


def test_checks_of_other_inputs_are_bad_input(saved):
    other = ROOT / "tests/released/e2dcfa2/model.checks"
    assert "the checks do not fit" in run("run", saved / "m.pte", "--checks", other, status=2).stderr
    assert "leave out --method" in run("run", saved / "m.pte", "--checks", other, "--method", "f", status=2).stderr


def test_a_damaged_checks_file_is_refused_or_reads_the_same(saved, tmp_path):
    data, path, refused = (saved / "m.checks").read_bytes(), tmp_path / "damaged", 0
    whole = repr(read_checks(saved / "m.checks"))
    for position in random.Random(0).sample(range(len(data)), 100):
        path.write_bytes(data[:position] + bytes([data[position] ^ 0xFF]) + data[position + 1 :])
        try:
            assert repr(read_checks(path)) == whole
        except engine.EngineError:
            refused += 1
    assert refused > 70
    assert (
        "is damaged, or is not a file that" in run("run", saved / "m.pte", "--checks", saved / "m.pte", status=2).stderr
    )


@pytest.mark.parametrize(
    ("change", "compression", "words"),
    [
        (lambda manifest: manifest.update(format=2), zipfile.ZIP_STORED, "has format 2.*upgrade"),
        (lambda manifest: manifest.update(calls=[]), zipfile.ZIP_STORED, "calls: List should have at least 1"),
        (lambda manifest: manifest["calls"][0]["inputs"][0].update(shape=[10**12]), zipfile.ZIP_STORED, "size of its"),
        (lambda manifest: None, zipfile.ZIP_DEFLATED, "is compressed"),
    ],
)
def test_a_checks_file_that_breaks_the_format_is_refused(saved, tmp_path, change, compression, words):
    with zipfile.ZipFile(saved / "m.checks") as old, zipfile.ZipFile(tmp_path / "c", "w", compression) as new:
        change(manifest := json.loads(old.read("checks.json")))
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "checks.json" else old.read(name))
    with pytest.raises(engine.EngineError, match=words):
        read_checks(tmp_path / "c")
