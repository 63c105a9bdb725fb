"""Applies the rules' `widen:` and `replace:` to a program, before it is planned."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from engine import limits, torch_internals
from engine.errors import LimitError, first_line
from engine.graph import ops
from engine.graph.facts.declarations import ContextRead
from engine.graph.facts.graph import Graph, GraphSource
from engine.graph.facts.nodes import Call, Support
from engine.graph.facts.tensors import SYMBOLIC, MetaTensor
from engine.graph.planning import node_metadata
from engine.graph.planning.verdicts import finding_of
from engine.graph.program import checks_metadata
from engine.graph.rewriting import stored_tensors
from engine.graph.rewriting.builder import FxTensor, ReplacementBuilder, origin_of
from engine.graph.rewriting.mutable_graph import EditableGraph
from engine.graph.rewriting.strides import Strides, store_buffers_plainly
from engine.graph.rewriting.validation import Replacement
from engine.graph.rewriting.wider_dtype import widen
from engine.language.expressions.frame import Frame
from engine.language.rules.rulebook import Firing, Rulebook, failure, rejection
from engine.numerics.equivalence import Mismatch
from engine.process_settings import collector_paused

_aten = torch.ops.aten
Validator = Callable[[Replacement], Mismatch | None]


@dataclass(frozen=True)
class Rewriter:
    rulebook: Rulebook
    support: Support
    # Without one, a replacement is trusted once its shapes are right.
    validator: Validator | None = None

    def rewrite(self, program: Any) -> None:
        self._widen(program)
        store_buffers_plainly(program)
        _Worklist(self, program, sizes_cross_edges=False).run()

    def rewrite_sizes(self, program: Any) -> bool:
        """Makes the replacements that wait until a size would reach a delegate's edge. Says whether there were any."""
        return _Worklist(self, program, sizes_cross_edges=True).run()

    def rewrite_outside(self, program: Any, outside: Collection[Any]) -> bool:
        """Repairs ExecuTorch's own kernels for the FX nodes that run outside Core ML. Says whether any needed it."""
        rules = [rule for rule in self.rulebook.compiled if rule.repairs_portable_kernel]
        covered = {fx for fx in outside if any(rule.covers(ops.name_of(fx.target)) for rule in rules)}
        return bool(covered) and _Worklist(self, program, sizes_cross_edges=False, outside=covered).run()

    def _widen(self, program: Any) -> None:
        rulebook = self.rulebook
        for rule in rulebook.compiled:
            spec = rule.rule.spec
            if not spec.widen or not (spec.verdict == "repair" or rulebook.fixes(spec.id)):
                continue
            calls = Graph(GraphSource.of(program, rulebook.environment, self.support)).calls
            covered = (c for c in calls if not c.branch and rule.covers(c.target_name) and not checks_metadata(c.fx))
            if found := next(
                ((c, f) for c in covered for f in rulebook.apply(rule, c, c.target_name) if f.applied), None
            ):
                widen(program, getattr(torch, spec.widen))
                reason = f"the method's {spec.widen} is widened; its inputs and outputs keep their dtypes"
                node_metadata.attach(found[0].fx, [replace(finding_of(found[1]), reason=reason)])


class _Latest:
    """Orders a heap of nodes from the outputs back, so that a long pattern is found before a part of it is replaced."""

    __slots__ = ("fx",)

    def __init__(self, fx: Any) -> None:
        self.fx = fx

    def __lt__(self, other: _Latest) -> bool:
        return bool(other.fx < self.fx)


