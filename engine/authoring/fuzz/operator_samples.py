"""PyTorch's own samples of its operators, from the OpInfo descriptions that it is tested with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from engine.graph.facts.tensors import MetaTensor
from engine.numerics.notation import write_call
from engine.torch_internals import tree_leaves, tree_map


@dataclass
class OperatorSample:
    """A call. It can be made again with other tensors, or with anything else in their places."""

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
        keywords = {name: repr(value) for name, value in kwargs.items()}
        return write_call(str(getattr(self.op, "full_name", self.op)), keywords, map(repr, args))


def is_comparable(info: Any) -> bool:
    """Whether two runs of the operator give the same values."""
    return not info.has_nondeterministic_output and "empty" not in info.name


def samples_of(info: Any, dtype: torch.dtype) -> list[OperatorSample]:
    """Their values come from torch's global generator."""
    return [OperatorSample(info, (each.input, *each.args), each.kwargs) for each in info.sample_inputs("cpu", dtype)]
