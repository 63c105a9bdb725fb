"""Changes a program as its rules say, before it is planned."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from engine.conditions.frame import Frame
from engine.errors import LimitError, first_line
from engine.facts import torch_internals
from engine.facts.graph import Graph, GraphSource
from engine.facts.nodes import Call, Support
from engine.facts.program import checks_metadata
from engine.facts.tensors import MetaTensor
from engine.planning import carried
from engine.planning.verdicts import finding_of
from engine.process import collector_paused
from engine.rewriting import weights
from engine.rewriting.building.builder import FxBuilder, FxTensor
from engine.rewriting.strides import Strides, store_buffers_plainly
from engine.rewriting.widening import widen
from engine.rules.rulebook import Firing, Rulebook, failure

# A replacement may complete another rule's pattern, and so travel along a chain of ops, one each round. No rule is
# applied to what it made itself, so the rounds end long before this.
_ROUNDS = 200
_aten = torch.ops.aten


def rewrite(program: Any, book: Rulebook, support: Support) -> None:
    """Makes each `widen:` and `replace:`."""
    _widen(program, book, support)
    store_buffers_plainly(program)
    for _ in range(_ROUNDS):
        if not _round(program, book, support, of_sizes=False):
            return


def rewrite_sizes(program: Any, book: Rulebook, support: Support) -> bool:
    """Makes the replacements that wait until a size would reach a delegate's edge. Says whether there were any."""
    return _round(program, book, support, of_sizes=True)


def _widen(program: Any, book: Rulebook, support: Support) -> None:
    wanted = [
        r for r in book.compiled if r.rule.spec.widen and (r.rule.spec.verdict == "repair" or book.fixes(r.rule.id))
    ]
    for rule in wanted:
        calls = [call for call in Graph(GraphSource.of(program, book.environment, support)).calls if not call.branch]
        covered = (c for c in calls if rule.covers(c.target_name) and not checks_metadata(c.fx))
        if found := next(((c, f) for c in covered for f in book.apply(rule, c, c.target_name) if f.applied), None):
            widen(program, getattr(torch, str(rule.rule.spec.widen)))
            reason = f"the method's {rule.rule.spec.widen} is widened; its inputs and outputs keep their dtypes"
            carried.attach(found[0].fx, [replace(finding_of(found[1]), reason=reason)])


@collector_paused()
def _round(program: Any, book: Rulebook, support: Support, of_sizes: bool) -> bool:
    graph, changed = Graph(GraphSource.of(program, book.environment, support), sizes_cross_edges=of_sizes), False
    earlier, erased, strides = carried.findings_in(program.graph), set[Any](), Strides()
    # From the outputs back, so that a long pattern is found before a part of it is replaced.
    for call in reversed(graph.calls):
        if call.branch or call.fx in erased:
            continue
        done = {finding.rule for finding in earlier.get(call.fx, ())}
        if firing := next(_due(book, call, done), None):
            sources = call.fx.all_input_nodes
            touched = _replace(program, call, firing, strides)
            erased |= _erase_unused(program.graph, [*sources, *touched])
            changed = True
    if changed:
        strides.pass_on(program.graph)
        weights.drop_unused(program, {value.fx for value in graph.inputs if value.readers})
        program.graph_module.recompile()
    return changed


def _due(book: Rulebook, call: Call, done: set[str]) -> Iterator[Firing]:
    """The last rule first, since it wins."""
    for rule in reversed(book.rules_for("node", call.target_name)):
        if rule.changes_graph and rule.rule.id not in done and rule.covers_module(call.module_path):
            firings = book.apply(rule, call, call.target_name)
            yield from (firing for firing in firings if firing.applied and firing.branch.replace)


def _replace(program: Any, call: Call, firing: Firing, strides: Strides) -> list[Any]:
    """Each result's own node becomes its last new op, so that its users and the signature stay as they are."""
    tracer, root = FxBuilder(call, functools.partial(weights.add_constant, program)), call.fx
    try:
        assert firing.branch.replace is not None
        built = firing.branch.replace(Frame(firing.subject(tracer, tracer.seen)))
        several = isinstance(root.meta["val"], list | tuple)
        parts = {user: built[user.args[1]] for user in root.users if user.users} if several else {root: built}
        lasts = {old: _fitted(tracer, old.meta["val"], new).fx for old, new in parts.items()}
    except LimitError:
        raise
    except Exception as error:
        carried.attach(root, [finding_of(failure(firing.rule, f"in its `replace:` ({first_line(error)})"))])
        return tracer.added
    for node in [*lasts, *tracer.added]:
        carried.attach(node, [finding_of(firing)], call.target_name)
    for old, last in lasts.items():
        old.target, old.args, old.kwargs = last.target, last.args, last.kwargs
        strides.update(old, last.meta["val"])
    return [root, *root.users, *tracer.added] if several else tracer.added


def _fitted(tracer: FxBuilder, old: Any, result: Any) -> FxTensor:
    """A new node with the old result's shape and dtype."""
    result = tracer.seen(result)
    if not isinstance(result, FxTensor) or result.is_size or not torch.is_tensor(old):
        raise TypeError("it must give a tensor for each that the op gives")
    # Two ways to a dynamic size seldom give the same expression, so those are compared at the example.
    sizes = [[getattr(size, "example", size) for size in MetaTensor(meta).shape] for meta in (result.meta, old)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"it gives shape {list(result.meta.shape)} for {list(old.shape)}")
    if result.meta.dtype != old.dtype:
        result = result.apply(_aten._to_copy.default, dtype=old.dtype)
    is_new = result.fx in tracer.added and torch_internals.overload_of(result.fx.target)
    return result if is_new else result.apply(_aten.clone.default, memory_format=torch.contiguous_format)


def _erase_unused(graph: Any, candidates: list[Any]) -> set[Any]:
    """And what only they read. A check of a tensor's metadata does not keep the tensor."""
    erased = set()
    while candidates:
        node = candidates.pop()
        if node not in erased and node.op == "call_function" and all(map(checks_metadata, node.users)):
            candidates += node.all_input_nodes
            for unused in [*node.users, node]:
                graph.erase_node(unused)
                erased.add(unused)
    return erased