class _Worklist:
    """Visits each call once, and again whenever a node that the rules read for it has changed."""

    def __init__(
        self, rewriter: Rewriter, program: Any, sizes_cross_edges: bool, outside: Collection[Any] = ()
    ) -> None:
        """With `outside`, only those nodes are visited, and only by the rules for portable kernels."""
        self._rulebook, self._validator, self._program = rewriter.rulebook, rewriter.validator, program
        source = GraphSource.of(program, self._rulebook.environment, rewriter.support)
        self._graph = EditableGraph(source, sizes_cross_edges)
        self._graph.outside = self._outside = outside
        self._weights_in_use = {value.fx for value in self._graph.inputs if value.readers}
        self._heap: list[_Latest] = []
        self._queued: set[Any] = set()
        # For each node, the calls whose latest evaluation read it.
        self._dependents: dict[Any, set[Any]] = defaultdict(set)
        self._applied: Counter[Any] = Counter()
        self._most = limits.REPLACEMENTS + limits.REPLACEMENTS_A_NODE * len(self._graph.calls)

    @collector_paused()
    def run(self) -> bool:
        """Says whether any rule fired."""
        self._queue(self._graph.call_at)
        while self._heap:
            fx = heapq.heappop(self._heap).fx
            self._queued.remove(fx)
            if (call := self._graph.call_at.get(fx)) is not None:
                self._visit(call)
        if self._applied:
            stored_tensors.drop_unused(self._program, self._weights_in_use)
            self._program.graph_module.recompile()
            for branch in {fx.graph for fx in self._outside} - {self._program.graph}:
                branch.owning_module.recompile()
        return bool(self._applied)

    def _queue(self, nodes: Iterable[Any]) -> None:
        for fx in nodes:
            call = None if fx in self._queued else self._graph.call_at.get(fx)
            if call is not None and (fx in self._outside if self._outside else not call.branch):
                self._queued.add(fx)
                heapq.heappush(self._heap, _Latest(fx))

    def _visit(self, call: Call) -> None:
        log: dict[ContextRead, None] = {}
        self._graph.context_log = log
        try:
            firing = self._due(call)
            built = firing and self._build(call, firing)
        finally:
            self._graph.context_log = None
        subjects = {subject for subject, _, _ in log}
        for subject in subjects:
            self._dependents[subject.fx].add(call.fx)
            if producer := getattr(subject, "made_by", None):
                self._dependents[producer.fx].add(call.fx)
        if firing and built:
            self._count(firing)
            self._finish(call, firing, *built, subjects)

    def _due(self, call: Call) -> Firing | None:
        """The last rule that fits wins. None is applied to a node that it has made itself, or has failed on."""
        rules = [rule for rule in self._rulebook.rules_for("node", call.target_name) if rule.changes_graph]
        rules = [rule for rule in rules if rule.repairs_portable_kernel == bool(self._outside)]
        done = node_metadata.rules_on(call.fx)
        for rule in reversed(rules):
            if rule.rule.id not in done and rule.covers_module(call.module_path):
                for firing in self._rulebook.apply(rule, call, call.target_name):
                    if firing.applied and firing.branch.replace:
                        return firing
        return None

    def _count(self, firing: Firing) -> None:
        self._applied[firing.rule] += 1
        if self._applied.total() > self._most:
            (rule, count), *others = self._applied.most_common(3)
            partners = "".join(f", and {other.rule.id} {times:,} times" for other, times in others)
            problem = f"rule {rule.rule.id} never settles: it has been applied {count:,} times{partners}"
            raise LimitError(rule.rule.where(), f"{problem}. Narrow its `when`, so that it stops matching new nodes")

    def _build(self, call: Call, firing: Firing) -> tuple[ReplacementBuilder, dict[Any, Any] | Firing]:
        """Adds the new nodes. Gives the new node for each old result, or else the rule's failure."""
        builder, root = ReplacementBuilder(call, self._add_constant), call.fx
        try:
            assert firing.branch.replace is not None
            built = firing.branch.replace(Frame(firing.subject(builder, builder.operand)))
            several = isinstance(root.meta["val"], list | tuple)
            parts = {user: built[user.args[1]] for user in root.users if user.users} if several else {root: built}
            return builder, {old: _fitted(builder, old.meta["val"], new).fx for old, new in parts.items()}
        except LimitError:
            raise
        except Exception as error:
            return builder, failure(firing.rule, f"in its `replace:` ({first_line(error)})")

    def _add_constant(self, name: str, tensor: torch.Tensor, example: Any) -> Any:
        fx = stored_tensors.add_constant(self._program, name, tensor, example)
        self._graph.add_weight(fx, tensor)
        self._weights_in_use.add(fx)
        return fx

    def _finish(
        self,
        call: Call,
        firing: Firing,
        builder: ReplacementBuilder,
        results: dict[Any, Any] | Firing,
        subjects: set[Any],
    ) -> None:
        root, sources, strides = call.fx, call.fx.all_input_nodes, Strides()
        matched = {root, *(each.fx for each in self._rulebook.matched_nodes(firing))}
        if isinstance(results, dict) and self._validator and not firing.branch.precomputes:
            visited = {producer.fx for subject in subjects if (producer := getattr(subject, "made_by", None))}
            rule, assumes = firing.rule.rule.id, firing.branch.assumes
            replacement = Replacement(self._graph, rule, assumes, results, builder.added, matched, visited)
            if mismatch := self._validator(replacement):
                results = rejection(firing.rule, "replace", call.label, mismatch)
        if isinstance(results, Firing):
            node_metadata.attach(root, [finding_of(results)])
            _erase_unused(root.graph, list(builder.added), within=set(builder.added))
            self._queue([root])  # An earlier rule may fit too.
            return
        _keep_origins(builder.added, matched - {root})
        for node in [*results, *builder.added, *_users_of_size(root)]:
            node_metadata.attach(node, [finding_of(firing)], call.target_name)
        leftovers = [*sources, *builder.added, *([] if root in results else [root, *root.users])]
        # Each old result's node becomes its last new op, so that its users and the signature stay as they are.
        for old, last in results.items():
            old.target, old.args, old.kwargs = last.target, last.args, last.kwargs
            # The graph's shapes, assertions and bindings know a size by the old node's expression.
            if torch.is_tensor(old.meta["val"]) and not old.meta.get("unbacked_bindings"):
                strides.update(old, last.meta["val"])
        erased = _erase_unused(root.graph, leftovers)
        changed = [*builder.added, *results, *strides.pass_on()]
        for fx in self._graph.update(changed, erased):
            self._queue([fx, *self._dependents.pop(fx, ())])


