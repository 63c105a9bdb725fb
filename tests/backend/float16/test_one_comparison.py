"""A lowering repairs what `verify` would fail on the example, and leaves alone what it excuses."""

import math

import pytest
import torch
from torch import nn

from engine.graph.planning.records import MEASURED
from tests.models import export, lower, values


def timestep_embedding():
    def body(s, x, numbers):
        angles = numbers[:, None] * torch.exp(-math.log(10000) * torch.arange(32.0) / 32)
        return s.conv(x) + s.fc(torch.cat([angles.cos(), angles.sin()], -1).reshape(1, -1))[..., None, None]

    numbers = torch.tensor([981.0, 1024.0, 768.0])
    return export(body, values(1, 4, 6, 6), numbers, conv=nn.Conv2d(4, 8, 3, padding=1), fc=nn.Linear(192, 8))


def nearest_codes():
    codes = torch.randn(64, 16)
    codes[0] = codes[1] + torch.randn(16) * 1e-4
    return export(lambda s, x: (s.c[(x @ s.c.T).argmax(-1)], (x @ s.c.T).topk(4).indices), torch.randn(64, 16), c=codes)


MODELS = {
    "26 dB": (lambda: export(lambda s, x: ((x + 200).abs() - 200).sin(), values(256)), False),
    "single elements": (timestep_embedding, False),
    "overflow below zero": (lambda: export(lambda s, x: -(x * x).sum(-1), torch.tensor([[3e2, 2e2], [3, 4]])), False),
    "near ties": (nearest_codes, True),
    "a result of zero": (lambda: export(lambda s, x: (x - x.mean()).sum(), values(4, 16)), True),
    "steps": (lambda: export(lambda s, x: (s.fc(x) * 4).floor(), values(256, 8), fc=nn.Linear(8, 32)), True),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_lowering_repairs_exactly_what_verify_would_fail(name):
    torch.manual_seed(0)
    build, is_right = MODELS[name]
    program = build()
    assert lower(program, ignore=MEASURED, right=False).verify().passed == is_right
    repaired = lower(program)
    assert {*MEASURED}.isdisjoint(repaired.rules("warn"))
    assert {*MEASURED}.isdisjoint(repaired.rules("repair") | repaired.rules("float32")) == is_right
