"""Answers ExecuTorch's question of which ops not to decompose.

It asks before there is a graph to partition. An op that is kept whole and then left outside Core ML seldom has a
kernel, so we keep only the calls that a forecast puts inside.

The answer is a list of ops. Where calls of one op differ, it also has a filter, and ExecuTorch then decomposes the
other ops and asks a second time. It calls that path unreliable, so a filter is given only when a list will not do.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from engine import torch_internals
from engine.backend.executorch import internals
from engine.backend.executorch.forecast import Forecast, Forecaster
from engine.graph.planning.layout import Layout
from engine.graph.rewriting.rewriter import Rewriter
from engine.process_settings import collector_paused

NodeFilter = Callable[[torch.fx.Node], bool]


@dataclass(frozen=True)
class Answer:
    ops: list[Any]
    filter: NodeFilter | None


def first_answer(program: Any, forecaster: Forecaster, rewriter: Rewriter | None) -> Answer:
    """Chooses the ops to keep whole. Without a `rewriter`, the program is the user's own, and stays as it is."""
    forecast = _prepare(program, forecaster, rewriter) if rewriter else _forecast(program, forecaster)
    if forecast.is_certain():
        return _answer(forecast, forecast.optimistic)
    # Only the real pieces can settle it, so a copy is decomposed as a dry run.
    dry_run = _forecast(internals.decompose_except(program, forecast.kept_ops(forecast.optimistic)), forecaster)
    if rewriter and dry_run.splits_a_size() and rewriter.rewrite_sizes(program):
        # The dry run no longer describes the program, so the choice is left to the second answer.
        return _answer(forecast, forecast.optimistic, with_filter=True)
    return _answer(dry_run, dry_run.conservative)


def second_answer(program: Any, forecaster: Forecaster, rewriter: Rewriter) -> Answer:
    """Answers again after the other ops were decomposed. This answer is final, so it uses the conservative layout."""
    forecast = _prepare(program, forecaster, rewriter)
    answer = _answer(forecast, forecast.conservative, with_filter=True)
    _turn_views_into_copies(program)
    return answer


@collector_paused()
def _forecast(program: Any, forecaster: Forecaster) -> Forecast:
    return Forecast(forecaster, internals.source_of_program(program, forecaster.evaluator.rulebook.environment))


def _prepare(program: Any, forecaster: Forecaster, rewriter: Rewriter) -> Forecast:
    """Makes a forecast, makes the rewrites that depend on it, and attaches its findings to the graph."""
    forecast = _forecast(program, forecaster)
    if forecast.splits_a_size() and rewriter.rewrite_sizes(program):
        forecast = _forecast(program, forecaster)
    if rewriter.rewrite_outside(program, forecast.outside()):
        forecast = _forecast(program, forecaster)
    forecast.attach_findings()
    return forecast


def _answer(forecast: Forecast, layout: Layout, with_filter: bool = False) -> Answer:
    kept, ops = forecast.kept(layout), forecast.kept_ops(layout)
    calls_differ = any(fx.target in ops and fx not in kept for fx in layout.decisions)
    if not (with_filter or calls_differ):
        return Answer(ops, None)
    return Answer(ops, weakref.WeakSet(fx for fx in kept if not _passes_number_as_tensor(fx)).__contains__)


def _passes_number_as_tensor(fx: Any) -> bool:
    """A few of torch's ops allow that, as in `x // 2`. The substitute for a call that passes a filter does not."""
    arguments = zip(torch_internals.schema(fx.target).arguments, fx.args, strict=False)
    return any(
        str(declared.real_type) == "Tensor" and not torch.is_tensor(getattr(given, "meta", {}).get("val"))
        for declared, given in arguments
    )


def _turn_views_into_copies(program: Any) -> None:
    """ExecuTorch will replace each kept call with a substitute that has other strides, on which a view may fail."""
    for fx in program.graph.nodes:
        if getattr(fx.target, "is_view", False):
            copies = [op for op in torch_internals.edge_forms(fx.target) if not internals.libraries().decomposes(op)]
            fx.target = copies[0] if copies else fx.target
    program.graph_module.recompile()
