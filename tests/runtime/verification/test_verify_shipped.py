"""verify on a finished lowering: a file, several methods, another backend, enumerated shapes."""

import copy

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from torch import nn
from torch.export import Dim

import engine
from engine import EngineError, RulesPartitioner
from engine.backend.coreml import specs
from engine.driver.pipeline.lowering import stock_partitioner
from tests.cli.support import run, run_json
from tests.models import export, values


def stock(programs, **options):
    return to_edge_transform_and_lower(programs, partitioner=[stock_partitioner(RulesPartitioner("ios18", **options))])


@pytest.mark.slow
def test_a_file_is_checked_against_the_model(tmp_path):
    program = export(lambda s, x: (x * 2).sin(), values(4))
    edge = stock(program)
    assert (
        engine.verify(program, lowered=edge).passed and engine.verify(program, lowered=edge.exported_program()).passed
    )
    pte, path = edge.to_executorch(), tmp_path / "m.pte"
    path.write_bytes(pte.buffer)
    assert all(engine.verify(program, lowered=form).passed for form in (pte, pte.buffer, path, str(path)))
    assert engine.verify(export(lambda s, x: (x * 2.2).sin(), values(4)), lowered=path).status == "failed"
    for model, lowered, words in [
        (export(lambda s, x: x.sin(), values(5)), path, "another model"),
        ({"decode": program}, path, "no method 'decode'"),
        (program, tmp_path / "gone.pte", "no such file"),
        (program, pte.buffer[:200], "not a readable .pte"),
        (program, program, "has not been lowered"),
        (program, 3, "not a int"),
    ]:
        with pytest.raises(EngineError, match=words):
            engine.verify(model, lowered=lowered)
    with pytest.raises(EngineError, match="stock decides how to lower"):
        engine.verify(program, lowered=path, stock=True)


@pytest.mark.slow
def test_a_files_own_instructions_are_followed():
    def body(s, x, out):
        out.add_(x.sum())
        s.total.add_(x.mean(0))
        rows = torch.cond(x.sum() > 0, lambda x: x.cos(), lambda x: x.sin(), (x,))
        return rows.reshape(x.shape[0] * 2, 2).split(1, 1)[1], *(x * s.total).max(1), x.long()

    program = export(body, values(3, 4), values(2), dynamic=({0: Dim("n", min=2, max=9)}, {}), total=torch.zeros(4))
    report = engine.verify(program, lowered=to_edge(program).to_executorch().buffer)
    assert report.passed and {output.kind for output in report.outputs} == {"output", "input", "buffer"}, str(report)


def test_an_initial_value_that_the_file_dropped_is_named():
    program = export(lambda s, x: s.total.add_(x) * 2, values(4), total=torch.ones(4))
    assert engine.verify(program, lowered=to_edge(program).to_executorch()).culprit.cause == "initial state"


@pytest.mark.slow
def test_methods_share_only_what_the_file_shares():
    def step(s, rows, positions):
        s.cache[positions] = rows.tanh()
        return s.cache.sum(0)

    programs = {
        name: export(step, values(length, 4), torch.arange(length), cache=torch.zeros(16, 4))
        for name, length in (("prefill", 3), ("decode", 1))
    }
    culprit = engine.verify(programs, stock=True, rules="ios18").culprit
    assert culprit.cause == "state between methods" and "own Core ML state" in culprit.detail
    edge = stock(programs, take_over_mutable_buffer=False)
    assert "does not share" in engine.verify(programs, lowered=copy.deepcopy(edge).to_executorch()).culprit.detail
    sharing = ExecutorchBackendConfig(memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True))
    report = engine.verify(programs, lowered=edge.to_executorch(sharing).buffer)
    assert report.passed and "decode: call 3" in {output.call for output in report.outputs}, str(report)


