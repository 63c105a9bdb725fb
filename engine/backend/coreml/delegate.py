"""Converts one delegate under the guard rules, and retries without any MIL pass that fails."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from engine import hooks
from engine.backend.coreml import internals, specs
from engine.backend.coreml.equivalence import MilReplacementValidator
from engine.backend.coreml.float16.fit import Float16Fitter
from engine.backend.coreml.float16.overrides import Float16Overrides
from engine.backend.coreml.passes.draft_rules import draft_guard
from engine.backend.coreml.passes.guards import ConversionLog, Float16Hook, GuardedPasses, OpLocation, PassObserver
from engine.backend.coreml.passes.validation import GivenCalls, PassFault, PassValidator, PerPassValidator
from engine.backend.coreml.weights.backend_quantizer import quantizer_for
from engine.errors import EngineError, LoweringError, first_line
from engine.graph.inputs.probes import InputSource
from engine.graph.planning.records import PASS_CHANGES_VALUES, PASS_CRASH, Evidence, Finding
from engine.language.rules.rulebook import Rulebook

_HELP = "No rule foresaw this. `engine check MODEL --draft-rules FILE` writes one for it."
_MAX_SKIPPED_PASSES = 12


class ConversionCrash(LoweringError):
    """coremltools cannot convert a delegate, even with the failing passes skipped."""


@dataclass(frozen=True)
class DelegateContext:
    """The data and callbacks that a delegate's conversion needs from the enclosing lowering."""

    # The program's own weights, by name. Passes write into the delegate's copies.
    weights: Mapping[str, torch.Tensor]
    # Given the delegate's program, returns its inputs and state in each call from a source, by name.
    samples: Callable[[Any, InputSource], list[dict[str, torch.Tensor]]]
    # Describes a MIL op by its node and source line.
    describe: Callable[[OpLocation], str]
    report: Callable[[ConversionLog], None]
    overrides: Float16Overrides = field(default_factory=Float16Overrides)


class DelegateConversion:
    """Converts one delegate. It reaches the backend through the metadata of the delegate's first node."""

    def __init__(self, rulebook: Rulebook, context: DelegateContext, validate: bool, explains: bool = False) -> None:
        self.rulebook, self._validate, self._explains = rulebook, validate, explains
        self._context: DelegateContext | None = context
        self._overrides = context.overrides
        self._validator = MilReplacementValidator(rulebook.environment.precision) if validate else None
        self._skipped: dict[str, tuple[OpLocation, Finding]] = {}
        # For each skipped pass that changes values, the warning to give if the conversion cannot do without it.
        self._if_required: dict[str, tuple[OpLocation, Finding]] = {}
        self._required: dict[str, tuple[OpLocation, Finding]] = {}
        # Kept here because ExecuTorch saves no debug handles for methods that share their weights.
        self.handles: dict[str, int | None] = {}

    def __deepcopy__(self, memo: object) -> DelegateConversion:
        return self

    def convert(self, program: Any, compile_specs: list[Any], skip_load: bool = True) -> Any:
        # The lowered program keeps its nodes, and must not keep the whole lowering alive through them.
        context, self._context = self._context, None
        _drop_static_size_ranges(program)
        if specs.is_enumerated(compile_specs):
            _declare_ids_as_int32(program)
            specs.enumerate_inner_inputs(compile_specs, program)
        samples = functools.cache(functools.partial(context.samples, program)) if context else None
        attempt = functools.partial(self._convert_once, program, compile_specs, samples=samples, skip_load=skip_load)
        if context and samples and self._validate:
            model, log = self._convert_with_validation(program, attempt, lambda: samples(InputSource.SAMPLES), context)
        else:
            model, log = attempt(PassObserver())
        self.handles = log.handles
        if context:
            context.report(log)
            specs.remove_skipped_passes(compile_specs, log.skipped)
        return model

    def _convert_once(
        self, program: Any, given: list[Any], observer: PassObserver, samples: Any = None, skip_load: bool = True
    ) -> tuple[Any, ConversionLog]:
        outputs = program.graph_signature.user_outputs
        fitter = Float16Fitter(self.rulebook, self._overrides, samples, specs.allows_neural_engine(given), outputs)
        passes = self.guarded(observer, fitter, specs.compute_units_of(given))
        quantize = quantizer_for(given, program)
        plain = [spec for spec in given if spec.key != specs.QUANTIZER_KEY]
        return internals.convert(program, plain, passes.run_pipeline, skip_load, quantize), passes.outcome

    def guarded(
        self, observer: PassObserver, float16_hook: Float16Hook | None = None, units: str | None = None
    ) -> GuardedPasses:
        """Returns a pass runner that skips the passes found faulty so far."""
        return GuardedPasses(
            self.rulebook, observer, self._skipped, self._explains, float16_hook, units, self._validator
        )

    def _convert_with_validation(
        self, program: Any, attempt: Callable[[PassObserver], Any], given: GivenCalls, context: DelegateContext
    ) -> Any:
        validator = PassValidator(given)
        while True:
            try:
                model, log = attempt(validator)
                break
            except EngineError:
                raise
            except PassFault as fault:
                if len(self._skipped) >= _MAX_SKIPPED_PASSES:
                    raise ConversionCrash(
                        f"{_MAX_SKIPPED_PASSES} MIL passes fail on this model; the last: {fault}"
                    ) from None
                self._skipped[fault.name] = OpLocation.of(fault.op), _finding(fault, self.rulebook)
                if not fault.crashed:
                    self._if_required[fault.name] = OpLocation.of(fault.op), _required_finding(fault)
            except Exception as error:
                if isinstance(validator, PerPassValidator) and not self._restore_last_skipped():
                    raise self._crash(error, context) from error
            _restore_weights(program, context.weights)
            validator = PerPassValidator(given, self._required)
        log.findings += [*self._skipped.values(), *self._required.values()]
        log.notes += (
            [f"not all its MIL passes were checked, since {validator.unvalidated}"] if validator.unvalidated else []
        )
        return model, log

    def _restore_last_skipped(self) -> bool:
        """Re-enables the last pass skipped for changing values, since the conversion seems to need it.

        False if there is none.
        """
        if not self._if_required:
            return False
        name, warning = self._if_required.popitem()
        self._required[name] = warning
        del self._skipped[name]
        return True

    def _crash(self, error: Exception, context: DelegateContext) -> ConversionCrash:
        first = next(iter(self._skipped.values()), None)
        place = first[0] if first else OpLocation.of(internals.failing_op(error))
        lines = [f"coremltools cannot convert {context.describe(place)}: {first_line(error)}"]
        lines += [f"Before that, {finding.reason}." for _, finding in self._skipped.values()]
        return ConversionCrash("\n".join([*lines, "A rule with the verdict `cpu` keeps an op outside Core ML."]))


