"""What a model calls its outputs, and which of them are logits."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from engine.graph.inputs.input_roles import predicts_tokens
from engine.graph.op_groups import is_in_group
from engine.graph.program import returned_nodes

_NAMES_OF_SCORES = re.compile(r"logit|prob|score", re.IGNORECASE)
# With one tensor as their operand, these only move, shift or scale it.
_KEEPING_THE_ORDER = ("MOVES", "VALUE_COPIES", "MASK_SUMS", "MASK_SCALINGS")


def output_names(program: Any) -> list[str | None]:
    """Returns a name for each output, such as `logits` or `hidden_states[2]`. One of a plain tuple has none."""
    count, spec = len(returned_nodes(program)), program.call_spec.out_spec
    paths = list(_paths(spec, "")) if spec else []
    if len(paths) != count:
        return [None] * count
    return [None if re.fullmatch(r"[\[\]\d]*", path) else path.removeprefix(".") for path in paths]


def _paths(spec: Any, path: str) -> Iterator[str]:
    if spec.is_leaf():
        yield path
        return
    keys = _keys(spec)
    for position in range(spec.num_children):
        yield from _paths(spec.child(position), path + (f".{keys[position]}" if keys else f"[{position}]"))


def _keys(spec: Any) -> list[Any]:
    """A mapping lists its keys, a dataclass lists them in a first item, and a named tuple gives its class."""
    context = getattr(spec.context, "_fields", spec.context)
    for keys in (context[0], context) if isinstance(context, list | tuple) and context else ():
        if isinstance(keys, list | tuple) and len(keys) == spec.num_children:
            return list(keys)
    return []


def are_logits(program: Any, position: int, name: str | None) -> bool:
    """Whether an output's largest entry means something: it picks a token or a class.

    A name decides. Without one, a batch of rows from a product is taken for a classifier's.
    """
    node = returned_nodes(program)[position]
    if predicts_tokens(program, node):
        return True
    if name is not None:
        return bool(_NAMES_OF_SCORES.search(name))
    is_rows = node.meta["val"].ndim <= 2
    while len(node.all_input_nodes) == 1 and any(is_in_group(node, group) for group in _KEEPING_THE_ORDER):
        node = node.all_input_nodes[0]
    is_product = is_in_group(node, "PRODUCTS_BY_ROWS") or is_in_group(node, "PRODUCTS_BY_COLUMNS")
    return is_in_group(node, "SCORE_MAKERS") and (is_rows or not is_product)
