"""Changes a program as its rules say, before it is planned."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from engine.conditions.frame import Frame
from engine.errors import LimitError, first_line
from engine.executorch import carried, internals, weights
from engine.executorch.widening import widen
from engine.facts import ops, torch_internals
from engine.facts.graph import Graph
from engine.facts.nodes import Call
from engine.facts.tracing import Traced, Tracer
from engine.planning.verdicts import finding_of
from engine.process import collector_paused
from engine.rules.rulebook import Firing, Rulebook, failure

# A replacement may complete another rule's pattern. No rule is applied to what it made itself.
_ROUNDS = 4
_aten = torch.ops.aten


def rewrite(program: Any, book: Rulebook) -> None:
    """Makes each `widen:` and `replace:`, and each `rewrite:` but those of dynamic sizes."""
    _widen(program, book)
    for _ in range(_ROUNDS):
        if not _round(program, book, of_sizes=False):
            return


def rewrite_sizes(program: Any, book: Rulebook) -> bool:
    """These wait until a size would reach a delegate's edge, since a converter can infer more from a named size."""
    return _round(program, book, of_sizes=True)


def _widen(program: Any, book: Rulebook) -> None:
    wanted = [
        r for r in book.compiled if r.rule.spec.widen and (r.rule.spec.verdict == "repair" or book.fixes(r.rule.id))
    ]
    for rule in wanted:
        calls = [
            call for call in Graph(internals.source_of_program(program, book.environment)).calls if not call.branch
        ]
        covered = (c for c in calls if rule.covers(c.target_name) and not internals.checks_metadata(c.fx))
        if found := next(((c, f) for c in covered for f in book.apply(rule, c, c.target_name) if f.applied), None):
            widen(program, getattr(torch, str(rule.rule.spec.widen)))
            reason = f"the method's {rule.rule.spec.widen} is widened; its inputs and outputs keep their dtypes"
            carried.attach(found[0].fx, [replace(finding_of(found[1]), reason=reason)])


@collector_paused()
def _round(program: Any, book: Rulebook, of_sizes: bool) -> bool:
    graph, changed = Graph(internals.source_of_program(program, book.environment)), False
    earlier, erased = carried.findings_in(program.graph), set[Any]()
    # From the outputs back, so that a long pattern is found before a part of it is replaced.
    for call in reversed(graph.calls):
        if call.branch or call.fx in erased:
            continue
        done = {finding.rule for finding in earlier.get(call.fx, ())}
        if firing := next(_due(book, call, of_sizes, done), None):
            sources = call.fx.all_input_nodes
            touched = _replace(program, call, firing) if firing.branch.replace else _change_arguments(call, firing)
            erased |= _erase_unused(program.graph, [*sources, *touched])
            changed = True
    if changed:
        weights.drop_unused(program, {value.fx for value in graph.inputs if value.readers})
        program.graph_module.recompile()
    return changed


def _due(book: Rulebook, call: Call, of_sizes: bool, done: set[str]) -> Iterator[Firing]:
    """The last rule first, since it wins."""
    for rule in reversed(book.rules_for("node", call.target_name)):
        wanted = rule.changes_graph and rule.rule.id not in done and rule.covers_module(call.module_path)
        if wanted and call.reads_size_in(rule.rewrite) == of_sizes:
            firings = book.apply(rule, call, call.target_name)
            yield from (firing for firing in firings if firing.applied and (firing.branch.replace or rule.rewrite))


def _change_arguments(call: Call, firing: Firing) -> list[Any]:
    frame, fx = Frame(firing.subject(call, lambda value: value)), call.fx
    changes = {name: ops.as_argument(value(frame)) for name, value in firing.rule.rewrite.items()}
    fx.args, fx.kwargs = ops.with_arguments(call.target_name, fx.args, fx.kwargs, changes)
    carried.attach(fx, [finding_of(firing)])
    return []


def _replace(program: Any, call: Call, firing: Firing) -> list[Any]:
    """The call's own node becomes the last new op, so that its users and the program's signature stay as they are."""
    tracer, root = Tracer(call, functools.partial(weights.add_constant, program)), call.fx
    try:
        assert firing.branch.replace is not None
        last = _fitted(tracer, firing.branch.replace(Frame(firing.subject(tracer, tracer.seen)))).fx
    except LimitError:
        raise
    except Exception as error:
        carried.attach(root, [finding_of(failure(firing.rule, f"in its `replace:` ({first_line(error)})"))])
        return tracer.added
    for node in [root, *tracer.added]:
        carried.attach(node, [finding_of(firing)], call.target_name)
    root.target, root.args, root.kwargs = last.target, last.args, last.kwargs
    root.meta["val"] = last.meta["val"]
    return tracer.added


def _fitted(tracer: Tracer, result: Any) -> Traced:
    """A new node with the old result's shape and dtype, and with its strides, which a later view may count on."""
    old = tracer.call.fx.meta["val"]
    if not isinstance(result, Traced) or result.is_size or not torch.is_tensor(old):
        raise TypeError("it must give one tensor, for an op that gives one")
    if list(map(str, result.meta.shape)) != list(map(str, old.shape)):
        raise ValueError(f"it gives shape {list(result.meta.shape)} for {list(old.shape)}")
    if result.meta.dtype != old.dtype:
        result = tracer.add(_aten._to_copy.default, [result], {"dtype": old.dtype})
    order, dense = torch_internals.dims_by_stride(old), {"memory_format": torch.contiguous_format}
    has_readers = any(value.readers for value in tracer.call.makes)
    if has_readers and torch_internals.dims_by_stride(result.meta) != order:
        stored = tracer.add(_aten.clone.default, [tracer.add(_aten.permute.default, [result, order], {})], dense)
        result = tracer.add(_aten.permute.default, [stored, [order.index(dim) for dim in range(len(order))]], {})
    is_new = result.fx in tracer.added and torch_internals.overload_of(result.fx.target)
    return result if is_new else tracer.add(_aten.clone.default, [result], {})


def _erase_unused(graph: Any, candidates: list[Any]) -> set[Any]:
    """And what only they read. A check of a tensor's metadata does not keep the tensor."""
    erased = set()
    while candidates:
        node = candidates.pop()
        if node not in erased and node.op == "call_function" and all(map(internals.checks_metadata, node.users)):
            candidates += node.all_input_nodes
            for unused in [*node.users, node]:
                graph.erase_node(unused)
                erased.add(unused)
    return erased