@pytest.mark.slow
def test_xnnpack_delegates_run_on_the_real_runtime():
    def model(scale):
        torch.manual_seed(0)
        layer = nn.Linear(4, 3)
        layer.bias.data *= scale
        dynamic = ({0: Dim("n", min=2, max=6)},)
        return export(
            lambda s, x: (s.layer(y := x.sinh()), y.relu().cosh()), values(3, 4), dynamic=dynamic, layer=layer
        )

    ours = RulesPartitioner("ios18", skip_ops_for_coreml_delegation=["aten.linear.default"])
    edge = to_edge_transform_and_lower(model(1), partitioner=[ours, XnnpackPartitioner()])
    assert engine.verify(model(1), lowered=edge).passed
    pte = edge.to_executorch()
    assert "XnnpackBackend" in {delegate.id for delegate in pte.executorch_program.execution_plan[0].delegates}
    assert [engine.verify(model(scale), lowered=pte.buffer).status for scale in (1, 2)] == ["passed", "failed"]


def test_enumerated_shapes_are_run_and_no_others():
    program = export(lambda s, x: x.cos(), values(1, 5), dynamic=({1: Dim("n", min=2, max=64)},))
    shapes = specs.enumerated_shapes_spec(program, {"inputs_0": [[1, 4], [1, 16], [1, 64]]})
    edge = stock(program, compile_specs=[*specs.specs_for("fp16"), shapes], lower_full_graph=True)
    report = engine.verify(program, lowered=edge)
    assert report.passed and [output.call for output in report.outputs][:4] == [
        "example",
        "[1, 16]",
        "[1, 64]",
        "seeded 1",
    ]
    assert "takes only" in engine.verify(program, lowered=edge.to_executorch(), samples=[(values(1, 5),)]).faults[0]


def test_the_commands_take_samples_and_a_file(tmp_path):
    source, pte = tmp_path / "m.py", tmp_path / "m.pte"
    source.write_text(
        "import torch\n"
        "def build(): return torch.nn.Softplus(), (torch.ones(4),)\n"
        "def calls(): return [(torch.ones(4),), {'input': -torch.ones(4)}]\n"
        "def wrong(): return [(torch.ones(5),)]\n"
    )
    model, samples = f"{source}:build", ["--samples", f"{source}:calls"]
    written = run_json("lower", model, "-o", pte, "--verify", *samples)["verification"]
    shipped = run_json("verify", model, "--lowered", pte, *samples)
    assert written["outputs"] == shipped["outputs"] and shipped["outputs"][1]["call"] == "sample 2"
    assert "has shape [5]" in run("check", model, "--samples", f"{source}:wrong", status=2).stderr
    assert "file.py:function" in run("verify", model, "--samples", "calls", status=2).stderr
    assert "--fix decides how" in run("verify", model, "--lowered", pte, "--fix", status=2).stderr


def test_a_range_is_enforced_and_its_empty_default_is_noted():
    program = export(lambda s, x: x.cos(), values(4), dynamic=({0: Dim("n", max=8)},))
    edge = stock(program)
    # Torch's releases differ in where such a range starts.
    starts_empty = next(iter(edge.exported_program().range_constraints.values())).lower == 0
    assert ("is empty" in str(engine.verify(program, lowered=edge))) == starts_empty
    with pytest.raises(EngineError, match=r"samples\[0\].*a size of 9"):
        engine.verify(program, lowered=edge, samples=[(values(9),)])


@pytest.mark.slow
def test_it_checks_the_lowering_of_a_bare_partitioner():
    program = export(lambda s, x: (s.b - x @ s.w).asinh().cos(), values(1, 2, 2, 3), w=values(3, 4), b=values(4))
    bare = to_edge_transform_and_lower(program, partitioner=[RulesPartitioner("ios18")])
    assert engine.verify(program, rules="ios18").to_dict() == engine.verify(program, lowered=bare).to_dict()


@pytest.mark.slow
def test_a_widened_model_is_compared_with_float32_eager():
    def model(gain):
        def body(s, x):
            s.last.copy_(x)
            return (x * gain + s.offset) - s.offset

        offset = torch.full([64], 100.5).bfloat16()
        return export(body, values(64).bfloat16() * 4, offset=offset, last=torch.zeros(64).bfloat16())

    edge = to_edge_transform_and_lower(model(1), partitioner=[RulesPartitioner("ios18", fix=True)])
    for lowered in (copy.deepcopy(edge), engine.to_executorch(edge)):
        report = engine.verify(model(1), lowered=lowered)
        assert report.passed and "eager ran in float32" in str(report), str(report)
        assert engine.verify(model(1.1), lowered=lowered).status == "failed"
