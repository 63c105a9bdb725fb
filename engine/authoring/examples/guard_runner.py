"""A guard's example that is written in MIL: the program that the pass is about to see."""

from __future__ import annotations

from typing import Any

import coremltools as ct
from coremltools.converters.mil.mil import Program

from engine.authoring.examples.builder import BuiltExample
from engine.backend.coreml import internals
from engine.backend.coreml.facts import MilOp, MilProgram
from engine.backend.coreml.function_runner import MilInputs, precision_of
from engine.backend.coreml.passes.guards import GuardedPasses, PassObserver
from engine.backend.coreml.passes.validation import changed_by_pass
from engine.errors import EngineError, first_line
from engine.graph.planning.records import Finding
from engine.graph.planning.verdicts import finding_of
from engine.language.rules.format import PARTITIONING, SAVING
from engine.language.rules.rulebook import Rulebook


def run_guarded(example: BuiltExample, book: Rulebook, points: list[str]) -> tuple[list[Finding], str | None]:
    """The findings at these points, and what went wrong in the passes that ran."""
    function, program = example.build_mil(), Program()
    if PARTITIONING in points:
        return _before_partitioning(function, book), None
    program.add_function("main", function)
    inputs = MilInputs.of(function.inputs, {name: given.tensor for name, given in example.inputs.items()})
    original = example.build_mil()
    reruns = inputs.reruns(original, precision_of(function))
    before, passes = inputs.run(function), GuardedPasses(book, PassObserver())
    pipeline = ct.PassPipeline([point for point in points if point != SAVING], internals.LAST_PIPELINE)
    try:
        passes.run_pipeline(program, pipeline)
        problem = changed_by_pass(inputs.run(function), before, function, reruns)
    except EngineError:
        raise
    except Exception as error:
        problem = first_line(error, 100)
    finally:
        internals.forget_scratch_names()
    return [finding for _, finding in passes.outcome.findings], problem


def _before_partitioning(function: Any, book: Rulebook) -> list[Finding]:
    program = MilProgram(book.environment, function)
    ops = [MilOp(program, operation) for operation in function.operations if operation.op_type != "const"]
    pairs = [(rule, op) for rule in book.guards(PARTITIONING) for op in ops if rule.covers(op.op)]
    return [finding_of(firing) for rule, op in pairs for firing in book.apply(rule, op, op.op, PARTITIONING)]
