"""Tensors as a `convert:` expression sees them: MIL variables with facts and operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var, get_new_symbol, types
from coremltools.converters.mil.mil.input_type import TupleInputType

from engine.backend.coreml import facts as mil
from engine.backend.coreml import internals
from engine.graph.facts.declarations import fact
from engine.graph.facts.tensors import TensorFacts
from engine.language.expressions.unknowns import Size
from engine.language.expressions.vocabulary import FLOAT_DTYPES

_NUMPY = {"bool": np.bool_, "int32": np.int32, "float16": np.float16, "float32": np.float32}
_INT32 = np.iinfo(np.int32)


def working_dtype(dtype: str) -> str:
    """Maps a dtype to one of the three that conversions compute in. coremltools casts float32 to float16 later."""
    return "bool" if dtype == "bool" else "float32" if dtype in FLOAT_DTYPES else "int32"


def stored_dtype(dtype: str) -> str | None:
    """The dtype in which MIL holds an operand of this one, if it can."""
    name = {"int64": "int32", "float64": "float32"}.get(dtype, dtype)
    return name if name in ("bool", "int8", "uint8", "int16", "int32", "float16", "float32") else None


def free_variable(function: Any, value: Any, symbols: dict[Any, Any]) -> Any:
    """A variable for a value of the graph that is known only at run time. `symbols` has one for each dynamic size."""
    for size in (size for size in value.shape if not isinstance(size, int) and size.symbol not in symbols):
        symbols[size.symbol] = get_new_symbol()
    shape = [size if isinstance(size, int) else symbols[size.symbol] for size in value.shape]
    name = str(stored_dtype(value.dtype))
    if "int" in name and function.opset_version < internals.opset(17):
        name = "int32"  # No op of the earlier opsets returns a narrower integer.
    return internals.free_variable(function, types.string_to_builtin(name.replace("float", "fp")), shape)


def _operator(build: str | Callable[[Any, Any], Any], reflected: bool = False, at_least: str = "int32") -> Any:
    """An operator has torch's meaning, as on FxTensor. `build` is a MIL op, or a function if no op means the same."""

    def apply(self: MilTensor, other: Any) -> Any:
        x, y = promote([self, other], at_least)[:: -1 if reflected else 1]
        return call(build, x=x, y=y) if isinstance(build, str) else build(x, y)

    return apply


def _keeping_bools(op: str, x: MilTensor, y: MilTensor) -> MilTensor:
    """In torch the sum of two bools is their `or`, and the product their `and`. MIL has no arithmetic on bools."""
    if x.dtype != "bool":
        return call(op, x=x, y=y)
    return cast(call(op, x=cast(x, "int32"), y=cast(y, "int32")), "bool")


_add, _multiply = functools.partial(_keeping_bools, "add"), functools.partial(_keeping_bools, "mul")


def _is_float_constant(x: MilTensor, number: float) -> bool:
    return x.dtype == "float32" and x.var.val is not None and bool(np.all(x.var.val == number))


def _floor_divide(x: MilTensor, y: MilTensor) -> MilTensor:
    # A MIL pass drops a floor_div by 1 as if it were a plain division.
    return call("floor", x=x / y) if _is_float_constant(y, 1) else call("floor_div", x=x, y=y)


def _remainder(x: MilTensor, y: MilTensor) -> MilTensor:
    """It has the divisor's sign. That of MIL's mod is not defined, so mod gets only magnitudes."""
    if x.dtype == "int32":
        return x - x // y * y
    # A quotient of floats is rounded, which would leave noise in the remainder.
    rest = call("sign", x=x) * call("mod", x=abs(x), y=abs(y))
    return call("select", cond=rest * call("sign", x=y) < 0, a=rest + y, b=rest)


def _power(x: MilTensor, y: MilTensor) -> MilTensor:
    # The runtime is reported to compute pow(2, y) as y ** 2, as the rule power-of-two says.
    if _is_float_constant(x, 2) and not y.constant:
        return call("exp2", x=y) * (x / 2)
    return call("pow", x=x, y=y)


