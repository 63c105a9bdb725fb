"""What a graph shows of its inputs and outputs: which are ids, positions or indices, and which look like logits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from engine.executorch.samples import user_inputs
from engine.facts import torch_internals

_WRITES_AT = {"index_put", "index_copy", "index_add", "scatter", "scatter_add", "slice_scatter", "select_scatter"}
_TAKES_A_PART = {"slice", "narrow", "select"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_COPIES = {"clone", "to", "to_copy", "view_copy", "contiguous"}
_READS_ONLY_SIZES = {"sym_size", "sym_numel", "assert_tensor_metadata", "ones_like", "zeros_like", "full_like"}
_SCORES = {"linear", "addmm", "matmul", "mm", "softmax", "log_softmax"}
_STEPS_BEHIND_LOGITS = 4


@dataclass(frozen=True)
class Role:
    name: str
    # It says where a cache is written.
    is_position: bool = False
    # The rows of the smallest embedding that it looks up.
    vocabulary: int | None = None
    # It reaches an op that may give its values a meaning, as an index or a size.
    is_constrained: bool = False


def roles_of(program: Any) -> list[Role]:
    return [_role(node) for node in user_inputs(program)]


def looks_like_logits(node: Any) -> bool:
    """Scores along the last axis, from a product or a softmax, perhaps scaled or reshaped since."""
    for _ in range(_STEPS_BEHIND_LOGITS):
        if not isinstance(node, torch.fx.Node) or not (_keeps_values(node) or _is_pointwise(node)):
            break
        node = node.all_input_nodes[0]
    return isinstance(node, torch.fx.Node) and _name(node) in _SCORES


def _role(node: Any) -> Role:
    if not _is_integral(node):
        return Role(node.name)
    uses = list(_uses(node, _is_integral))
    direct = [user for source, user in _uses(node, _keeps_values) if _name(user) == "embedding"]
    tables = [size for user in direct if type(size := user.args[0].meta["val"].shape[0]) is int]
    constrained = any(not (_keeps_values(user) or _is_pointwise(user)) for _, user in uses)
    return Role(node.name, any(_places(*use) for use in uses), min(tables, default=None), constrained)


def _uses(start: Any, passes_on: Any) -> Iterator[tuple[Any, Any]]:
    """Pairs of a value that comes from `start`, and a node that reads it."""
    pending, seen = [start], {start}
    while pending:
        source = pending.pop()
        for user in source.users:
            if user.op == "call_function" and _name(user) not in _READS_ONLY_SIZES:
                yield source, user
                if user not in seen and passes_on(user):
                    seen.add(user)
                    pending.append(user)


def _places(source: Any, user: Any) -> bool:
    """Whether `user` writes at `source`, or compares it with a range to make the mask of such a write."""
    name, first = _name(user), user.args[0] if user.args else None
    if name in _COMPARISONS:
        return any(_name(_origin(other)) == "arange" for other in user.all_input_nodes if other is not source)
    if first is source or not isinstance(first, torch.fx.Node):
        return False
    if name in _WRITES_AT:
        index = user.args[1] if name == "index_put" else user.args[2:] if "_scatter" in name else user.args[2]
        return source in torch_internals.tree_leaves(index) and _origin(first).op == "placeholder"
    return name in _TAKES_A_PART and any(_name(reader) == "copy" for reader in user.users)


def _origin(node: Any) -> Any:
    while node.op == "call_function" and (_keeps_values(node) or _name(node) in _WRITES_AT):
        node = node.all_input_nodes[0]
    return node


def _name(node: Any) -> str:
    overload = torch_internals.overload_of(node.target)
    return str(overload).split(".")[1].strip("_") if overload else ""


def _is_integral(node: Any) -> bool:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
    return isinstance(value, torch.SymInt)


def _keeps_values(node: Any) -> bool:
    overload = torch_internals.overload_of(node.target)
    return overload is not None and (overload.is_view or _name(node) in _COPIES)


def _is_pointwise(node: Any) -> bool:
    overload = torch_internals.overload_of(node.target)
    return overload is not None and torch.Tag.pointwise in overload.tags and bool(node.all_input_nodes)
