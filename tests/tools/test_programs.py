"""The sweeps' generator drops a step that does not fit, which must not hide a mistake in the step."""

import itertools
import random

import pytest
import torch

from engine.authoring.examples.builder import compile_call
from engine.authoring.fuzz.programs import Setting
from engine.language.expressions.parser import Source
from engine.numerics.notation import Input
from engine.torch_internals import tree_leaves
from tests.models import values
from tools.programs import GrowingProgram, as_model, chain_for, random_program
from tools.step_templates import ANY_STEP, CHAINS, STAGES

SETTING = Setting(18, "fp32")


def fits(template, seed):
    x = values(*[2, 2, 4, 4][seed % 2 :]).abs() + 0.5
    growing = GrowingProgram(random.Random(seed), SETTING, Input(x, "input", {}))
    if "bitwise" in template:
        growing.extend("aten.gt(X, 0)", growing.results[0])
    return growing.extend(template, growing.results[-1])


def test_every_step_fits_some_program():
    templates = itertools.chain(ANY_STEP, *STAGES.values())
    assert [template for template in templates if not any(fits(template, seed) for seed in range(12))] == []


def test_every_chain_has_steps():
    assert all(chain_for(name, random.Random(0), SETTING).steps for name in CHAINS)


@pytest.mark.parametrize("seed", range(4))
def test_the_example_that_a_program_prints_computes_the_same(seed):
    program = random_program(seed, SETTING)
    call = compile_call(Source.loose(program.as_example()["call"]), program.inputs)
    got = tree_leaves(call({name: given.tensor for name, given in program.inputs.items()}))
    torch.testing.assert_close(got, as_model(program)(program.inputs["x"].tensor), rtol=0, atol=0)
