"""The spellings of norms in transformers, timm and ExecuTorch's Llama, on values whose squares overflow float16."""

import pytest
import torch

from tests.models import export, lower, values

EPS = 1e-6


def mean(x, dim=-1):
    return x.mean(dim, keepdim=True)


def cohere(x, w):
    center = mean(x)
    return w * ((x - center) * torch.rsqrt(mean((x - center).pow(2)) + EPS))


def vit_det(x, w):
    center = mean(x, 1)
    return (x - center) / torch.sqrt(mean((x - center).pow(2), 1) + EPS) * w


SPELLINGS = {
    "Llama": ("rms", lambda x, w: w * (x.float() * torch.rsqrt(mean(x.float().pow(2)) + EPS)).to(x.dtype)),
    "T5": ("rms", lambda x, w: w * (x * torch.rsqrt(mean(x.to(torch.float32).pow(2)) + EPS))),
    "Gemma": ("rms", lambda x, w: ((x.float() * torch.rsqrt(mean(x.float().pow(2)) + EPS)) * (1.0 + w)).type_as(x)),
    "Gemma 4": ("rms", lambda x, w: x * torch.pow(mean(x.pow(2)) + EPS, -0.5) * w),
    "DeepSeek V4": ("rms", lambda x, w: x * torch.rsqrt(mean(x.float().square()) + EPS).to(x.dtype)),
    "ImageGPT": ("rms", lambda x, w: x / torch.sqrt(torch.mean(torch.square(x), axis=-1, keepdim=True) + EPS) * w),
    "ExecuTorch": ("rms", lambda x, w: (x * torch.rsqrt(mean(x * x) + EPS)).type_as(x) * w),
    "Cohere": ("layer", cohere),
    "xLSTM": ("layer", lambda x, w: (x - mean(x)) * torch.rsqrt(x.var(-1, keepdim=True, unbiased=False) + EPS)),
    "ViTDet": ("root", vit_det),
    "weight first": ("root", lambda x, w: w * x * torch.rsqrt(mean(x.pow(2)) + EPS)),
    "Qwen3-Next l2norm": ("root", lambda x, w: x * torch.rsqrt((x * x).sum(-1, keepdim=True) + EPS)),
    "CLIP": ("root", lambda x, w: x / torch.pow(torch.sum(torch.pow(x, 2), dim=-1, keepdim=True), 0.5)),
    "timm rms_norm": ("root", lambda x, w: x * torch.rsqrt(torch.mean(x.pow(2), dim=-1).unsqueeze(-1) + EPS) * w),
    "timm simple_norm": ("root", lambda x, w: x * torch.rsqrt(torch.var(x, dim=-1).unsqueeze(-1) + EPS)),
    "timm instance_rms": ("root", lambda x, w: x / x.float().square().mean((0, 1), keepdim=True).add(EPS).sqrt_()),
}
RULES = {"rms": "rms-norm-by-hand", "layer": "layer-norm-by-hand", "root": "root-of-squares"}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_right_in_one_float16_delegate(name):
    kind, norm = SPELLINGS[name]
    x = values(2, 3, 16) * torch.tensor([900.0, 1.0, 0.003]).view(3, 1)
    lowered = lower(export(lambda s, x: norm(x, s.w), x, w=values(16)))
    assert (lowered.on_cpu, lowered.findings("warn"), lowered.findings("float32")) == ([], [], [])
    assert lowered.rules("repair") & set(RULES.values()) == {RULES[kind]}


@pytest.mark.slow
def test_a_float16_model_with_a_dynamic_length():
    dynamic = ({1: torch.export.Dim("n", min=2, max=8)},)
    for name in ("Llama", "timm rms_norm"):
        program = export(
            lambda s, x, name=name: SPELLINGS[name][1](x.float(), s.w).half(),
            (values(1, 3, 16) * 900).half(),
            dynamic=dynamic,
            w=values(16),
        )
        assert lower(program).on_cpu == []
