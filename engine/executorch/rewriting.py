"""Changes a program as its rules say, before it is planned."""

from __future__ import annotations

from typing import Any

from engine.conditions.frame import Frame
from engine.executorch import carried, internals
from engine.facts import ops
from engine.facts.graph import Graph
from engine.planning.verdicts import finding_of
from engine.rules.rulebook import Rulebook


def rewrite_arguments(program: Any, book: Rulebook) -> bool:
    """Makes each `rewrite:` but those of dynamic sizes. Says whether there was one."""
    return _rewrite(program, book, of_sizes=False)


def rewrite_sizes(program: Any, book: Rulebook) -> bool:
    """These wait until a size would reach a delegate's edge, since a converter can infer more from a named size."""
    return _rewrite(program, book, of_sizes=True)


def _rewrite(program: Any, book: Rulebook, of_sizes: bool) -> bool:
    graph, changed = Graph(internals.source_of_program(program, book.environment)), False
    for call in graph.calls:
        for rule in book.rules_for("node", call.target_name) if not call.branch else ():
            if rule.rewrite and rule.covers_module(call.module_path) and call.reads_size_in(rule.rewrite) == of_sizes:
                for firing in [firing for firing in book.apply(rule, call, call.target_name) if firing.applied][:1]:
                    changes = {name: value(Frame(call)) for name, value in rule.rewrite.items()}
                    fx = call.fx
                    fx.args, fx.kwargs = ops.with_arguments(call.target_name, fx.args, fx.kwargs, changes)
                    carried.attach(fx, [finding_of(firing)])
                    changed = True
    if changed:
        for call in reversed(graph.calls):
            if call.result and call.result.is_size and not call.fx.users and not call.branch:
                program.graph.erase_node(call.fx)
        program.graph_module.recompile()
    return changed
