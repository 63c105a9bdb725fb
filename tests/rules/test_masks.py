"""Finite masks beyond float16's range. Most models are lowered on a call that masks no whole row, and judged on one
that does."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

from engine import interpret, to_executorch
from engine.graph.facts.constant_search import ConstantSearch
from tests.models import export, lower, values

MIN = torch.finfo(torch.float32).min
FUTURE = torch.ones(4, 4).triu(1).bool()
X = values(3, 2, 4, 4)
SOME = torch.tensor([False, False, False, True]).expand(3, 1, 1, 4).clone()
# No padding, left padding, and nothing but padding.
ALL = torch.tensor([[False] * 4, [True, True, False, False], [True] * 4]).view(3, 1, 1, 4)
attention = functional.scaled_dot_product_attention

SOFTMAXES = {
    "masked_fill": lambda x, m: x.masked_fill(m, -1e9).softmax(-1),
    "0-d buffer": lambda x, m: torch.where(m, torch.tensor(-1e5), x).softmax(-1),
    "low scores": lambda x, m: (x - 20 + m * -1e9).softmax(-1),
    "scores survive": lambda x, m: (x + m * -1e5).softmax(-1),
    "softmin": lambda x, m: functional.softmin(x.masked_fill(m, 1e9), -1),
    "filled and added": lambda x, m: (x.masked_fill(FUTURE, -1e9) + m * -1e9).softmax(-1),
    "with finfo.min": lambda x, m: (x.masked_fill(FUTURE, MIN) + m * -1e9).softmax(-1),
    "with -inf": lambda x, m: (x + m * -1e9).masked_fill(FUTURE, -torch.inf).softmax(-1),
    "scaled and viewed": lambda x, m: ((x + m * -1e9) / 8).view(6, 4, 4).softmax(-1),
    "attention": lambda x, m: attention(x, x, x, m * -1e9),
    "grouped": lambda x, m: attention(x.repeat(1, 2, 1, 1), x, x, m * -1e9, scale=0.3, enable_gqa=True),
    "hidden rows": lambda x, m: attention(x, x, x, (FUTURE * -1e9).masked_fill(m, -torch.inf)),
}
OTHERS = {
    "pooled": lambda x, m: x.masked_fill(m, -1e9).amax(-1) * (~m).any(-1),
    "nearest": lambda x, m: (x + m * 1e9).amin(-1),
    "entropy": lambda x, m: ((p := x.masked_fill(m, -1e8).log_softmax(-1)).exp() * p).sum(-1),
    "by hand": lambda x, m: ((y := x + m * -1e9) - y.amax(-1, keepdim=True)).exp(),
    "returned": lambda x, m: x.masked_fill(m, -1e9) + x,
    "compared": lambda x, m: (x.masked_fill(m, -1e9).transpose(2, 3) == -1e9).float(),
    "padded": lambda x, m: functional.pad(x[..., :1], (1, 0), value=-1e9).softmax(-2),
    "moved": lambda x, m: x.masked_fill(m, -1e9).transpose(2, 3).softmax(-2),
}


def lowered_right(bodies, example, other, **options):
    lowered = lower(export(lambda s, *given: [body(*given) for body in bodies.values()], *example, **options))
    assert (lowered.on_cpu, lowered.findings("warn")) == ([], [])
    results = interpret(to_executorch(lowered.edge).buffer)("forward", *other)
    for (name, body), got in zip(bodies.items(), results, strict=True):
        torch.testing.assert_close(
            got, body(*other), atol=0.02, rtol=1e-3, msg=lambda text, name=name: f"{name}: {text}"
        )
    return lowered


@pytest.mark.slow
def test_a_softmax_of_a_masked_row_is_right_in_float16():
    lowered = lowered_right(SOFTMAXES, (X, SOME), (X, ALL))
    assert not {"softmax", "matmul"} & set(lowered.float32_ops())


@pytest.mark.slow
def test_a_mask_wins_a_row_whose_other_scores_are_infinite():
    bodies = {"filled": SOFTMAXES["masked_fill"], "added": lambda x, m: (x + m * -1e9).softmax(-1)}
    lowered_right(bodies, (X, SOME), (X.masked_fill(~SOME, -torch.inf), SOME))


@pytest.mark.slow
def test_other_uses_of_a_mask_are_right():
    lowered_right(OTHERS, (X, SOME), (X, ALL))


@pytest.mark.slow
def test_dynamic_sizes():
    bodies = {name: SOFTMAXES[name] for name in ("masked_fill", "attention")}
    length = Dim("length", min=2, max=16)
    x, dynamic = values(3, 2, 4, 4), ({0: length}, {0: length})
    lowered_right(bodies, (x, SOME), (x[1:], ALL[1:]), dynamic=dynamic)


@pytest.mark.slow
def test_masks_that_are_inputs():
    bodies = {
        "attention": lambda x, padding, extreme, causal: attention(x, x, x, extreme),
        "added": lambda x, padding, extreme, causal: (x + causal + padding).softmax(-1),
    }
    causal = torch.where(FUTURE, -torch.inf, 0)
    lowered = lowered_right(bodies, (X, SOME * -1e9, SOME * MIN, causal), (X, ALL * -1e9, ALL * MIN, causal))
    assert not {"softmax", "matmul"} & set(lowered.float32_ops())


def test_large_numbers_that_are_no_masks_are_left_alone():
    def body(s, x, bias):
        return (x.clamp(-1e9, 1e9) + bias).softmax(-1), x * 1e-3 * 1e5 + x, (x.masked_fill(FUTURE, -1e9) + x).sigmoid()

    lowered = lower(export(body, X, X.clone()))
    assert not {rule for verdict in ("repair", "float32") for rule in lowered.rules(verdict) if "mask" in rule}


@pytest.mark.slow
def test_a_mask_of_infinities_spreads_no_nan_through_an_op_that_became_a_product():
    def body(s, x):
        return functional.adaptive_avg_pool2d(x, (2, 3)), functional.interpolate(x, (7, 9), mode="bicubic")

    x = values(1, 1, 8, 10)
    lowered = lower(export(body, x, dynamic=({3: Dim.AUTO},)), precision="fp32", fix=True)
    x[0, 0, 0, 0] = -torch.inf
    assert not lowered.on_cpu
    for got, want in zip(interpret(to_executorch(lowered.edge).buffer)("forward", x), body(None, x), strict=True):
        torch.testing.assert_close(got[..., -1], want[..., -1], atol=1e-4, rtol=0)


HIDDEN_ROW = torch.tensor([0.0, 1.0, 0.0, 0.0]).view(4, 1).repeat(1, 4)
LARGE = X * 40
LOWEST = {
    "stored": lambda x, m: (x + HIDDEN_ROW * MIN).softmax(-1),
    "filled": lambda x, m: (x + torch.zeros(1).masked_fill(m, MIN)).softmax(-1),
    "multiplied": lambda x, m: (m.float() * MIN + x).softmax(-1),
    "with a bias": lambda x, m: (x + (X[0] * 30 + m * MIN)).softmax(-1),
    "after a stored causal mask": lambda x, m: (x + FUTURE * MIN + (m & ~FUTURE) * MIN).softmax(-1),
    "masked twice": lambda x, m: (x.masked_fill(~FUTURE.T, MIN) + (m & FUTURE) * MIN).softmax(-1),
    "with -inf": lambda x, m: (x.masked_fill(FUTURE, -torch.inf) + m * MIN).softmax(-1),
    "along columns": lambda x, m: (x + FUTURE[:1] * MIN).softmax(-2),
    "by hand": lambda x, m: ((y := x + m * MIN) - y.amax(-1, keepdim=True)).exp(),
    "in float64": lambda x, m: (x.double() + m * MIN).softmax(-1).float(),
    "in a product": lambda x, m: torch.baddbmm((m * MIN)[:, 0], x[:, 0], X[:, 0]).softmax(-1),
    "attention": lambda x, m: attention(x, X, X, m * MIN),
    "stored attention": lambda x, m: attention(x, X, X, HIDDEN_ROW * MIN),
}


@pytest.mark.slow
@pytest.mark.parametrize("example", [SOME, ALL], ids=["unseen", "in the example"])
def test_a_row_that_the_lowest_float_masks_stays_uniform_and_in_float16(example):
    lowered = lowered_right(LOWEST, (LARGE, example), (-LARGE.abs(), ALL))
    assert not {"softmax", "matmul"} & set(lowered.float32_ops())


@pytest.mark.slow
@pytest.mark.parametrize("skipped", ["aten.mul.Tensor", "aten.sub.Tensor", None])
def test_such_a_row_stays_uniform_where_an_op_computes_in_float32(skipped):
    """A skipped op runs on the CPU. Otherwise the positive mask counts as a peak, and keeps the sum in float32."""

    def body(s, x, m):
        return (x - m * -MIN).softmax(-1)

    lowered = lower(export(body, LARGE, ALL), skip_ops_for_coreml_delegation=[skipped] if skipped else None)
    assert "sub" in lowered.float32_ops() + lowered.on_cpu or lowered.on_cpu == ["mul"]
    (got,) = interpret(to_executorch(lowered.edge).buffer)("forward", -LARGE.abs(), ALL)
    torch.testing.assert_close(got, body(None, -LARGE.abs(), ALL), atol=0.02, rtol=0)


@pytest.mark.slow
def test_a_mask_that_the_cpu_makes_keeps_its_rows():
    def body(s, x, m):
        mask = torch.zeros(4, 4).masked_fill(m, MIN).flip(0)
        causal = torch.where(FUTURE, -torch.inf, mask).flip(0)
        masked = [x + causal, torch.where(FUTURE, mask, x + mask), torch.cat([mask, mask], -1), ~FUTURE * mask + x]
        return [*(scores.softmax(-1) for scores in masked), attention(x, X, X, causal), (mask == MIN) * x]

    lowered = lower(export(body, LARGE, SOME), skip_ops_for_coreml_delegation=["aten.flip.default"])
    for got, want in zip(
        interpret(to_executorch(lowered.edge).buffer)("forward", X, ALL), body(None, X, ALL), strict=True
    ):
        torch.testing.assert_close(got, want, atol=0.02, rtol=0)


@pytest.mark.slow
def test_a_clamped_mask_stays_in_core_ml_if_its_reader_on_the_cpu_can_do_with_it():
    def body(s, x, m):
        mask = m * MIN
        return (x + mask).softmax(-1), mask.sigmoid()

    assert lower(export(body, X, ALL), skip_ops_for_coreml_delegation=["aten.sigmoid.default"]).on_cpu == ["sigmoid"]


def test_a_padded_row_with_large_scores_is_uniform():
    lowered_right({"filled": LOWEST["filled"]}, (LARGE, SOME), (-LARGE.abs(), ALL))


def test_the_scores_survive_a_mask_of_float16s_lowest_number():
    lowered = lower(export(lambda s, x: (x + HIDDEN_ROW * -65504).softmax(-1), X))
    (got,) = interpret(to_executorch(lowered.edge).buffer)("forward", X)
    torch.testing.assert_close(got, X.softmax(-1), atol=0.02, rtol=0)


def test_the_search_for_a_mask_visits_each_value_of_a_residual_stream_once(monkeypatch):
    def body(s, x):
        for _ in range(20):
            x = x + x.sin()
        return x.softmax(-1)

    visits, real = [], ConstantSearch._starts_at
    monkeypatch.setattr(ConstantSearch, "_starts_at", lambda *given: visits.append(given) or real(*given))
    lower(export(body, X), right=False)
    assert len(visits) == len(set(visits)) > 20
