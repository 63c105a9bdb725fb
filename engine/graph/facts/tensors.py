"""Facts that a tensor or a size has by itself, in a graph or not."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch

from engine import torch_internals
from engine.graph.facts.declarations import Declared, fact
from engine.language.expressions.unknowns import UNKNOWN, Size, calculate
from engine.numerics.dtypes import dtype_name
from engine.numerics.notation import write_type

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
NUMBER_DTYPES = {
    **dict.fromkeys((bool, torch.SymBool), "bool"),
    **dict.fromkeys((int, torch.SymInt), "int64"),
    **dict.fromkeys((float, torch.SymFloat), "float32"),
    complex: "complex64",
}
MOST_LISTED_VALUES = 4096


def plain_number(number: Any) -> Any:
    return torch_internals.size_of(number) if isinstance(number, SYMBOLIC) else number


class TensorFacts(Declared):
    """The facts that all kinds of tensor have."""

    kind = "value"
    _dtype: str
    _shape: list[Any]

    def data(self) -> Any:
        """The values as a tensor, if they are known before the model runs."""
        return None

    @fact("dtype")
    def dtype(self) -> str:
        """Such as `'float32'`."""
        return self._dtype

    @fact("list[number]")
    def shape(self) -> list[Any]:
        """The sizes. A dynamic one is a range, and a test on it may be unknown."""
        return self._shape

    @fact("number")
    def rank(self) -> int:
        """The number of dims."""
        return len(self._shape)

    @fact("number")
    def numel(self) -> Any:
        """The number of elements."""
        return functools.reduce(functools.partial(calculate, operator.mul), self._shape, 1)

    @fact("list[number]")
    def values(self) -> Any:
        """A constant's elements, flattened. Unknown for anything else, and past 4,096 elements."""
        data = self.data()
        return UNKNOWN if data is None or data.numel() > MOST_LISTED_VALUES else data.flatten().tolist()

    @fact("number")
    def value(self) -> Any:
        """The number in a constant whose elements are all equal; otherwise unknown."""
        low = self.low
        return low if low is not UNKNOWN and low == self.high else UNKNOWN

    @fact("number")
    def low(self) -> Any:
        """A constant's smallest element; otherwise unknown."""
        return self._extreme(torch.min, math.inf)

    @fact("number")
    def high(self) -> Any:
        """A constant's largest element; otherwise unknown."""
        return self._extreme(torch.max, -math.inf)

    @fact("number")
    def peak(self) -> Any:
        """A constant's largest finite magnitude; otherwise unknown."""
        data = self.data()
        if data is None or data.numel() == 0 or data.is_complex():
            return UNKNOWN
        if data.numel() == 1:
            return abs(number) if math.isfinite(number := data.item()) else 0
        peak = data.float().abs().max().item()
        return peak if math.isfinite(peak) else data.float().nan_to_num(0, 0, 0).abs().max().item()

    def _extreme(self, choose: Any, if_empty: float) -> Any:
        data = self.data()
        return UNKNOWN if data is None or data.is_complex() else choose(data).item() if data.numel() else if_empty

    def __repr__(self) -> str:
        return write_type(self._dtype, self._shape)


class Number(TensorFacts):
    """A plain number passed in place of a tensor."""

    def __init__(self, number: Any) -> None:
        self.number = number
        self._dtype, self._shape = NUMBER_DTYPES[type(number.example if isinstance(number, Size) else number)], []

    def data(self) -> Any:
        if isinstance(self.number, Size):
            return None
        return torch.tensor(self.number, dtype=torch.float64 if isinstance(self.number, float) else None)

    @fact("bool")
    def constant(self) -> bool:
        return not isinstance(self.number, Size)

    @fact("node")
    def producer(self) -> None:
        return None


class MetaTensor(TensorFacts):
    """A value as export describes it in a node's metadata."""

    def __init__(self, meta: Any) -> None:
        self.meta = meta
        if isinstance(meta, torch.Tensor):
            self._dtype = dtype_name(meta.dtype)
            self._shape = [size if type(size) is int else plain_number(size) for size in meta.shape]
        else:
            self._dtype, self._shape = NUMBER_DTYPES.get(type(meta), "none"), []

    @fact("bool")
    def is_size(self) -> bool:
        """Whether it is a number computed from dynamic sizes or read out of a tensor, and not a tensor."""
        return type(self.meta) in NUMBER_DTYPES
