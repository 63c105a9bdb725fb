"""Ties are few: a rare flip passes, and many do not."""

import pytest
import torch

import engine
from tests.models import export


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
