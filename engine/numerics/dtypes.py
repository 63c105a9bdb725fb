"""The names and the ranges of torch's dtypes."""

from __future__ import annotations

import functools

import torch

FLOAT16_MAX = torch.finfo(torch.float16).max


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
