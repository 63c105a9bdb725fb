"""The ops that sum products, each written as a batch of matrix products, so that another arithmetic can do the sums."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from engine.numerics.interpreter.kernels import convolution, linear_algebra
from engine.numerics.interpreter.kernels.layout import pad_last_axes
from engine.numerics.interpreter.kernels.registry import Kernel


class Vectors:
    """One side of a product: for each entry of the batch, the vectors that are multiplied."""

    def __init__(self, view: Tensor, batch: int, squares: Tensor) -> None:
        """`view` is never copied, since a convolution's windows overlap. Its leading dims number the vectors, and the
        others hold their terms. `squares` has each vector's sum of squares, in the shape of those leading dims."""
        self._view, self._numbering = view, squares.shape
        self.norms = squares.sqrt().reshape(batch, -1)
        self.terms = math.prod(view.shape[squares.dim() :])

    @classmethod
    def rows_of(cls, matrices: Tensor, batch: torch.Size) -> "Vectors":
        view = matrices.expand(*batch, -1, -1)
        is_dense = matrices.stride(-1) == 1  # torch's norm is quick only then.
        squares = matrices.norm(dim=-1).square() if is_dense else matrices.mT.square().sum(-2)
        return cls(view, math.prod(batch), squares.expand(view.shape[:-1]))

    def take(self, entries: Tensor | int, positions: Tensor) -> Tensor:
        numbers, indices = entries * self.norms.shape[1] + positions, list[Tensor]()
        for size in reversed(self._numbering):
            indices.insert(0, numbers % size)
            numbers = numbers // size
        return self._view[tuple(indices)].reshape(len(positions), self.terms)


