"""The few lines that `lower` and `check` print of the Neural Engine."""

import re

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower

import engine
from engine.driver.pipeline import lowering
from engine.reports.neural_engine.outlook import outlook_of
from tests.cli.support import ROOT, run, run_json
from tests.models import export, values


def outlook(body, *inputs, dynamic=None, **members):
    partitioner = engine.RulesPartitioner("ios18", trial=False)
    edge = to_edge_transform_and_lower(export(body, *inputs, dynamic=dynamic, **members), partitioner=[partitioner])
    answer = partitioner.neural_engine(engine.to_executorch(edge))
    with pytest.raises(engine.EngineError, match="that this partitioner lowered last"):
        partitioner.neural_engine("model.pte")
    return outlook_of(answer.prediction), answer.summary()


@pytest.mark.slow
def test_fixed_sizes_give_the_share_that_was_predicted_for_them():
    def with_positions(self, x):
        x = self.layer(x)
        return self.layer(self.layer(x + torch.arange(x.shape[0]).float()[:, None]))

    x, layer = values(256, 512), torch.nn.Linear(512, 512)
    ranged, text = outlook(with_positions, x, dynamic=({0: torch.export.Dim("n", max=512)},), layer=layer)
    fixed, quiet = outlook(with_positions, x, layer=layer)
    assert ranged.estimated_share == 0 and "fixed input sizes" in text.splitlines()[1]
    assert (
        ranged.change.estimated_share == pytest.approx(fixed.estimated_share, abs=0.01) and fixed.estimated_share > 0.9
    )
    assert "--shapes" in ranged.alternative.help and 0.5 < ranged.alternative.estimated_share < 0.9
    assert quiet.startswith("Neural Engine, predicted for the oldest chips: ") and "\n" not in quiet


@pytest.mark.slow
def test_the_change_is_the_one_that_gains_most_and_gives_what_it_says(tmp_path):
    """Of the two ineligible ops, the wide kernel has the most work."""
    source = """import torch
def build():
    kernels = [3, 3, (1, 16), 3, 3]
    layers = [torch.nn.Conv2d(64, 64, kernel) for kernel in kernels] + [torch.nn.MaxPool2d((1, 14), 1)]
    return torch.nn.Sequential(*layers), (torch.ones(1, 64, 64, 64),)
"""
    (tmp_path / "model.py").write_text(source)
    files = "-o", tmp_path / "m.pte", "--plan", tmp_path / "plan.json"
    text = run("lower", f"{tmp_path}/model.py:build", "--no-trial", *files).stdout
    summary = run_json("check", tmp_path / "plan.json")["neural_engine_summary"]
    now, without = (
        run_json("ane", tmp_path / "m.pte", *flags)["summary"]["estimated_share"]
        for flags in ([], ["--ignore", ",".join(summary["change"]["rules"])])
    )
    assert "ane-conv-kernel" in summary["change"]["rules"] and now + 0.1 < without
    assert (summary["estimated_share"], summary["change"]["estimated_share"]) == pytest.approx((now, without))
    assert re.search(r"may choose the GPU.*\n  To raise it most, to about 9.*Split the kernel", text)


def test_compute_units_without_the_neural_engine_are_the_first_thing_to_change(tmp_path):
    torch.export.save(export(lambda s, x: x @ x, torch.ones(1024, 1024)), tmp_path / "m.pt2")
    text = run("check", tmp_path / "m.pt2", "--no-trial", "--compute-units", "cpu_only").stdout
    head, change = text[text.index("Neural Engine, predicted") :].splitlines()[:2]
    assert head.endswith(": 0% of the work in Core ML.") and "--compute-units cpu_and_ne" in change


def test_a_plan_without_estimates_has_no_prediction():
    assert "predicted" not in run("check", ROOT / "tests/released/plan-without-estimates.json").stdout


def test_a_program_that_cannot_be_read_back_is_still_written(monkeypatch, tmp_path):
    monkeypatch.setattr(lowering, "judge_lowered", lambda *_: {}["an op"])
    torch.export.save(export(lambda s, x: x.relu(), values(2)), tmp_path / "m.pt2")
    text = run("lower", tmp_path / "m.pt2", "-o", tmp_path / "m.pte", "--no-trial").stdout
    assert "Neural Engine: there is no prediction" in text and (tmp_path / "m.pte").exists()
