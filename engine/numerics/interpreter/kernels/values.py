"""How MIL values are held: widened to float32, int64 or bool, and rounded to the type that is declared for them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from coremltools.converters.mil.mil import Var, types
from coremltools.converters.mil.mil.types.symbolic import any_variadic, is_symbolic
from torch import Tensor

from engine.numerics.interpreter.kernels.registry import Unsupported


@dataclass(frozen=True)
class StateSlot:
    """One named entry of a function's state."""

    store: dict[str, Tensor]
    name: str


@dataclass(frozen=True)
class TensorList:
    """A MIL list. None marks an element that has not been written."""

    items: tuple[Tensor | None, ...]
    growable: bool
    # What reading an unwritten element gives: zeros, or None if the elements' shape is not static.
    default: Tensor | None = None

    def flattened(self) -> Tensor:
        """The written elements end to end, for callers that deal in tensors only."""
        written = [item.flatten() for item in self.items if item is not None]
        return torch.cat(written) if written else torch.empty(0)


def fits(shape: Sequence[int], declared: Sequence[Any]) -> bool:
    same_rank = len(shape) == len(declared)
    pairs = zip(shape, declared, strict=True)
    return (same_rank and all(is_symbolic(want) or size == want for size, want in pairs)) or any_variadic(declared)


def round_to(value: Tensor, dtype: type) -> Tensor:
    """The widened form of what a variable of the MIL type `dtype` holds once `value` is stored in it."""
    return _rounding(dtype)(value)


def widen_constant(var: Var) -> Tensor | str:
    if isinstance(var.val, str):
        return var.val
    array = np.asarray(var.val)
    widened = {"f": np.float32, "i": np.int64, "u": np.int64, "b": np.bool_}.get(array.dtype.kind)
    if widened is None:
        raise Unsupported(f"constants of type {array.dtype} are not implemented")
    if array.dtype in (np.float16, np.float32) and array.flags.c_contiguous and array.flags.writeable:
        # Weights: torch widens them many times faster, and a float32 one is not copied, since no kernel edits it.
        tensor = torch.from_numpy(array)
        return tensor.float() if types.nptype_from_builtin(var.dtype) == array.dtype else round_to(tensor, var.dtype)
    return round_to(torch.from_numpy(array.astype(widened, order="C")), var.dtype)


@cache
def _rounding(dtype: type) -> Callable[[Tensor], Tensor]:
    name = types.builtin_to_string(dtype)
    if name == "bool":
        return lambda value: value.bool()
    if name == "fp16":
        return lambda value: value.half().float()
    if name in ("fp32", "fp64"):
        return lambda value: value.float()
    if name in ("int64", "uint64"):
        return lambda value: value.long()
    if integer := re.fullmatch(r"(u?)int(\d+)", name):
        span = 1 << int(integer[2])
        lowest = 0 if integer[1] else -span // 2
        return lambda value: ((value.long() - lowest) & (span - 1)) + lowest
    raise Unsupported(f"values of type {name} are not implemented")
