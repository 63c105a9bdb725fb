"""Matrix products and attention."""

import math

import torch
from torch import Tensor

from engine.numerics.interpreter.kernels.registry import kernel


def _product(x: Tensor, y: Tensor) -> Tensor:
    common = torch.promote_types(x.dtype, y.dtype)
    return x.to(common) @ y.to(common)


@kernel
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _product(x, weight.mT)
    return product if bias is None else product + bias


@kernel
def matmul(x: Tensor, y: Tensor, transpose_x: bool, transpose_y: bool) -> Tensor:
    return _product(x.mT if transpose_x and x.ndim > 1 else x, y.mT if transpose_y and y.ndim > 1 else y)


@kernel
def einsum(values: list[Tensor], equation: str) -> Tensor:
    return torch.einsum(equation, *values)


@kernel
def scaled_dot_product_attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None) -> Tensor:
    """Follows the definition's formula, so a row that is masked out entirely is NaN, where PyTorch gives zeros."""
    return attention_weights(query @ key.mT, query.shape[-1], attn_mask) @ value


def attention_weights(products: Tensor, width: int, attn_mask: Tensor | None) -> Tensor:
    scores = products / math.sqrt(width)
    if attn_mask is not None:
        scores = scores + (torch.where(attn_mask, 0.0, -math.inf) if attn_mask.dtype == torch.bool else attn_mask)
    return scores.softmax(-1)


@kernel
def band_part(x: Tensor, lower: int, upper: int) -> Tensor:
    if lower >= 0:
        x = x.triu(-lower)
    return x.tril(upper) if upper >= 0 else x