@dataclass
class Product:
    """Element [b, i, j] is the bias plus the sum of the products of left vector i and right vector j, in entry b."""

    operands: tuple[Tensor, Tensor]
    # Computes the sums from two such operands in float32, without the bias.
    evaluate: Callable[[Tensor, Tensor], Tensor]
    sides: Callable[[], tuple[Vectors, Vectors]]
    # It broadcasts to the result.
    bias: Tensor | None = None
    # Whether these are the scores inside fused attention, which are no value of the program.
    is_scores: bool = False

    @cached_property
    def vectors(self) -> tuple[Vectors, Vectors]:
        return self.sides()

    @cached_property
    def sums(self) -> Tensor:
        """In float32, without the bias."""
        return self.evaluate(*self.operands)

    @cached_property
    def result(self) -> Tensor:
        return self.sums if self.bias is None else self.sums + self.bias

    @cached_property
    def bounds(self) -> Tensor:
        """For each element, a bound on any sum of its products, by the Cauchy-Schwarz inequality."""
        left, right = self.vectors
        return left.norms[:, :, None] * right.norms[:, None, :]

    def factors(self, elements: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The two vectors and the bias of each of these elements of the flattened result."""
        (left, right), (_, rows, columns) = self.vectors, self.sums.shape
        entries, i, j = elements // (rows * columns), elements // columns % rows, elements % columns
        bias = torch.zeros(len(elements)) if self.bias is None else self.bias.expand(self.sums.shape)[entries, i, j]
        return left.take(entries, i), right.take(entries, j), bias


# Returns the elements of a product.
Arithmetic = Callable[[Product], Tensor]


def _matrices(arithmetic: Arithmetic, x: Tensor, y: Tensor, bias: Tensor | None = None, scores: bool = False) -> Tensor:
    """`x @ y + bias`, for operands of two or more dims."""
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    shape = (*batch, x.shape[-2], y.shape[-1])
    if y.dim() == 2:
        x, batch = x.flatten(0, -2), torch.Size()

    def evaluate(left: Tensor, right: Tensor) -> Tensor:
        return (left @ right).reshape(math.prod(batch), left.shape[-2], right.shape[-1])

    def sides() -> tuple[Vectors, Vectors]:
        return Vectors.rows_of(x, batch), Vectors.rows_of(y.mT, batch)

    return arithmetic(Product((x, y), evaluate, sides, bias, scores)).reshape(shape)


def linear(arithmetic: Arithmetic, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _matrices(arithmetic, torch.atleast_2d(x), weight.mT, bias).reshape(*x.shape[:-1], len(weight))


def matmul(arithmetic: Arithmetic, x: Tensor, y: Tensor, transpose_x: bool, transpose_y: bool) -> Tensor:
    left = x[None] if x.dim() == 1 else x.mT if transpose_x else x
    right = y[:, None] if y.dim() == 1 else y.mT if transpose_y else y
    return _matrices(arithmetic, left, right).squeeze([-2] * (x.dim() == 1) + [-1] * (y.dim() == 1))


def einsum(arithmetic: Arithmetic, values: list[Tensor], equation: str) -> Tensor:
    """MIL has one form of it, 'nchw,nwhu->nchu', which may lack n."""
    x, y = (each.transpose(-3, -2) for each in values)
    return _matrices(arithmetic, x, y).transpose(-3, -2)


def scaled_dot_product_attention(
    arithmetic: Arithmetic, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None
) -> Tensor:
    """No source says how a device computes the fused op. It is taken for two products and a softmax."""
    scores = _matrices(arithmetic, query, key.mT, scores=True)
    return _matrices(arithmetic, linear_algebra.attention_weights(scores, query.shape[-1], attn_mask), value)


def conv(
    arithmetic: Arithmetic,
    x: Tensor,
    weight: Tensor,
    strides: list[int],
    pad_type: str,
    pad: list[int],
    dilations: list[int],
    groups: int,
    bias: Tensor | None = None,
) -> Tensor:
    spans = convolution.dilated_windows(weight, dilations)
    padded = pad_last_axes(x, convolution.padding_for(x.shape[2:], spans, strides, pad_type, pad))
    sizes = [(size - span) // stride + 1 for size, span, stride in zip(padded.shape[2:], spans, strides, strict=True)]
    batch, axes = torch.Size([len(x), groups]), len(spans)

    def evaluate(kernels: Tensor, inputs: Tensor) -> Tensor:
        result = convolution.conv(inputs, kernels, strides, "valid", [], dilations, groups)
        return result.reshape(math.prod(batch), len(weight) // groups, math.prod(sizes))

    def windows(grouped: Tensor) -> Tensor:
        """By image, group and position, and then by the channels and offsets that a kernel has."""
        for axis, (span, stride, dilation) in enumerate(zip(spans, strides, dilations, strict=True)):
            grouped = grouped.unfold(3 + axis, span, stride)[..., ::dilation]
        return grouped.movedim(2, 2 + axes)

    def sides() -> tuple[Vectors, Vectors]:
        grouped, ones = padded.unflatten(1, (groups, -1)), torch.ones(groups, 1, *weight.shape[2:])
        squares = convolution.conv(grouped.square().sum(2), ones, strides, "valid", [], dilations, groups)
        kernels = Vectors.rows_of(weight.flatten(1).unflatten(0, (groups, -1)), batch)
        return kernels, Vectors(windows(grouped), math.prod(batch), squares.clamp(min=0))

    by_entry = None if bias is None else bias.view(groups, -1, 1).repeat(len(x), 1, 1)
    return arithmetic(Product((weight, padded), evaluate, sides, by_entry)).reshape(len(x), len(weight), *sizes)


def conv_transpose(
    arithmetic: Arithmetic,
    x: Tensor,
    weight: Tensor,
    strides: list[int],
    pad_type: str,
    pad: list[int],
    dilations: list[int],
    groups: int,
    bias: Tensor | None = None,
    output_shape: list[int] | None = None,
) -> Tensor:
    """As a convolution of the input with zeros between its elements, by the mirrored kernels."""
    sizes = [(size - 1) * stride + 1 for size, stride in zip(x.shape[2:], strides, strict=True)]
    spread = x.new_zeros(*x.shape[:2], *sizes)
    spread[(..., *(slice(None, None, stride) for stride in strides))] = x
    margins = convolution.transposed_margins(x, weight, strides, pad_type, pad, dilations, output_shape)
    reaches = [span - 1 for span in convolution.dilated_windows(weight, dilations)]
    padded = pad_last_axes(spread, [(a + reach, b + reach) for (a, b), reach in zip(margins, reaches, strict=True)])
    kernels = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, weight.dim())))
    return conv(arithmetic, padded, kernels, [1] * len(strides), "valid", [], dilations, groups, bias)


SUMMING_KERNELS = {
    each.__name__: Kernel(each) for each in (linear, matmul, einsum, scaled_dot_product_attention, conv, conv_transpose)
}
