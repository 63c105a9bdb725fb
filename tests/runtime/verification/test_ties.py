"""Ties are few: a rare flip passes, and many do not."""

import pytest
import torch
from torch import nn

import engine
from tests.models import export, lower


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def verify(body, *inputs, members=None, **options):
    return engine.verify(export(body, *inputs, **members or {}), rules="ios18", **options)


def crowded(*shape):
    """Values whose differences float16 mostly loses."""
    return 1.3 + torch.rand(shape) * 2e-3


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(lambda s, x: x.argmax(-1), id="indices"),
        pytest.param(lambda s, x: x > 1.301, id="bools"),
        pytest.param(lambda s, x: s.rows[x.argmax(-1)], id="floats"),
    ],
)
def test_a_result_that_rounding_decides_in_bulk_fails(body):
    report = verify(body, crowded(100, 4), members={"rows": torch.randn(4, 8)}, stock=True)
    assert (report.status, report.culprit.cause) == ("failed", "float16 rounding"), str(report)


def test_one_flip_is_a_tie_even_if_it_changes_the_whole_result():
    def body(s, x):
        return x.argmax(-1), x.topk(2).indices, s.rows[x.argmax(-1)]

    x = torch.tensor([[0.1, 1.3, 1.3001, -2.0]])
    report = verify(body, x, members={"rows": torch.randn(4, 80)}, stock=True)
    assert report.passed and all(output.near_ties for output in report.outputs[:3]), str(report)


class Experts(nn.Module):
    """Each token goes to one of four experts. The first token is at a tie between two of them."""

    def __init__(self, choose):
        super().__init__()
        self.choose, self.mix = choose, nn.Linear(32, 32)
        self.register_buffer("gains", torch.randn(4, 32))
        self.register_buffer("total", torch.zeros(32))

    def forward(self, scores, x):
        routed = x * self.choose(self, scores)
        self.total.add_(routed.sum(0))
        return self.mix(routed + self.total).tanh()


def routed_inputs():
    scores = torch.rand(8, 4)
    scores[0] = torch.tensor([0.1, 1.3, 1.3001, 0.99995])
    return scores, torch.randn(8, 32)


ROUTERS = {
    "argmax": lambda s, scores: s.gains[scores.argmax(-1)],
    "topk": lambda s, scores: s.gains[scores.topk(1).indices].sum(1),
    "max": lambda s, scores: s.gains[scores.T.max(0).indices],
    "gt": lambda s, scores: (scores > 1.30005).float() @ s.gains,
    "floor": lambda s, scores: scores.floor() @ s.gains,
}


@pytest.mark.parametrize("op", ROUTERS)
def test_a_rare_flip_inside_is_told_with_its_node_and_fails_no_later_call(op):
    tied, plain = routed_inputs(), (torch.rand(8, 4), torch.randn(8, 32))
    program = torch.export.export(Experts(ROUTERS[op]), tied)
    report = engine.verify(program, rules="ios18", stock=True, samples=[tied, plain])
    assert report.passed and report.outputs[-1].call == "seeded 2", str(report)
    assert (report.ties[0].call, report.ties[0].op.split(".")[1], report.ties[0].flips) == ("sample 1", op, 1)
    assert f"tie: sample 1, at {report.ties[0].node}" in str(report)
    assert all(output.allowed < 0.05 for output in report.outputs if output.call == "sample 2")


def test_a_small_fault_after_a_tie_is_caught():
    """The stock partitioner flips the sign of b - x @ w, which here moves the result by less than the tie does."""

    def body(s, scores, x):
        return s.gains[scores.argmax(-1)].sum(0) * x + 0.05 * (s.b - x @ s.w).tanh()

    members = {"gains": torch.randn(4, 32), "w": torch.randn(32, 32), "b": torch.randn(32)}
    scores, x = routed_inputs()
    report = verify(body, scores, x.reshape(1, 2, 4, 32), members=members, stock=True)
    assert report.ties and report.status == "failed" and not report.outputs[0].passed


@pytest.mark.slow
def test_a_flip_that_rounding_does_not_explain_is_no_tie():
    scores, x = routed_inputs()
    scores[0, 2] = 1.35
    model = Experts(ROUTERS["argmax"])
    program = torch.export.export(model, (scores, x))
    model.choose = lambda s, scores: s.gains[(scores * torch.tensor([1, 1, 0.95, 1])).argmax(-1)]
    report = engine.verify(program, lowered=lower(torch.export.export(model, (scores, x))).edge)
    assert report.status == "failed" and not report.ties


@pytest.mark.slow
def test_a_rare_flip_keeps_nothing_in_float32():
    lowered = lower(torch.export.export(Experts(ROUTERS["topk"]), routed_inputs()), fix=True)
    assert lowered.rules("warn") == lowered.rules("float32") == set() and lowered.verify().ties
