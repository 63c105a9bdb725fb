"""Reads and writes the notation of examples. An input is `const f32[2,4]`, `i64[2..9] = 0`, or a plain list."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from engine import limits
from engine.errors import LimitError, RuleError, near_matches
from engine.language.expressions.compiler import compile_expression
from engine.language.expressions.frame import Frame
from engine.language.expressions.parser import Source
from engine.language.expressions.vocabulary import DTYPES, Vocabulary
from engine.numerics.dtypes import dtype_name

_NOTATION = re.compile(r"(?:(const|state)\s+)?(?:channels_last\s+)?(\w+)\[([\d\s,.]*)\](?:\s*=\s*(.+))?", re.DOTALL)
_SIZE = re.compile(r"(\d{1,12})(\.\.(\d{1,12})?)?")
_SHORT_DTYPES = (("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"))
# A draft rule lists the values of a constant up to this size, and a message shows this many of any tensor.
DRAFTED_VALUES, _SHOWN_VALUES = 16, 8


def short_dtype(name: str) -> str:
    """Abbreviates a dtype, as f32 for float32."""
    return functools.reduce(lambda text, pair: text.replace(*pair), _SHORT_DTYPES, name)


_DTYPES = {spelling: name for name in DTYPES if hasattr(torch, name) for spelling in (name, short_dtype(name))}


@dataclass(frozen=True)
class Input:
    tensor: torch.Tensor
    # "input", "const" or "state".
    role: str
    # For each dynamic dim, its bounds. The example has the lower one, or 2 in place of 0.
    dynamic: dict[int, tuple[int, int | None]]


def parse_input(written: Any, source: Source, generator: torch.Generator) -> Input:
    where = source.locate(0)
    try:
        if not isinstance(written, str):
            return Input(torch.tensor(written), "input", {})
        match = _NOTATION.fullmatch(written.strip())
        sizes = [_SIZE.fullmatch(size.strip()) for size in match[3].split(",") if size.strip()] if match else [None]
        if match is None or None in sizes:
            raise RuleError(where, f"an input is written as 'f32[2,4]', 'const i64[3] = 0' or a list, not {written!r}")
        if match[2] not in _DTYPES:
            raise RuleError(where, f"unknown dtype {match[2]!r}{near_matches(match[2], _DTYPES)}")
        dtype, shape = getattr(torch, _DTYPES[match[2]]), [int(size[1]) or 2 * bool(size[2]) for size in sizes if size]
        if math.prod(shape) > limits.EXAMPLE_ELEMENTS:
            raise LimitError(where, f"an example's tensor may have {limits.EXAMPLE_ELEMENTS:,} elements")
        if match[4]:
            values = torch.tensor(
                compile_expression(source.part(*match.span(4)), Vocabulary({}, {}), {})(Frame(None)), dtype=dtype
            )
            tensor = values.reshape(shape) if values.dim() else values.new_empty(shape).fill_(values)
        else:
            tensor = random_tensor(shape, dtype, generator)
        if "channels_last" in written.partition("[")[0]:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
    except RuleError:
        raise
    except (RuntimeError, TypeError, ValueError, ArithmeticError) as error:
        raise RuleError(where, f"not a tensor: {error}") from None
    dynamic = {dim: (int(n[1]), int(n[3]) if n[3] else None) for dim, n in enumerate(sizes) if n and n[2]}
    return Input(tensor, match[1] if match[1] in ("const", "state") else "input", dynamic)


def random_tensor(shape: list[int], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, generator=generator).to(dtype)
    low, high = (0, 2) if dtype == torch.bool else (1, 6)
    return torch.randint(low, high, shape, generator=generator).to(dtype)


def write_type(dtype: str, shape: Iterable[Any]) -> str:
    return f"{short_dtype(dtype)}[{','.join(map(str, shape))}]"


def write_range(low: int, high: int | None = None) -> str:
    """A dynamic size, for a shape."""
    return f"{low}..{high or ''}"


def write_input(
    dtype: str, shape: Iterable[Any], role: str = "input", values: Sequence[Any] = (), channels_last: bool = False
) -> str:
    """The inverse of `parse_input`. `values` are flat. Without them, the reader draws random ones."""
    text = f"{f'{role} ' * (role != 'input')}{'channels_last ' * channels_last}{write_type(dtype, shape)}"
    # numpy prints a narrow float with the fewest digits that still give the same value.
    narrow = {"float16": np.float16, "float32": np.float32}.get(dtype)
    numbers = [repr(float(str(narrow(number))) if narrow else number) for number in values]
    if not numbers or "complex" in dtype:
        return text
    return f"{text} = {numbers[0] if len(set(numbers)) == 1 else write_list(numbers)}"


def write_drafted_input(dtype: str, shape: Iterable[Any], is_constant: bool, values: Sequence[Any]) -> str:
    """Integers whose values are not known may be indices, and 0 is always in range."""
    return write_input(dtype, shape, "const" if is_constant else "input", values or [0] * ("int" in dtype))


def write_list(items: Iterable[str]) -> str:
    return f"[{', '.join(items)}]"


def write_call(op: str, keywords: Mapping[str, str], positional: Iterable[str] = ()) -> str:
    """Each argument is written already."""
    return f"{op}({', '.join([*positional, *(f'{name}={text}' for name, text in keywords.items())])})"


def write_example(call: str, inputs: Mapping[str, str], ios: int, precision: str) -> dict[str, Any]:
    """An entry of a rule's `examples`."""
    return {"call": call, **inputs, "target": f"iOS{ios}", "precision": precision}


def abbreviated(tensor: torch.Tensor) -> str:
    """For a message: the tensor's type, and its first values, rounded."""
    numbers = tensor.flatten()[:_SHOWN_VALUES].tolist()
    shown = [str(int(number)) if isinstance(number, int) else f"{number:.4g}" for number in numbers]
    shown += ["..."] * (tensor.numel() > _SHOWN_VALUES)
    return f"{write_type(dtype_name(tensor.dtype), tensor.shape)} {write_list(shown)}"
