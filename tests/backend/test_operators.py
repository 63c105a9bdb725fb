"""An operator has torch's meaning in a `replace` on torch's graph, in a `replace` on MIL, and in a `convert`."""

import dataclasses
import math

import pytest
import torch
from coremltools.converters.mil.mil import Program

from engine.backend.coreml import internals
from engine.backend.coreml.conversion.expressions import Conversion
from engine.backend.coreml.conversion.tensors import MilTensor, call, cast
from engine.backend.coreml.facts import MilValue
from engine.backend.coreml.vocabulary import LANGUAGE
from engine.language.expressions.compiler import compile_expression
from engine.language.expressions.frame import Frame
from engine.language.expressions.parser import Source
from engine.language.expressions.vocabulary import Entry
from engine.language.patterns.matcher import Matched
from tests.backend.decompositions.support import count_of, function_of, replace, run
from tests.graph.decompositions.support import Built

INTEGERS = torch.tensor([7, -7, 7, -7, 6, 1, -1, 9]), torch.tensor([2, 2, -2, -2, -3, 5, 5, 9])
FLOATS = torch.tensor([7.5, -7.5, 7.5, -7.5, 6, 0.25, -1, 9]), torch.tensor([2, 2, -2, -2, -3, 1.5, 0.375, 9])
BOOLS = torch.tensor([True, True, False, False]), torch.tensor([True, False, True, False])
COMPARISONS = ["<", "<=", ">", ">=", "==", "!="]
BINARY = ["+", "-", "*", "/", "//", "%", *COMPARISONS]
POWERS = [
    "self ** 2",
    "abs(self) ** 0.5",
    "2 ** abs(other)",
    "2.0 ** other",
    "(-3) ** abs(other // 1)",
    "self ** abs(other // 1)",
]
WITH_NUMBERS = [
    text for op in BINARY for text in (f"self {op} -3", f"self {op} 2.5", f"-7 {op} other", f"7.5 {op} other")
]
UNARY = ["-self", "abs(self)", "self // 1", "self % 1", "self // 1.0"]
N = "self.shape[0]"
ON_SIZES = [f"self * 0 + ({text})" for op in BINARY[:6] for text in (f"(3 - {N}) {op} 3", f"-21 {op} {N}")]
ON_SIZES += [f"self * 0 + {text}" for text in (f"abs(3 - {N})", f"-{N}", f"{N} ** 2")]
ON_SIZES += [text for op in BINARY[:7] for text in (f"{N} / 3 {op} other", f"self {op} {N}")]

CASES = {
    "integers": ([*(f"self {op} other" for op in BINARY), *WITH_NUMBERS, *POWERS, *UNARY], INTEGERS, []),
    "floats": ([*(f"self {op} other" for op in BINARY), *WITH_NUMBERS, *POWERS, *UNARY], FLOATS, []),
    "mixed": ([f"self {op} other" for op in BINARY], (INTEGERS[0], FLOATS[1]), []),
    "bools": (
        [*(f"(self {op} other) * 2" for op in ["+", "*", *COMPARISONS]), "self + 1", "True + self", "2 * self"],
        BOOLS,
        [],
    ),
    "remainders": (
        ["self % other"],
        (torch.tensor([1e7, -1e7, 3, -3]), torch.tensor([0.3, 0.3, math.inf, math.inf])),
        [],
    ),
    "sizes": (ON_SIZES, INTEGERS, [8]),
}


def compiled(texts, vocabulary):
    vocabulary = dataclasses.replace(vocabulary, names=dict.fromkeys(["self", "other"], Entry("any")))
    return [compile_expression(Source.loose(text), vocabulary, {}) for text in texts]


def divide(aten, x, y):
    """The op that is replaced or converted. It takes any dtypes, and gives floats."""
    return aten.div.Tensor(x, y)


def in_replace_on_torch(texts, tensors, dynamic):
    expressions = compiled(texts, LANGUAGE.replacements("node", []))
    return Built(divide, lambda x, y: [each(Frame(x.builder)) for each in expressions], tensors, dynamic).run()


def in_replace_on_mil(texts, tensors, dynamic):
    function = function_of(lambda x, y: [call("relu", x=cast(x, "float32")) for _ in texts], tensors, dynamic)
    inputs = dict(zip(["self", "other"], function.inputs.values(), strict=True))

    def with_inputs(subject, as_tensor):
        return Matched(subject, {name: as_tensor(MilValue(subject.op.program, var)) for name, var in inputs.items()})

    for output, expression in zip(
        list(function.outputs), compiled(texts, LANGUAGE.replacements("mil", [])), strict=True
    ):
        replace(function, output.op, expression, with_inputs)
    return after_cleanup(function, tensors)


def in_convert(texts, tensors, dynamic):
    fx = Built(divide, lambda x, y: x, tensors, dynamic).builder.call.fx

    def body(*inputs):
        variables = {source: tensor.var for source, tensor in zip(fx.args, inputs, strict=True)}
        steps = [((None, expression),) for expression in compiled(texts, LANGUAGE.conversions("node", []))]
        built = [Conversion(each, internals.environment(18, "fp32"), True).build(fx, variables.get) for each in steps]
        return [call("identity", x=MilTensor(var)) for var in built]

    return after_cleanup(function_of(body, tensors, dynamic), tensors)


def after_cleanup(function, tensors):
    """The pass that removes ops without effect takes a `floor_div` by 1 for one."""
    program = Program()
    program.add_function("main", function)
    internals.run_pass(program, "common::noop_elimination")
    results = run(function, tensors)
    return [results] if torch.is_tensor(results) else results


@pytest.mark.parametrize("place", [in_replace_on_torch, in_replace_on_mil, in_convert])
@pytest.mark.parametrize("case", CASES)
def test_an_operator_means_what_it_does_in_torch(case, place):
    texts, tensors, dynamic = CASES[case]
    wanted = {text: eval(text, {"self": tensors[0], "other": tensors[1]}) for text in texts}
    found = dict(zip(texts, place(texts, tensors, dynamic), strict=True))
    # On MIL, each result is cast to the dtype of the op that it stands for.
    torch.testing.assert_close(found, wanted, check_dtype=place is in_replace_on_torch)


def test_a_power_of_two_avoids_the_op_that_the_runtime_is_reported_to_get_wrong():
    assert count_of("pow", function_of(lambda x: 2**x, FLOATS[:1])) == 0
