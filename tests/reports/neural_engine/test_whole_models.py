"""What keeps a whole model off the Neural Engine, in files that another tool made."""

import coremltools as ct
import numpy as np
import pytest
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, Program, get_new_symbol, types
from pydantic import TypeAdapter

import engine
from engine.backend.coreml.specs import specs_for
from engine.driver.pipeline.lowering import Lowering
from engine.language.rules.chips import MODEL_SIZE
from engine.language.rules.devices import Device
from engine.reports.neural_engine.eligibility import Eligibility
from engine.reports.neural_engine.result import answer_for
from tests.cli.support import run_json
from tests.models import export, values
from tools.m4 import models


def package(folder, states=0, rows=256):
    """A linear layer of 2.1 MB that is worth the Neural Engine, and the sum of some states."""
    given = {"x": mb.placeholder((rows or get_new_symbol(), 1024), types.fp16)}
    given |= {f"s{n}": mb.state_tensor_placeholder((1024,), types.fp16) for n in range(states)}
    with Function(given, opset_version=ct.target.iOS18) as main:
        x, *held = main.inputs.values()
        x = mb.linear(x=x, weight=models.noise(1024, 1024))
        for state in held:
            x = mb.add(x=x, y=mb.coreml_update_state(state=state, value=mb.relu(x=mb.read_state(input=state))))
        main.set_outputs([x])
    (program := Program()).add_function("main", main)
    inputs = None if rows else [ct.TensorType("x", (ct.RangeDim(1, 256), 1024), np.float16)]
    model = ct.convert(program, inputs=inputs, minimum_deployment_target=ct.target.iOS18, skip_model_load=True)
    model.save(path := str(folder / f"{states}-{rows}.mlpackage"))
    return path


@pytest.mark.slow
def test_three_states_have_no_share_and_two_have(tmp_path):
    assert engine.neural_engine(package(tmp_path, 2)).prediction.estimated_share > 0.9
    answer = engine.neural_engine(path := package(tmp_path, 3))
    assert answer.prediction.estimated_share == 0
    assert "kept off by ane-state-count: the model has 3 states" in str(answer).split("\n\n")[0]
    assert "ane-state-count" not in str(run_json("ane", path, "--compute-units", "cpu_and_gpu"))


@pytest.mark.slow
def test_state_with_a_range_of_sizes_has_no_share(tmp_path):
    answer = engine.neural_engine(package(tmp_path, 1, rows=None))
    assert {op.status for op in answer.prediction.ops} == {"not eligible"}
    assert "kept off by ane-state-with-range" in str(answer).split("\n\n")[0]


@pytest.mark.slow
def test_the_limit_on_size_follows_the_chip(tmp_path, monkeypatch):
    monkeypatch.setattr(MODEL_SIZE, "limits", {"A": 2_000_000, "M": 2_200_000})
    answer = engine.neural_engine(path := package(tmp_path))
    assert answer.prediction.estimated_share == 0 and "kept off by ane-model-size: the model has 2 MB" in str(answer)
    assert [(other.chips[:2], other.estimated_share) for other in answer.other_chips] == [(["M1", "M2"], 1)]
    saved = TypeAdapter(Eligibility).validate_json(TypeAdapter(Eligibility).dump_json(answer.prediction))
    assert [answer_for(saved, Device(chip)).prediction.estimated_share for chip in ("M4", "A19")] == [1, 0]
    assert run_json("ane", path, "--ignore", "ane-model-size")["summary"]["estimated_share"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(("outputs", "device"), [(2048, "cpu"), (16384, "ane")])
def test_a_linear_of_one_row_needs_large_weights_to_be_worth_a_switch(tmp_path, outputs, device):
    model = models.convert(lambda x: mb.linear(x=x, weight=models.noise(outputs, 640)), [((1, 640), "fp16")])
    model.save(path := str(tmp_path / "model.mlpackage"))
    assert [op.device for op in engine.neural_engine(path, chip="M5").prediction.ops] == [device]


@pytest.mark.slow
@pytest.mark.parametrize("body", [lambda s, x: s.layer(x), lambda s, x: x @ s.layer.weight], ids=["linear", "matmul"])
def test_the_share_agrees_with_what_the_plan_says_of_the_weights(body):
    program = export(body, values(1024, 512), layer=torch.nn.Linear(512, 512))
    for weights, leaves in (("int4", True), ("int8", False)):
        (method,) = (
            Lowering({"forward": program}, engine.RulesPartitioner("ios18", weights=weights)).answers("", {}).methods
        )
        assert ("expected to leave the Neural Engine" in method.describe()) == leaves
        assert (method.outlook.estimated_share < 0.5) == leaves


@pytest.mark.parametrize("width", [32, 30])
def test_a_reported_hang_is_told_only_where_the_neural_engine_is_allowed(width):
    """State of the second width takes the Neural Engine out of the compute units."""

    def body(self, x):
        return self.total.add_(self.conv(x)[0, 0, :width]).cos()

    program = export(body, values(1, 1, 18001), conv=torch.nn.Conv1d(1, 1, 12, 6), total=torch.zeros(width))
    partitioner = engine.RulesPartitioner("ios18", compile_specs=specs_for("fp16"), trial=False)
    (method,) = Lowering({"forward": program}, partitioner).answers("", {}).methods
    assert ("long-strided-conv" in method.describe()) == (width == 32)
    assert ("long-strided-conv" in str(answer_for(method.eligibility))) == (width == 32)
