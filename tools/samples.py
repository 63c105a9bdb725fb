"""PyTorch's own operator samples, for the sweeps. Needs `expecttest`."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db

from engine.graph.facts.tensors import MetaTensor
from engine.torch_internals import tree_leaves, tree_map

_DTYPES = [torch.float32] * 4 + [torch.int64, torch.int32, torch.bool, torch.float16]
_MOST_ELEMENTS = 20_000


@dataclass
class Sample:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, torch.Tensor)]

    def __call__(self, *tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        args, kwargs = tree_map(
            lambda leaf: next(given) if isinstance(leaf, torch.Tensor) else leaf, (self.args, self.kwargs)
        )
        return self.op(*args, **kwargs)

    def __str__(self) -> str:
        args, kwargs = tree_map(
            lambda leaf: MetaTensor(leaf) if isinstance(leaf, torch.Tensor) else leaf, (self.args, self.kwargs)
        )
        written = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        return f"{getattr(self.op, 'full_name', self.op)}({', '.join(written)})"


def samples(seed: int, per_op: int, pattern: str = "") -> Iterator[Sample]:
    """Up to `per_op` for each op whose name holds one of the words in `pattern`, over a mix of dtypes."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for op in rng.sample(op_db, len(op_db)):
        dtypes = [dtype for dtype in _DTYPES if op.supports_dtype(dtype, "cpu")]
        if (
            op.has_nondeterministic_output
            or "empty" in op.full_name
            or not dtypes
            or not any(word in op.full_name for word in pattern.split(","))
        ):
            continue
        wanted = rng.choices(dtypes, k=per_op)
        for dtype in dict.fromkeys(wanted):
            found = [Sample(op, (s.input, *s.args), s.kwargs) for s in op.sample_inputs("cpu", dtype)]
            found = [
                s for s in found if all(t.layout == torch.strided and t.numel() <= _MOST_ELEMENTS for t in s.tensors)
            ]
            yield from rng.sample(found, min(len(found), wanted.count(dtype)))