def _keep_origins(added: Iterable[Any], matched: set[Any]) -> None:
    """A layer that is rebuilt on its own inputs stays in its module, so that rules for that module still find it."""
    for new, old in itertools.product(added, sorted(matched)):
        if new.target == old.target and set() < set(new.all_input_nodes) <= set(old.all_input_nodes):
            new.meta |= origin_of(old)


def _users_of_size(fx: Any) -> list[Any]:
    """The ops on tensors that a size ends in. They carry its findings, since tracing makes each size's node anew."""
    if not isinstance(fx.meta.get("val"), SYMBOLIC):
        return []
    users = [user for user in fx.users if user.op == "call_function"]
    tensors = [user for user in users if not isinstance(user.meta.get("val"), SYMBOLIC)]
    return tensors + [further for user in users for further in _users_of_size(user)]


def _fitted(builder: ReplacementBuilder, old: Any, result: Any) -> FxTensor:
    """A new node with the old result's shape and dtype, or a new size for a size."""
    result = builder.operand(result)
    if isinstance(old, torch.SymInt):
        if not isinstance(result, FxTensor) or not isinstance(result.meta, torch.SymInt):
            raise TypeError("it must give a dynamic size, as the op does")
        return result if result.fx in builder.added else result + 0
    if not isinstance(result, FxTensor) or result.is_size or not torch.is_tensor(old):
        raise TypeError("it must give a tensor for each that the op gives")
    if _comparable_shape(result.meta) != _comparable_shape(old):
        raise ValueError(f"it gives shape {list(result.meta.shape)} for {list(old.shape)}")
    if result.meta.dtype != old.dtype:
        result = result.apply(_aten._to_copy.default, dtype=old.dtype)
    is_new = result.fx in builder.added and torch_internals.overload_of(result.fx.target)
    return result if is_new else result.apply(_aten.clone.default, memory_format=torch.contiguous_format)


def _comparable_shape(meta: Any) -> list[Any]:
    """Two ways to a dynamic size seldom give one expression, so it is its example, or None if it depends on data."""
    return [
        None if torch_internals.has_free_unbacked_symbols(own) else getattr(size, "example", size)
        for own, size in zip(meta.shape, MetaTensor(meta).shape, strict=True)
    ]


def _erase_unused(graph: Any, candidates: list[Any], within: set[Any] | None = None) -> set[Any]:
    """Erases the candidates that have no user, and then the nodes that only they read, if those are `within`.

    An assertion on a tensor's metadata does not count as a user.
    """
    erased = set()
    while candidates:
        node = candidates.pop()
        if node in erased or node.op != "call_function" or (within is not None and node not in within):
            continue
        if all(map(checks_metadata, node.users)):
            candidates += node.all_input_nodes
            for unused in [*node.users, node]:
                graph.erase_node(unused)
                erased.add(unused)
    return erased
