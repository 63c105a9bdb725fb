"""What the interpreter adds around the kernels: rounding, checks, state and the lifetime of values."""

import math
import weakref

import coremltools as ct
import numpy as np
import pytest
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.frontend.milproto.load import load
from coremltools.converters.mil.mil import Program, get_new_symbol, types

from engine.numerics.interpreter.execution import Interpreter, InvalidProgram, NotChecked
from engine.numerics.interpreter.kernels import control_flow
from tests.numerics.interpreter.support import assert_matches, build, run, spec


def test_fp16_overflows_between_ops():
    (result,) = run(lambda x: mb.sqrt(x=mb.square(x=x)), x=torch.tensor([2.0, 300.0]).half())
    assert result.dtype == torch.float32
    assert result.tolist() == [2.0, math.inf]


def test_inputs_are_rounded_to_their_declared_type():
    function = build(lambda x: mb.cast(x=x, dtype="fp32"), x=spec(1, dtype=types.fp16))
    assert Interpreter(function).run({"x": torch.tensor([2049.0])})[0].item() == 2048


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [("int16", [-25536, -1]), ("uint16", [40000, 65535]), ("int8", [64, -1]), ("uint8", [64, 255])],
)
def test_integers_wrap(dtype, expected):
    (result,) = run(lambda x: mb.cast(x=x, dtype=dtype), x=torch.tensor([40000, -1], dtype=torch.int32))
    assert result.dtype == torch.int64
    assert result.tolist() == expected


def test_int32_arithmetic_wraps():
    assert run(lambda x: mb.add(x=x, y=1), x=torch.tensor([2**31 - 1], dtype=torch.int32))[0].item() == -(2**31)


def test_folded_values_are_not_trusted():
    function = build(lambda: mb.add(x=mb.relu(x=np.float32([1, 2])), y=1.0))
    function.outputs[0].op.x.val[:] = 99
    assert Interpreter(function).run({})[0].tolist() == [2, 3]


def test_a_result_must_have_its_declared_shape():
    function = build(lambda x: mb.relu(x=x), x=spec(2, 3))
    function.outputs[0]._sym_type = types.tensor(types.fp32, (3, 2))
    with pytest.raises(InvalidProgram, match="declared") as raised:
        Interpreter(function).run({"x": torch.ones(2, 3)})
    assert raised.value.op is function.outputs[0].op


def test_symbolic_sizes_are_settled_on_each_run():
    function = build(lambda x, y: mb.add(x=x, y=y), x=spec(get_new_symbol()), y=spec(get_new_symbol()))
    interpreter = Interpreter(function)
    for size in (2, 5):
        assert interpreter.run({"x": torch.ones(size), "y": torch.ones(size)})[0].tolist() == [2] * size
    with pytest.raises(InvalidProgram, match="add"):
        interpreter.run({"x": torch.ones(2), "y": torch.ones(3)})


@pytest.mark.parametrize("inputs", [{}, {"x": torch.ones(3)}])
def test_wrong_inputs_are_not_blamed_on_the_program(inputs):
    with pytest.raises(ValueError, match="input 'x'"):
        Interpreter(build(lambda x: mb.relu(x=x), x=spec(2))).run(inputs)


@pytest.mark.parametrize(("opset", "index"), [(ct.target.iOS16, 3), (ct.target.iOS16, -4), (ct.target.iOS17, -1)])
@pytest.mark.parametrize(
    "body",
    [lambda x, i: mb.gather(x=x, indices=i), lambda x, i: mb.scatter(data=x, indices=i, updates=[1.0])],
    ids=["gather", "scatter"],
)
def test_indices_out_of_range_are_invalid(body, opset, index):
    with pytest.raises(InvalidProgram, match=f"index {index} is outside"):
        run(body, opset, x=torch.ones(3), i=torch.tensor([index], dtype=torch.int32))


@pytest.mark.parametrize(
    ("op_type", "body"),
    [
        ("random_normal", lambda x: mb.random_normal(shape=mb.shape(x=x))),
        (
            "upsample_bilinear",
            lambda x: mb.upsample_bilinear(x=x, align_corners=True, half_pixel_centers=True),
        ),
    ],
)
def test_a_missing_kernel_or_mode_is_not_checked(op_type, body):
    with pytest.raises(NotChecked) as raised:
        run(body, x=torch.ones(1, 2, 2))
    assert raised.value.op_type == op_type


def test_an_endless_loop_is_not_checked(monkeypatch):
    monkeypatch.setattr(control_flow, "MAX_ITERATIONS", 10)

    def body(x):
        return mb.while_loop(_cond=lambda x: mb.equal(x=x, y=x), _body=lambda x: (mb.abs(x=x),), loop_vars=(x,))

    with pytest.raises(NotChecked, match="still running"):
        run(body, x=torch.ones(1))


def accumulator():
    def body(x, total):
        updated = mb.coreml_update_state(state=total, value=mb.add(x=mb.read_state(input=total), y=x))
        return mb.mul(x=updated, y=np.float16(2))

    return build(body, x=spec(2, dtype=types.fp16), total=mb.StateTensorSpec((2,), dtype=types.fp16))


def read_back(source):
    model = ct.convert(source, minimum_deployment_target=ct.target.iOS18, skip_model_load=True)
    saved = model.get_spec()
    return load(saved, saved.specificationVersion, model.weights_dir).functions["main"]


@pytest.mark.parametrize("saved", [False, True])
def test_state_persists_across_runs(saved):
    function = accumulator()
    if saved:
        program = Program()
        program.add_function("main", function)
        function = read_back(program)
    interpreter = Interpreter(function)
    assert interpreter.state["total"].tolist() == [0, 0]
    results = [interpreter.run({"x": torch.tensor([1.0, 2.0])})[0].tolist() for _ in range(2)]
    assert results == [[2, 4], [4, 8]]
    assert interpreter.state["total"].tolist() == [2, 4]
    assert Interpreter(function).state["total"].tolist() == [0, 0]


def test_a_saved_loop_runs():
    @mb.program(input_specs=[spec(1)], opset_version=ct.target.iOS18)
    def doubling(x):
        return mb.while_loop(_cond=lambda x: mb.less(x=x, y=20.0), _body=lambda x: (mb.add(x=x, y=x),), loop_vars=(x,))

    assert_matches(Interpreter(read_back(doubling)).run({"x": torch.tensor([3.0])})[0], [24])


def test_values_are_freed_after_their_last_use():
    def body(x):
        early = mb.exp(x=x, name="early")
        return mb.add(x=early, y=mb.abs(x=mb.cos(x=mb.sin(x=early, name="a"), name="b"), name="c"), name="sum")

    seen, alive = {}, []

    def observe(op, results):
        seen[op.name] = weakref.ref(results[0])
        alive.append({name for name, reference in seen.items() if reference() is not None})

    Interpreter(build(body, x=spec(4))).run({"x": torch.ones(4)}, observe)
    assert alive[2:] == [{"early", "a", "b"}, {"early", "b", "c"}, {"early", "c", "sum"}]


def test_weights_are_expanded_once_and_safe_from_the_caller():
    function = build(lambda: mb.constexpr_blockwise_shift_scale(data=np.int8([1, 2]), scale=np.float32([0.5])))
    interpreter, seen = Interpreter(function), []
    for _ in range(2):
        (result,) = interpreter.run({}, lambda op, results: seen.extend(results))
        assert result.tolist() == [0.5, 1]
        result.zero_()
    first, second = seen
    assert first is second
