"""The programs that `engine test` leaves out, since they would show a fault of the test and not of the rule."""

import random

import pytest
import torch

from engine import limits
from engine.authoring.fuzz import builder
from engine.authoring.fuzz.arguments import ArgumentSource
from engine.authoring.fuzz.oracle import Invalid, _require_declared_shapes
from engine.authoring.fuzz.patterns import is_in_exported_graphs
from engine.authoring.fuzz.programs import Ref, Setting, SmallProgram, Step
from engine.authoring.fuzz.search import _has_too_many_scores
from engine.authoring.fuzz.variations import Variations
from engine.authoring.tester import Generation, RuleTester
from engine.graph import ops
from engine.graph.evaluation.preconditions import PRECONDITIONS, is_safe_to_call
from engine.language.rules.loader import bundled_group, read_rules
from engine.numerics.notation import Input

SETTING = Setting(18, "fp32")


def program_of(shape, dynamic=None, **steps):
    """Its input is x, and it returns its last step."""
    inputs = {"x": Input(torch.ones(shape), "input", dynamic or {})}
    return SmallProgram(SETTING, inputs, steps, (Ref(list(steps)[-1]),))


def test_a_generated_call_that_would_fill_the_memory_is_not_made():
    long = torch.zeros(70_000)
    assert builder._call(torch.ops.aten.add.Tensor, (long, long), {}).shape == (70_000,)
    with pytest.raises(ValueError, match="too large"):
        builder._call(torch.ops.aten.add.Tensor, (long, long[:, None]), {})


def test_a_convolution_is_not_made_if_its_windows_would_fill_the_memory():
    wide, conv = torch.zeros(1, 70_000, 1), torch.ops.aten.conv1d.default
    assert builder._call(conv, (wide, wide), {"padding": [2]}).shape == (1, 1, 5)
    with pytest.raises(ValueError, match="too large"):
        builder._call(conv, (wide, wide), {"padding": [200]})


def test_a_resize_is_not_called_with_a_scale_that_contradicts_its_size():
    arguments = {"self": torch.zeros(1, 1, 7, 9), "output_size": [3, 4], "scales_w": None}
    op = "aten._upsample_bilinear2d_aa.default"
    assert is_safe_to_call(op, arguments | {"scales_h": 0.5})
    assert not is_safe_to_call(op, arguments | {"scales_h": 1e-12})  # torch's kernel crashes the process.


@pytest.mark.parametrize(("most_elements", "is_drawn"), [(900, True), (899, False)])
def test_the_square_of_an_axis_is_an_operand_only_within_the_limit(monkeypatch, most_elements, is_drawn):
    monkeypatch.setattr(limits, "EXAMPLE_ELEMENTS", most_elements)
    op = "aten.scaled_dot_product_attention.default"
    program = program_of([1, 30, 2], attended=Step(op, dict.fromkeys(["query", "key", "value"], Ref("x"))))
    variations = Variations(ArgumentSource(random.Random(0), []), [SETTING], [op], [])
    shapes = {given.tensor.shape for _ in range(300) for given in variations._argument(program).inputs.values()}
    assert ((1, 30, 30) in shapes) == is_drawn


@pytest.mark.parametrize(("length", "is_too_long"), [(2500, False), (70_000, True)])
def test_the_scores_of_attention_on_mil_must_fit_the_memory(length, is_too_long):
    attention = Step("mil.scaled_dot_product_attention", dict.fromkeys(["query", "key", "value"], Ref("x")))
    assert _has_too_many_scores(program_of([1, length, 4], attended=attention)) == is_too_long


def test_a_product_has_few_factors_for_each_element_of_its_result():
    rules = read_rules("ios18")
    tester, rule = RuleTester(rules, Generation()), rules.rules["merged-axes"]
    search = tester.search(rule, tester.coverage(rule))

    def products_along(dim):
        return program_of([65, 64], product=Step("aten.prod.dim_int", {"self": Ref("x"), "dim": dim}))

    assert search._valid_values(products_along(1))["product"].shape == (65,)
    with pytest.raises(Invalid):
        search._valid_values(products_along(0))


@pytest.mark.parametrize(("rows", "is_valid"), [(2, False), (4, True)])
def test_no_step_may_take_a_dynamic_size_for_a_fixed_one(rows, is_valid):
    # Every third row of two is one row, which torch takes for a fixed size. The sum hides that from the output.
    program = program_of(
        [rows, 2, 2],
        {0: (rows, 2 * rows)},
        sliced=Step("aten.slice.Tensor", {"self": Ref("x"), "step": 3}),
        joined=Step("aten.cat.default", {"tensors": [Ref("sliced"), Ref("sliced")], "dim": 1}),
        product=Step("aten.matmul.default", {"self": Ref("joined"), "other": Ref("sliced")}),
        total=Step("aten.sum.default", {"self": Ref("product")}),
    )
    graph = builder.as_graph(program)
    if is_valid:
        _require_declared_shapes(program, graph)
    else:
        with pytest.raises(Invalid):
            _require_declared_shapes(program, graph)


def test_a_norm_with_a_negative_epsilon_is_no_reference():
    arguments = {"input": torch.ones(2, 4, 3), "N": 2, "C": 4, "HxW": 3}
    op = "aten.native_group_norm.default"
    assert is_safe_to_call(op, arguments | {"eps": 0.0}) and not is_safe_to_call(op, arguments | {"eps": -0.5})


def test_a_precondition_holds_only_for_the_ops_of_its_group():
    assert is_safe_to_call("mine.shift.default", {"eps": -1.0, "offsets": [3, 1], "normalization": "none"})


@pytest.mark.parametrize("group", PRECONDITIONS)
def test_each_aten_op_with_a_precondition_exists(group):
    assert all(ops.resolve(name) for name in bundled_group(group) if name.startswith("aten."))


def test_an_op_that_returns_nothing_is_no_output():
    assertion = Step("aten._assert_async.default", {"self": Ref("x")})
    with pytest.raises(ValueError, match="returns nothing"):
        builder.as_graph(program_of([1], asserted=assertion))


def test_the_copies_of_views_are_left_out_and_other_copies_are_not():
    assert not is_in_exported_graphs("aten.view_copy.default")
    for name in ("index_copy", "_to_copy", "lift_fresh_copy", "slice_scatter"):
        assert is_in_exported_graphs(f"aten.{name}.default")
