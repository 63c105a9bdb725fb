"""The table of kernels, and how MIL's arguments reach them.

A kernel takes its op's parameters under MIL's names. A parameter annotated `int`, `float` or `bool`, or as a list of
one of them, arrives as a plain Python value. Two more can be asked for: `opset`, the version that introduced the op's
definition, and `blocks`, its nested blocks as callables. A kernel never edits its arguments and does not round its
results. It raises ValueError for what MIL leaves undefined and Unsupported for what it cannot compute.
"""

import inspect
from collections.abc import Callable, Mapping
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PLAIN = (int, float, bool)


class Unsupported(Exception):
    """A mode or a type that is valid MIL but has no reference implementation."""


class Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        parameters = inspect.signature(function).parameters
        self._converters = {name: _converter(parameter.annotation) for name, parameter in parameters.items()}

    def takes(self, name: str) -> bool:
        return name in self._converters

    def __call__(self, arguments: Mapping[str, Any]) -> list[Any]:
        if unknown := arguments.keys() - self._converters.keys():
            raise Unsupported(f"parameters {sorted(unknown)} are not implemented")
        results = self._function(**{name: self._converters[name](value) for name, value in arguments.items()})
        return list(results) if isinstance(results, list | tuple) else [results]


KERNELS: dict[str, Kernel] = {}


def register(op_type: str, function: Callable[..., Any]) -> None:
    if op_type in KERNELS:
        raise ValueError(f"{op_type} has two kernels")
    KERNELS[op_type] = Kernel(function)


def kernel(function: _Function) -> _Function:
    """Registers a function as the kernel of the op it is named after."""
    register(function.__name__, function)
    return function


def choose(options: Mapping[str, Any], name: str, parameter: str) -> Any:
    """What a string parameter selects."""
    if name not in options:
        raise Unsupported(f"{parameter} '{name}' is not implemented")
    return options[name]


def _converter(annotation: Any) -> Callable[[Any], Any]:
    if isinstance(annotation, UnionType):  # `T | None`
        annotation = get_args(annotation)[0]
    if annotation in _PLAIN:
        return lambda value: annotation(value.item())
    if get_origin(annotation) is list and (element := get_args(annotation)[0]) in _PLAIN:
        # MIL passes some lists as one tensor and others as a tuple of scalars.
        return lambda value: list(map(element, value if isinstance(value, list) else value.flatten().tolist()))
    return lambda value: value