class MilTensor(TensorFacts):
    def __init__(self, var: Any) -> None:
        self.var, self._dtype = var, mil.dtype_of(var)

    @functools.cached_property
    def _shape(self) -> list[Any]:  # type: ignore[override]
        """The shape, with each dynamic size as a tensor.

        It uses a slice, because coremltools narrows gathered integers.
        """
        sizes = self.var.shape
        return [
            int(size)
            if isinstance(size, int | np.integer)
            else MilTensor(mb.slice_by_index(x=mb.shape(x=self.var), begin=[dim], end=[dim + 1], squeeze_mask=[True]))
            for dim, size in enumerate(sizes)
        ]

    @fact("number")
    def rank(self) -> int:
        return self.var.rank

    @fact("bool")
    def constant(self) -> bool:
        return mil.is_constant(self.var)

    def data(self) -> Any:
        return mil.data_of(self.var)

    def __bool__(self) -> bool:
        raise TypeError("a tensor is not true or false while converting; use where()")

    def __repr__(self) -> str:
        return f"{self._dtype}{list(self.var.shape)}"

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return call("abs", x=self if self.dtype in FLOAT_DTYPES else cast(self, "int32"))

    __add__, __radd__ = _operator(_add, False, "bool"), _operator(_add, True, "bool")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator(_multiply, False, "bool"), _operator(_multiply, True, "bool")
    __pow__, __rpow__ = _operator(_power), _operator(_power, True)
    __floordiv__, __rfloordiv__ = _operator(_floor_divide), _operator(_floor_divide, True)
    __mod__, __rmod__ = _operator(_remainder), _operator(_remainder, True)
    __truediv__, __rtruediv__ = _operator("real_div", False, "float32"), _operator("real_div", True, "float32")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")


def cast(value: Any, dtype: str) -> Any:
    """Casts a tensor or a number to the working dtype for `dtype`. None stays None, and a list is cast item by item."""
    if value is None or isinstance(value, list):
        return value and [cast(item, dtype) for item in value]
    return cast_exactly(value, working_dtype(dtype))


def cast_exactly(value: Any, dtype: str) -> MilTensor:
    if not isinstance(value, MilTensor):
        return MilTensor(mb.const(val=_number(value, dtype)))
    if value.dtype == dtype:
        return value
    if dtype == "int32" and "int" in value.dtype and value.var.val is not None:
        # Before iOS 17, MIL cannot cast a constant of 8 or 16 bits.
        return MilTensor(mb.const(val=np.asarray(value.var.val, np.int32)[()]))
    return MilTensor(mb.cast(x=value.var, dtype=dtype.replace("float", "fp")))


def promote(values: list[Any], at_least: str = "bool") -> list[MilTensor]:
    order = ["bool", "int32", "float32"]
    numbers = {bool: "bool", int: "int32"}
    dtypes = [working_dtype(v.dtype) if isinstance(v, MilTensor) else numbers.get(type(v), "float32") for v in values]
    return cast(values, max([at_least, *dtypes], key=order.index))


def _number(number: Any, dtype: str) -> Any:
    if isinstance(number, Size):
        raise TypeError("a dynamic size of `result` cannot be built; take it from an argument's shape")
    return _NUMPY[dtype](min(max(number, _INT32.min), _INT32.max) if dtype == "int32" else number)


def wrap(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return [wrap(item) for item in result]
    return MilTensor(result) if isinstance(result, Var) else result


def unwrap(value: Any) -> Any:
    if isinstance(value, list):
        return [unwrap(item) for item in value]
    return value.var if isinstance(value, MilTensor) else value


def call(op: str, **arguments: Any) -> Any:
    """Builds a MIL op.

    A number takes the dtype of the tensors that it must match, and a list of sizes becomes a shape.
    """
    declared = mil.mil_ops()[op]
    domains = {name: getattr(declared[name], "type_domain_id", None) for name in arguments}
    dtypes = {domains[name]: value.dtype for name, value in arguments.items() if isinstance(value, MilTensor)}
    built = {}
    for name, value in arguments.items():
        if isinstance(value, int | float | Size) and domains[name] and dtypes.get(domains[name]) in _NUMPY:
            built[name] = _number(value, dtypes[domains[name]])
        elif type(value) is int and getattr(declared[name], "type_domain", None) == (types.uint32,):
            built[name] = np.uint32(value)
        elif isinstance(value, list) and not isinstance(declared[name], TupleInputType):
            dynamic = any(isinstance(item, MilTensor | Size) for item in value)
            built[name] = mb.concat(values=unwrap(cast(value, "int32")), axis=0) if dynamic else value
        elif value is not None:
            built[name] = unwrap(value)
    return wrap(getattr(mb, op)(**built))
