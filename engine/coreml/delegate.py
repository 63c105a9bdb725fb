"""The conversion of one delegate: guarded, and tried again without any pass that fails."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from engine import hooks
from engine.coreml import internals, specs
from engine.coreml.float16.fitting import Float16Fitter, Float16Overrides
from engine.coreml.passes.drafts import draft_guard
from engine.coreml.passes.guards import ConversionLog, Float16Hook, GuardedPasses, OpLocation, PassObserver
from engine.coreml.passes.validation import PassFault, PassValidator, PerPassValidator
from engine.errors import EngineError, LoweringError, first_line
from engine.planning.records import MEASURED, PASS_CHANGES_VALUES, PASS_CRASH, Evidence, Finding
from engine.rules.rulebook import Rulebook

_HELP = "No rule foresaw this. `engine check MODEL --draft-rules FILE` writes one for it."
_MOST_LEFT_OUT = 12


class ConversionCrash(LoweringError):
    """coremltools fails on a delegate, and leaving passes out does not help."""


@dataclass(frozen=True)
class DelegateContext:
    """What a delegate's conversion needs of the lowering around it."""

    # The program's own weights, by name. Passes write into the delegate's copies.
    weights: Mapping[str, torch.Tensor]
    # For the delegate's program, the values of its inputs and state in each sample call, by name.
    samples: Callable[[Any], list[dict[str, torch.Tensor]]]
    # A MIL op in the user's terms.
    describe: Callable[[OpLocation], str]
    report: Callable[[ConversionLog], None]
    choices: Float16Overrides = field(default_factory=Float16Overrides)


class DelegateConversion:
    """Travels to the backend in the metadata of the delegate's nodes."""

    def __init__(self, book: Rulebook, around: DelegateContext, net: bool, explains: bool = False) -> None:
        self._book, self._net, self._explains = book, net, explains
        self._around: DelegateContext | None = around
        self._choices = around.choices
        self._left_out: dict[str, tuple[OpLocation, Finding]] = {}
        # Passes that change values, but without which nothing converts.
        self._excused: dict[str, tuple[OpLocation, Finding]] = {}

    def __deepcopy__(self, memo: object) -> DelegateConversion:
        return self

    def convert(self, program: Any, compile_specs: list[Any], skip_load: bool = True) -> Any:
        # The lowered program keeps its nodes, and must not keep the whole lowering alive through them.
        around, self._around = self._around, None
        _declare_settled_sizes_static(program)
        if specs.is_enumerated(compile_specs):
            _declare_ids_as_int32(program)
        measures = around and (self._net or any(map(self._book.fixes, MEASURED)))
        samples = functools.cache(lambda: around.samples(program)) if around and measures else None
        attempt = functools.partial(self._convert_once, program, compile_specs, samples=samples, skip_load=skip_load)
        if around and samples and self._net:
            model, outcome = self._convert_over_net(program, attempt, lambda: next(iter(samples()), {}), around)
        else:
            model, outcome = attempt(PassObserver())
        if around:
            around.report(outcome)
            specs.strike_passes(compile_specs, outcome.skipped)
        return model

    def _convert_once(
        self, program: Any, given: list[Any], watcher: PassObserver, samples: Any = None, skip_load: bool = True
    ) -> tuple[Any, ConversionLog]:
        fitting = Float16Fitter(self._book, self._choices, samples, specs.allows_neural_engine(given))
        passes = self.guarded(watcher, fitting, specs.compute_units_of(given))
        return internals.convert(program, given, passes.run_pipeline, skip_load), passes.outcome

    def guarded(
        self, watcher: PassObserver, narrowing: Float16Hook | None = None, units: str | None = None
    ) -> GuardedPasses:
        """Without the passes that have been found at fault."""
        return GuardedPasses(self._book, watcher, self._left_out, self._explains, narrowing, units)

    def _convert_over_net(
        self, program: Any, attempt: Callable[[PassObserver], Any], given: Any, around: DelegateContext
    ) -> Any:
        net = PassValidator(given)
        while True:
            try:
                model, outcome = attempt(net)
                break
            except EngineError:
                raise
            except PassFault as fault:
                if len(self._left_out) >= _MOST_LEFT_OUT:
                    raise ConversionCrash(
                        f"{_MOST_LEFT_OUT} MIL passes fail on this model; the last: {fault}"
                    ) from None
                self._left_out[fault.name] = OpLocation.of(fault.op), _finding(fault, self._book)
            except Exception as error:
                if isinstance(net, PerPassValidator) and not self._excuse_last():
                    raise self._crash(error, around) from error
            _restore_weights(program, around.weights)
            net = PerPassValidator(given, self._excused)
        outcome.findings += [*self._left_out.values(), *self._excused.values()]
        outcome.notes += [f"its MIL passes were not checked, since {net.unchecked}"] if net.unchecked else []
        return model, outcome

    def _excuse_last(self) -> bool:
        """Takes back the last pass that was left out for its values, since the conversion seems to need it."""
        for name, (place, finding) in reversed(self._left_out.items()):
            if finding.rule == PASS_CHANGES_VALUES:
                reason = finding.reason.replace(", so it is left out", ", and nothing converts without it")
                help_text = "Check the model with `engine verify`, and keep this op outside Core ML with a `cpu` rule."
                self._excused[name] = place, replace(finding, verdict="warn", reason=reason, help=help_text, draft=None)
                del self._left_out[name]
                return True
        return False

    def _crash(self, error: Exception, around: DelegateContext) -> ConversionCrash:
        first = next(iter(self._left_out.values()), None)
        place = first[0] if first else OpLocation.of(internals.op_at_fault(error))
        lines = [f"coremltools cannot convert {around.describe(place)}: {first_line(error)}"]
        lines += [f"Before that, {finding.reason}." for _, finding in self._left_out.values()]
        return ConversionCrash("\n".join([*lines, "A rule with the verdict `cpu` keeps an op outside Core ML."]))


def _finding(fault: PassFault, book: Rulebook) -> Finding:
    rule, did = (PASS_CRASH, "crashed") if fault.crashed else (PASS_CHANGES_VALUES, "changed the values")
    reason = f"{fault.name} {did} ({fault.problem}), so it is left out"
    if fault.name == internals.FLOAT16_PASS:
        return Finding(
            rule, None, "warn", f"{reason}, and the delegate computes in float32", None, [Evidence("reproduced")]
        )
    draft = draft_guard(fault, book.environment)
    return Finding(rule, None, "repair", reason, _HELP, [Evidence("reproduced")], draft=draft)


def _restore_weights(program: Any, weights: Mapping[str, torch.Tensor]) -> None:
    own = {**program.constants, **program.state_dict}
    for spec, fx in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        original, copy = weights.get(fx.meta.get(hooks.WEIGHT, "")), own.get(spec.target)
        if original is not None and copy is not None and 0 not in copy.stride():
            with torch.inference_mode():
                copy.copy_(original)


def _declare_settled_sizes_static(program: Any) -> None:
    """Where export has fixed a Dim.AUTO, ExecuTorch lists a range for the number. Each such size would be flexible."""
    for size in [size for size in program.range_constraints if str(size).isdigit()]:
        del program.range_constraints[size]


def _declare_ids_as_int32(program: Any) -> None:
    """The backend enumerates the shapes of no int64 input, though Core ML takes every such input as int32."""
    for fx in program.graph.find_nodes(op="placeholder"):
        if fx.name in program.graph_signature.user_inputs and getattr(fx.meta["val"], "dtype", None) == torch.int64:
            fx.meta["val"] = fx.meta["val"].to(torch.int32)
