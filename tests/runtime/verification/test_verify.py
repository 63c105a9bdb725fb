import pytest
import torch
from executorch.exir import EdgeCompileConfig, to_edge
from torch.export import Dim

import engine
from engine.numerics.tolerance import Tolerance
from engine.runtime.verification.verifier import verify_lowered
from tests.models import Model, export, values


def test_a_wrong_converter_is_named_with_the_models_line():
    class Inverse(torch.nn.Module):
        def forward(self, x):
            y = x.abs() * 1e-4
            return y.reciprocal() + 1

    program = torch.export.export(Inverse(), (values(4),))
    report = engine.verify(program, stock=True, precision="fp32")
    assert (report.status, report.culprit.cause, report.culprit.op) == (
        "failed",
        "converter",
        "aten.reciprocal.default",
    )
    assert report.culprit.code == "return y.reciprocal() + 1"
    assert engine.verify(program, precision="fp32").passed


@pytest.mark.parametrize(
    ("body", "example", "name", "op"),
    [
        (lambda s, x: (s.b - x @ s.w).sin(), values(1, 2, 2, 3), "common::fuse_matmul_weight_bias", "aten.sub.Tensor"),
        (lambda s, x: (x * 3) % 1, values(6), "common::noop_elimination", "aten.remainder.Scalar"),
        (
            lambda s, x: x.index_select(0, s.i) + 1,
            torch.tensor([70000, 5]),
            "common::add_int16_cast",
            "aten.index_select.default",
        ),
    ],
)
def test_a_wrong_pass_is_named(body, example, name, op):
    program = export(body, example, w=values(3, 4), b=values(4), i=torch.tensor([1, 0]))
    culprit = engine.verify(program, stock=True, rules="ios18").culprit
    assert (culprit.cause, culprit.pass_name, culprit.op) == ("pass", name, op)
    assert engine.verify(program, rules="ios18").passed


def test_float16_overflow_names_the_op():
    model, inputs = Model(lambda s, x: (x + 1).exp().sqrt()), (torch.tensor([1.0, 14.0]),)
    culprit = engine.verify(model, inputs, rules="ios18", ignore=["float16-range"]).culprit
    assert (culprit.cause, culprit.op) == ("float16 range", "aten.exp.default")
    assert engine.verify(model, inputs, rules="ios18", precision="fp32").passed


def test_state_is_called_several_times_and_its_initial_value_is_blamed():
    def accumulate(initial):
        return export(lambda s, x: s.total.add_(x) * 2, values(4), total=torch.full((4,), initial))

    program = accumulate(0.0)
    calls = [output.call for output in engine.verify(program).outputs if output.kind == "output"]
    assert calls == ["example", "call 2", "call 3", "seeded 1", "seeded 2"]
    assert not program.state_dict["total"].any()
    assert engine.verify(accumulate(5.0), ignore=["state-initial-value"]).culprit.cause == "initial state"


def test_dynamic_models_are_run_at_several_sizes():
    report = engine.verify(export(lambda s, x: x.cos(), values(4, 3), dynamic=({0: Dim("n", min=2, max=7)},)))
    assert [output.call for output in report.outputs] == ["example", "[2, 3]", "[7, 3]", "seeded 1", "seeded 2"]


def test_a_larger_size_makes_no_ties_of_its_own():
    program = export(lambda s, x: x.topk(3, 0)[1], values(10, 5), dynamic=({0: Dim("n", min=3, max=40)},))
    assert engine.verify(program, precision="fp32").passed


@pytest.mark.parametrize(
    ("body", "words"), [(lambda s, x: (y := x * 2, y.clone()), "twice"), (lambda s, x: (x * 8).to(torch.int8), "int8")]
)
def test_known_runtime_faults_at_an_edge_are_flagged(body, words):
    report = engine.verify(export(body, torch.arange(4.0)), stock=True, rules="ios18")
    assert report.status == "failed" and words in report.faults[0]


def test_an_op_the_interpreter_lacks_is_never_passed():
    report = engine.verify(export(lambda s, x: x + torch.randn_like(x) * 1e-9, values(4)))
    assert (report.status, report.passed) == ("not checked", False) and "random_normal" in report.not_checked[0]


@pytest.mark.slow
def test_a_portable_kernel_that_lacks_the_dtype_is_found():
    def sines(dtype):
        program = export(lambda s, x: (x.flip(0), x.sin()), values(4).to(dtype))
        config = EdgeCompileConfig(_check_ir_validity=False)
        return verify_lowered(program, to_edge(program, compile_config=config).exported_program(), Tolerance("fp32"))

    assert sines(torch.float32).passed
    assert any("aten.sin.default on complex64" in fault for fault in sines(torch.complex64).faults)


@pytest.mark.parametrize(
    ("got", "want", "tolerance", "passes"),
    [
        ([1.01], [1.0], Tolerance("fp16"), True),
        ([1.01], [1.0], Tolerance("fp32"), False),
        ([1.01], [1.0], Tolerance("fp32", atol=0.02), True),
        ([1.01], [1.0], Tolerance("fp16", rtol=0.001), False),
        ([2**60 + 1], [2**60], Tolerance("fp16", atol=9.0), False),
        ([torch.nan, torch.inf], [torch.nan, torch.inf], Tolerance("fp32"), True),
        ([torch.nan], [1.0], Tolerance("fp16", atol=9.0), False),
        ([-1.0, 2.0, 3.0, -1e4], [1.0, 2.0, 3.0, -1e4], Tolerance("fp16"), False),
        ([-1.0, -1e4, -1e4, -1e4], [1.0, -1e4, -1e4, -1e4], Tolerance("fp16"), False),
        ([-151.0, -150.0, -149.0, -148.0], [-152.0, -150.0, -149.0, -148.0], Tolerance("fp16"), False),
        ([[1.0]], [1.0], Tolerance("fp16"), False),
    ],
)
def test_tolerances(got, want, tolerance, passes):
    assert tolerance.compare(torch.tensor(got), torch.tensor(want)).passed is passes
