"""Every kernel against coremltools' value inference, torch or a plain formula."""

import re
from pathlib import Path

import pytest
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil import frontend
from coremltools.converters.mil.mil.ops.registry import SSAOpRegistry

from engine.numerics.interpreter.execution import Interpreter
from engine.numerics.interpreter.kernels import KERNELS
from tests.numerics.interpreter import arithmetic_cases, compression_cases, layer_cases, movement_cases  # noqa: F401
from tests.numerics.interpreter.program_cases import PROGRAMS
from tests.numerics.interpreter.support import CASES, Draw, assert_matches, build, spec_of, to_numpy

SEEDS = range(4)


def check(op_type, call):
    constants = {name: to_numpy(value) for name, value in call.arguments.items() if value is not None}
    # With a reference of its own, a case feeds its data at run time, which keeps value inference out of it.
    name, data = next(iter(call.arguments.items()))
    feeds = call.expected is not None and isinstance(data, torch.Tensor) and not op_type.startswith("constexpr_")
    inputs = {name: data.clone()} if feeds else {}
    specs = {name: spec_of(value) for name, value in inputs.items()}
    function = build(lambda **fed: getattr(mb, op_type)(**constants | fed), call.opset, **specs)

    if call.expected is None:
        expected = [output.val for output in function.outputs]
        assert all(value is not None for value in expected), "the op has no value inference"
    else:
        expected = call.expected if isinstance(call.expected, list) else [call.expected]
    interpreter = Interpreter(function)
    for _ in range(2):  # The second run would see an input or a constant that the first had edited.
        for actual, wanted in zip(interpreter.run(inputs), expected, strict=True):
            assert_matches(actual, wanted)


@pytest.mark.parametrize("op_type", sorted(CASES))
def test_kernel(op_type):
    calls = [call for generator in CASES[op_type] for seed in SEEDS for call in generator(op_type, Draw(seed))]
    assert calls
    for call in calls:
        check(op_type, call)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("maker", PROGRAMS)
def test_program(maker, seed):
    function, inputs, expected = maker(Draw(seed))
    ran = set()
    results = Interpreter(function).run(inputs, lambda op, _: ran.add(op.op_type))
    assert PROGRAMS[maker] <= ran
    for actual, wanted in zip(results, expected, strict=True):
        assert_matches(actual, wanted)


def test_every_kernel_has_a_case():
    assert set(KERNELS) == set(CASES).union(*PROGRAMS.values())


def test_every_op_that_the_torch_frontend_emits_has_a_kernel():
    root = Path(frontend.__file__).parent
    sources = [root / "_utils.py", *(root / "torch").glob("*.py"), *(root / "torch" / "ssa_passes").glob("*.py")]
    named = {name for source in sources for name in re.findall(r"\bmb\.(\w+)", source.read_text())}
    emitted = {name for name in named & set(SSAOpRegistry.core_ops) if not name.startswith("random_")}
    assert len(emitted) > 100
    assert emitted - set(KERNELS) == {"const"}
