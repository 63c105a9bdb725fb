"""Takes complex tensors apart into pairs of real ones, and puts them together."""

from __future__ import annotations

from typing import Any

import torch

from engine import torch_internals
from engine.graph.rewriting.builder import FxTensor, ReplacementBuilder
from engine.graph.rewriting.decompositions.axes import broadcast

_aten = torch.ops.aten


def real(x: Any) -> Any:
    """The real part of a tensor or a number."""
    return _part(x, 0) if is_complex(x) else x.real if isinstance(x, complex) else x


def imag(x: Any) -> Any:
    """The imaginary part of a tensor or a number. That of a real one is the number 0."""
    return _part(x, 1) if is_complex(x) else x.imag if isinstance(x, complex) else 0.0


def is_complex(x: Any) -> bool:
    return isinstance(x, FxTensor) and torch.is_tensor(x.meta) and x.meta.is_complex()


def _part(x: FxTensor, position: int) -> FxTensor:
    builder, view = x.builder, _aten.view_as_real.default
    both = next((user for user in x.fx.users if user.target is view and user in builder.added), None)
    if both is None:
        # torch has no such view of a tensor that it conjugates lazily, but a rule is about to replace that tensor.
        with torch_internals.like(x.meta):
            both = builder.node(view, [x.fx], {}, view(x.meta.resolve_conj()))
    return x.builder.aten.select(FxTensor(builder, both), -1, position)


def parts(builder: ReplacementBuilder, x: Any) -> list[Any]:
    """The real and the imaginary part of any tensor or number, in the dtype of the parts of the call's result."""
    x, dtype = builder.operand(x), _dtype_of_parts(builder)
    if not isinstance(x, FxTensor):
        return [float(real(x)), float(imag(x))]
    if x.is_size:  # It stays as it is, since it is no data.
        return [x, x]
    re = real(x).to(dtype)
    return [re, imag(x).to(dtype) if is_complex(x) else builder.aten.zeros_like(re)]


def from_parts(builder: ReplacementBuilder, re: Any, im: Any) -> FxTensor:
    """The call's complex result. Each part is a number, or a tensor that broadcasts to it."""
    dtype, shape = _dtype_of_parts(builder), builder.result.shape
    both = [
        broadcast(part.to(dtype), shape)
        if isinstance(part, FxTensor) and not part.is_size
        else builder.aten.full(shape, part, dtype=dtype)
        for part in (re, im)
    ]
    return builder.add(_aten.complex.default, both, {})


def _dtype_of_parts(builder: ReplacementBuilder) -> torch.dtype:
    return builder.result.meta.dtype.to_real()
