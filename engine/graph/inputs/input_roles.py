"""Infers from a graph which inputs are ids, positions or indices, and which outputs look like logits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from engine import torch_internals
from engine.graph import ops
from engine.graph.op_groups import is_in_group
from engine.graph.program import user_inputs

_STEPS_BEHIND_LOGITS = 4
# What the schemas call the arguments that say where an op writes.
_POSITION_ARGUMENTS = ("indices", "index", "start", "end")


@dataclass(frozen=True)
class InputRole:
    name: str
    # Whether it gives the position at which a cache is written.
    is_position: bool = False
    # The number of rows in the smallest embedding table that it indexes.
    vocabulary: int | None = None
    # Whether it reaches an op that may use it as an index or a size.
    is_constrained: bool = False
    # The name of that smallest table's node.
    table: str | None = None


def roles_of(program: Any) -> list[InputRole]:
    return [_role(node) for node in user_inputs(program)]


def _looks_like_logits(node: Any) -> bool:
    """Whether the node is the result of a product or a softmax, possibly scaled or reshaped afterwards."""
    for _ in range(_STEPS_BEHIND_LOGITS):
        if not isinstance(node, torch.fx.Node) or not (keeps_values(node) or _is_pointwise(node)):
            break
        node = node.all_input_nodes[0]
    return isinstance(node, torch.fx.Node) and is_in_group(node, "SCORE_MAKERS")


def predicts_tokens(program: Any, node: Any) -> bool:
    """Whether this output is a language model's logits: it has an entry for each row of an input's embedding."""
    shape = list(getattr(getattr(node, "meta", {}).get("val"), "shape", ()))
    vocabularies = [role.vocabulary for role in roles_of(program)]
    return bool(shape) and type(shape[-1]) is int and shape[-1] in vocabularies and _looks_like_logits(node)


def _role(node: Any) -> InputRole:
    if not _is_integral(node):
        return InputRole(node.name)
    uses = list(_uses(node, _is_integral))
    direct = [user for source, user in _uses(node, _keeps_ids) if is_in_group(user, "TABLE_LOOKUPS")]
    tables = [(size, user.args[0].name) for user in direct if type(size := user.args[0].meta["val"].shape[0]) is int]
    vocabulary, table = min(tables, default=(None, None))
    constrained = any(not (keeps_values(user) or _is_pointwise(user)) for _, user in uses)
    return InputRole(node.name, any(_is_write_position(*use) for use in uses), vocabulary, constrained, table)


def _uses(start: Any, passes_on: Any) -> Iterator[tuple[Any, Any]]:
    """Pairs of a value that comes from `start`, and a node that reads it."""
    pending, seen = [start], {start}
    while pending:
        source = pending.pop()
        for user in source.users:
            if user.op == "call_function" and not is_in_group(user, "SHAPE_READERS"):
                yield source, user
                if user not in seen and passes_on(user):
                    seen.add(user)
                    pending.append(user)


def _is_write_position(source: Any, user: Any) -> bool:
    """Whether `user` writes at `source`, or compares it with a range to make the mask of such a write."""
    first = user.args[0] if user.args else None
    if is_in_group(user, "COMPARISONS"):
        return any(is_in_group(_origin(other), "RANGES") for other in user.all_input_nodes if other is not source)
    if first is source or not isinstance(first, torch.fx.Node):
        return False
    if is_in_group(user, "INDEXED_WRITES"):
        given = ops.bind(ops.name_of(user.target), user.args, user.kwargs)
        index = [given.get(name) for name in _POSITION_ARGUMENTS]
        return source in torch_internals.tree_leaves(index) and _origin(first).op == "placeholder"
    return is_in_group(user, "PART_VIEWS") and any(is_in_group(reader, "OVERWRITES") for reader in user.users)


def _origin(node: Any) -> Any:
    while node.op == "call_function" and (keeps_values(node) or is_in_group(node, "INDEXED_WRITES")):
        node = node.all_input_nodes[0]
    return node


def _is_integral(node: Any) -> bool:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
    return isinstance(value, torch.SymInt)


def keeps_values(node: Any) -> bool:
    overload = torch_internals.overload_of(node.target)
    return overload is not None and (overload.is_view or is_in_group(node, "VALUE_COPIES"))


def _keeps_ids(node: Any) -> bool:
    return keeps_values(node) or is_in_group(node, "ID_PADS")


def _is_pointwise(node: Any) -> bool:
    overload = torch_internals.overload_of(node.target)
    return overload is not None and torch.Tag.pointwise in overload.tags and bool(node.all_input_nodes)
