"""The values of one method of a .pte, at the addresses that the file gives them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type
from torch import Tensor

from engine.numerics.interpreter.execution import NotChecked
from engine.runtime.execution.delegates import EdgeFault

# Values are planned in the first arena, except that `share_mutable_buffers` puts mutable buffers in the second.
DEFAULT_ARENA, BUFFER_ARENA = 1, 2


def arena(size: int) -> Tensor:
    """Zeros that take no memory until they are written, since a dynamic size is planned at its upper bound."""
    try:
        return torch.from_numpy(np.zeros(size // 16 * 16 + 16, np.uint8))
    except (MemoryError, ValueError):
        raise NotChecked("memory", f"the file plans {size:,} bytes, which this machine lacks") from None


class Memory:
    def __init__(self, file: Any, plan: Any, arenas: Mapping[int, Tensor]) -> None:
        self.file, self.arenas = file, arenas
        self.declared = [value.val for value in plan.values]
        self._current: dict[int, Any] = {}
        for index, value in enumerate(self.declared):
            if isinstance(value, schema.Tensor) and value.allocation_info and value.data_buffer_idx:
                self.write(index, _from_bytes(file.mutable_data[value.data_buffer_idx].storage, value))

    def __getitem__(self, index: int) -> Any:
        if index in self._current:
            return self._current[index]
        value = self.declared[index]
        if isinstance(value, schema.Tensor):
            self._current[index] = self._planned(value, value.sizes) if value.allocation_info else self._stored(value)
            return self._current[index]
        if isinstance(value, schema.IntList | schema.TensorList | schema.OptionalTensorList):
            return [None if item < 0 else self[item] for item in value.items]
        return number_of(value)

    def __setitem__(self, index: int, value: Any) -> None:
        """Makes the value an alias of `value`, without a copy."""
        self._current[index] = value

    def write(self, index: int, value: Any) -> None:
        declared = self.declared[index]
        if isinstance(declared, schema.TensorList):
            for item, each in zip(declared.items, value, strict=True):
                self.write(item, each)
        elif not isinstance(declared, schema.Tensor):
            self[index] = value
        elif not declared.allocation_info:
            self[index] = torch.as_tensor(value).to(dtype_of(declared), copy=True)
        else:
            value = torch.as_tensor(value)
            static = declared.shape_dynamism == schema.TensorShapeDynamism.STATIC
            if value.numel() > math.prod(declared.sizes) or (static and value.numel() != math.prod(declared.sizes)):
                raise EdgeFault(f"a tensor of shape {list(value.shape)} is planned as {list(declared.sizes)}")
            sizes = declared.sizes if static else value.shape
            self[index] = self._planned(declared, sizes).copy_(value.reshape(sizes).clone())

    def largest(self, index: int) -> Tensor:
        """A tensor without data, at the upper bound of the value's sizes."""
        declared = self.declared[index]
        flat = torch.empty(math.prod(declared.sizes), dtype=dtype_of(declared), device="meta")
        return _arranged(flat, declared.sizes, declared.dim_order)

    def _planned(self, declared: Any, sizes: Any) -> Tensor:
        place, dtype = declared.allocation_info, dtype_of(declared)
        start = place.memory_offset
        flat = self.arenas[place.memory_id][start : start + math.prod(sizes) * dtype.itemsize].view(dtype)
        return _arranged(flat, sizes, declared.dim_order)

    def _stored(self, declared: Any) -> Tensor:
        extra = declared.extra_tensor_info
        if extra and extra.location == schema.TensorDataLocation.EXTERNAL:
            raise NotChecked(extra.fully_qualified_name, "its data is in another file")
        if not declared.data_buffer_idx:
            return torch.zeros(list(declared.sizes), dtype=dtype_of(declared))
        return _from_bytes(self.file.program.constant_buffer[declared.data_buffer_idx].storage, declared)


def dtype_of(declared: Any) -> torch.dtype:
    return get_scalar_type(declared.scalar_type)


def number_of(declared: Any) -> Any:
    """The Python value of an int, a float, a bool, a string or a null."""
    if isinstance(declared, schema.Double):
        return float(declared.double_val)
    return next(iter(vars(declared).values()), None)


def bytes_in_default_arena(declared: Any) -> range:
    """The addresses that a value may occupy there. Empty for a value that is planned elsewhere, or not at all."""
    place = getattr(declared, "allocation_info", None)
    if place is None or place.memory_id != DEFAULT_ARENA:
        return range(0)
    return range(place.memory_offset, place.memory_offset + math.prod(declared.sizes) * dtype_of(declared).itemsize)


def is_contiguous(declared: Any) -> bool:
    spread = [dim for dim in declared.dim_order if declared.sizes[dim] > 1]
    return spread == sorted(spread)


def _from_bytes(data: bytes, declared: Any) -> Tensor:
    count, dtype = math.prod(declared.sizes), dtype_of(declared)
    flat = torch.frombuffer(bytearray(data), dtype=dtype, count=count) if count else torch.empty(0, dtype=dtype)
    return _arranged(flat, declared.sizes, declared.dim_order)


def _arranged(flat: Tensor, sizes: Any, dim_order: Any) -> Tensor:
    order = list(dim_order) if len(dim_order) == len(sizes) else list(range(len(sizes)))
    return flat.view([sizes[dim] for dim in order]).permute([order.index(dim) for dim in range(len(order))])
