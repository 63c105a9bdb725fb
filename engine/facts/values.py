"""Facts about tensors and sizes."""

from __future__ import annotations

import functools
import math
import operator
from typing import TYPE_CHECKING, Any

import torch

from engine.conditions.values import UNKNOWN, Size, calculate
from engine.facts import torch_internals
from engine.facts.declaring import Declared, context_fact, fact

if TYPE_CHECKING:
    from engine.facts.graph import Graph
    from engine.facts.nodes import Call

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NUMBER_DTYPES = {
    **dict.fromkeys((bool, torch.SymBool), "bool"),
    **dict.fromkeys((int, torch.SymInt), "int64"),
    **dict.fromkeys((float, torch.SymFloat), "float32"),
}
_SHORT_DTYPES = (("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"))
MOST_LISTED_VALUES = 4096
# Constant-only ops are run to learn their values, unless that would copy a weight.
MOST_COMPUTED_ELEMENTS = 1 << 20


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def short_dtype(name: str) -> str:
    """float32 is f32, as examples write it."""
    return functools.reduce(lambda text, pair: text.replace(*pair), _SHORT_DTYPES, name)


def plain_number(number: Any) -> Any:
    return torch_internals.size_of(number) if isinstance(number, SYMBOLIC) else number


class Shaped(Declared):
    """What every kind of tensor answers."""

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
        if data is None or data.numel() == 0:
            return UNKNOWN
        if data.numel() == 1:
            return abs(number) if math.isfinite(number := data.item()) else 0
        return data.float().nan_to_num(0, 0, 0).abs().max().item()

    def _extreme(self, choose: Any, if_empty: float) -> Any:
        data = self.data()
        return UNKNOWN if data is None else choose(data).item() if data.numel() else if_empty

    def __repr__(self) -> str:
        return f"{short_dtype(self._dtype)}[{','.join(map(str, self._shape))}]"


class Number(Shaped):
    """A plain number where a tensor could stand."""

    def __init__(self, number: Any) -> None:
        self.number = number
        self._dtype, self._shape = _NUMBER_DTYPES[type(number.example if isinstance(number, Size) else number)], []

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


class Described(Shaped):
    """A value as export describes it in a node's metadata."""

    def __init__(self, meta: Any) -> None:
        self.meta = meta
        if isinstance(meta, torch.Tensor):
            self._dtype = dtype_name(meta.dtype)
            self._shape = [size if type(size) is int else plain_number(size) for size in meta.shape]
        else:
            self._dtype, self._shape = _NUMBER_DTYPES.get(type(meta), "none"), []

    @fact("bool")
    def is_size(self) -> bool:
        """Whether it is a number computed from dynamic sizes or read out of a tensor, and not a tensor."""
        return type(self.meta) in _NUMBER_DTYPES


class Value(Described):
    """A tensor or a size in a graph."""

    def __init__(self, graph: Graph, fx: Any, meta: Any, made_by: Call | None = None) -> None:
        super().__init__(meta)
        self.graph, self.fx, self.made_by = graph, fx, made_by
        self.readers: list[Call] = []
        # For an input of the program: "input", "weight" or "state", and the weight's own name and data.
        self.role, self.label = "computed", ""
        self.stored: Any = None
        self.returned = False
        self.folds = False
        sizes = tuple([size if type(size) is int else getattr(size, "symbol", size) for size in self._shape])
        self.form = graph.shared((self._dtype, sizes, str(meta) if type(meta) in _NUMBER_DTYPES else None))

    def data(self) -> Any:
        self.graph.context_reads += 1
        return self._data if self.folds or self.role == "state" else None

    @functools.cached_property
    def _data(self) -> Any:
        if self.made_by is None:
            return self.stored
        if any(value.numel > MOST_COMPUTED_ELEMENTS for value in (self, *self.made_by.reads)):
            return None
        try:
            if any(value._data is None for value in self.made_by.reads):
                return None
            fx = self.made_by.fx
            args, kwargs = torch.fx.map_arg((fx.args, fx.kwargs), lambda node: self.graph.values[node]._data)
            result = fx.target(*args, **kwargs)
        except (RuntimeError, TypeError):
            return None
        return result[self.made_by.makes.index(self)] if isinstance(result, list | tuple) else result

    @fact("bool")
    def constant(self) -> bool:
        """Whether Core ML sees it as a constant: a weight, or computed from weights alone in the same delegate."""
        return self.folds

    @context_fact("str")
    def name(self) -> str:
        """Its name in the graph, or a weight's or a buffer's own."""
        return self.label or self.fx.name

    @context_fact("number")
    def expression(self) -> int:
        """Equal for values that the same ops compute from the same inputs."""
        return self.graph.expressions[self]

    @context_fact("bool")
    def contiguous(self) -> bool:
        """Whether it is laid out in the default dim order once views have become copies."""
        return not torch_internals.has_odd_strides(self.meta) or self not in self.graph.strided

    @context_fact("bool")
    def from_wide_constant(self) -> bool:
        """Whether it is an int64 that is, or is computed through int64s from, a constant beyond 32 bits."""
        return self in self.graph.wide

    @context_fact("bool")
    def data_dependent(self) -> bool:
        """Whether its shape depends on the values in a tensor."""
        return isinstance(self.meta, torch.Tensor) and torch_internals.has_free_unbacked_symbols(self.meta)

    @context_fact("bool")
    def is_state(self) -> bool:
        """Whether it is a buffer that the model writes."""
        return self.role == "state"

    @context_fact("bool")
    def is_output(self) -> bool:
        """Whether the model returns it."""
        return self.returned

    @context_fact("node")
    def producer(self) -> Call | None:
        """The node that computes it, or None."""
        return self.made_by

    @context_fact("list[node]")
    def users(self) -> list[Call]:
        """The nodes that read it."""
        return self.readers
