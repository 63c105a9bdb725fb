"""Perturbed and unrounded reruns of the calls so far, made only when an error is not negligible."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from engine.errors import first_line
from engine.graph.evaluation.eager import cloned
from engine.numerics.perturbation import perturbations
from engine.runtime.execution.delegates import EdgeFault
from engine.runtime.execution.runner import Runner
from engine.runtime.verification.buffers import match_buffers
from engine.runtime.verification.calls.eager import Eager, EagerResult, PinnedChoices, ValueKey
from engine.runtime.verification.calls.reference import Reference
from engine.runtime.verification.calls.schedule import MethodCall

Values = dict[ValueKey, Any]


class LazyRunner:
    """A runner with its own state, which runs the calls that it has missed when a result is requested."""

    def __init__(self, run: Callable[[MethodCall], Any]) -> None:
        self._run, self._done = run, 0
        self._latest: Any = None
        self.problem: str | None = None

    def latest(self, history: list[MethodCall], stateful: bool) -> Any:
        """Returns the result of the latest call, or None if it fails."""
        for call in history[self._done if stateful else max(self._done, len(history) - 1) :]:
            try:
                self._latest = self._run(call)
            except Exception as error:  # A perturbed value may become an index that is out of range.
                self._latest, self.problem = None, first_line(error, 100)
        self._done = len(history)
        return self._latest


class ProgramReruns:
    def __init__(self, reference: Reference, runner: Runner, precision: str) -> None:
        self._reference, self._runner, self._precision = reference, runner, precision
        self._history: list[MethodCall] = []
        self._stateful = False
        # Why the latest perturbed run failed, if it did.
        self.problem: str | None = None
        # The perturbed runners by number. They depend only on the calls and their picks, not on the lowered program.
        self.perturbed_runners: dict[int, LazyRunner] = {}
        self._unrounded: tuple[Runner, LazyRunner] | None = None

    def add(self, call: MethodCall, stateful: bool) -> None:
        # Eager's results would keep every call's buffers alive.
        self._history.append(replace(call, wanted=EagerResult({}, {}, [])))
        self._latest, self._stateful = call, stateful

    def perturbed(self, strong: bool = False) -> Iterator[Values]:
        """Yields eager's values for the latest call under each perturbation in turn."""
        for perturbation in perturbations(self._precision, strong):
            if perturbation.number not in self.perturbed_runners:
                self.perturbed_runners[perturbation.number] = LazyRunner(
                    partial(_run_eager, Eager(self._reference, perturbation))
                )
            lazy = self.perturbed_runners[perturbation.number]
            result = lazy.latest(self._history, self._stateful)
            self.problem = None if result else lazy.problem
            if result:
                yield result.values

    def unrounded(self) -> Values:
        """Returns the lowered program's values for the latest call, computed without rounding to float16."""
        call = self._latest
        if self._unrounded is None:
            widened = self._runner.widened()
            self._unrounded = widened, LazyRunner(lambda each: run_lowered(widened, each.method, each.inputs))
        runner, lazy = self._unrounded
        result = lazy.latest(self._history, self._stateful)
        return keyed_values(runner, self._reference.programs[call.method], call, *result) if result else {}


def _run_eager(eager: Eager, call: MethodCall) -> EagerResult:
    return eager(call.method, call.inputs, choose=PinnedChoices(call.picks))


def run_lowered(runner: Runner, method: str, inputs: list[Any]) -> tuple[list[Any], list[Any]]:
    """Returns the outputs, and the inputs after any mutation."""
    copies = [cloned(value) for value in inputs]
    return runner(method, copies), copies


def keyed_values(runner: Runner, program: Any, call: MethodCall, outputs: list[Any], inputs: list[Any]) -> Values:
    """Returns a lowered call's values under the same keys as eager's."""
    wanted = call.wanted.values
    count = sum(place.kind == "output" for place in wanted)
    # A file returns the inputs that it writes too, before the outputs.
    if not count <= len(outputs) <= count + len(inputs):
        raise EdgeFault(f"the lowered program returns {len(outputs)} values, and the model {count}")
    values = {ValueKey("output", n): value for n, value in enumerate(outputs[len(outputs) - count :])}
    values |= {ValueKey("input", n): value for n, value in enumerate(inputs)}
    buffers = {place.key: value for place, value in wanted.items() if place.kind == "buffer"}
    held = match_buffers(program, buffers, runner.state_values(call.method))
    return values | {ValueKey("buffer", name): each.value for name, each in held.items()}