def _described(fault: PassFault) -> str:
    return f"{fault.name} {'crashed' if fault.crashed else 'changed the values'} ({fault.problem})"


def _required_finding(fault: PassFault) -> Finding:
    reason = f"{_described(fault)}, and nothing converts without it"
    help_text = "Check the model with `engine verify`, and keep this op outside Core ML with a `cpu` rule."
    return Finding(PASS_CHANGES_VALUES, None, "warn", reason, help_text, [Evidence("reproduced")])


def _finding(fault: PassFault, rulebook: Rulebook) -> Finding:
    rule, reason = PASS_CRASH if fault.crashed else PASS_CHANGES_VALUES, f"{_described(fault)}, so it is left out"
    if fault.name == internals.FLOAT16_PASS:
        return Finding(
            rule, None, "warn", f"{reason}, and the delegate computes in float32", None, [Evidence("reproduced")]
        )
    draft = draft_guard(fault, rulebook.environment)
    return Finding(rule, None, "repair", reason, _HELP, [Evidence("reproduced")], draft=draft)


def _restore_weights(program: Any, weights: Mapping[str, torch.Tensor]) -> None:
    copies = {**program.constants, **program.state_dict}
    for spec, fx in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        original, copy = weights.get(fx.meta.get(hooks.WEIGHT, "")), copies.get(spec.target)
        if original is not None and copy is not None and 0 not in copy.stride():
            with torch.inference_mode():
                copy.copy_(original)


def _drop_static_size_ranges(program: Any) -> None:
    """Drops the ranges that ExecuTorch lists for a Dim.AUTO that export specialized.

    They would make the size flexible.
    """
    for size in [size for size in program.range_constraints if str(size).isdigit()]:
        del program.range_constraints[size]


def _declare_ids_as_int32(program: Any) -> None:
    """Declares int64 inputs as int32, as Core ML takes them.

    The backend cannot enumerate the shapes of an int64 input.
    """
    for fx in program.graph.find_nodes(op="placeholder"):
        if fx.name in program.graph_signature.user_inputs and getattr(fx.meta["val"], "dtype", None) == torch.int64:
            fx.meta["val"] = fx.meta["val"].to(torch.int32)
