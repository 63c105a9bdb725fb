"""The lowering options that all model commands share."""

from __future__ import annotations

import functools
import inspect
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from engine.cli import options
from engine.driver.pipeline.user_code import call_function, locate_function, names_a_function, require_model
from engine.errors import EngineError, first_line
from engine.graph.planning.records import BUILT_IN
from engine.graph.planning.rule_ids import check_rule_ids
from engine.language.rules.devices import Device
from engine.language.rules.loader import read_rules, split_by_target, with_bundled
from engine.language.rules.ruleset import RuleSet, check_ids
from engine.language.rules.versions import TARGETS
from engine.language.rules.weight_formats import parse_compression, parse_size, require_target
from engine.reports.saved_plan import SavedPlan, read_saved_plan

Step = Callable[[str], None]
_SHAPES = re.compile(r"\s*(\w+)\s*=((?:\s*\d{1,9}(?:\s*[xX]\s*\d{1,9})*\s*(?:,|$))+)")


@dataclass(frozen=True)
class LoweringOptions:
    rules: options.Rules = None
    precision: options.Precision = options.ComputePrecision.fp16
    fix: options.Fix = False
    fix_rule: options.FixRule = None
    ignore: options.Ignore = None
    trial: options.Trial = True
    compute_units: options.ComputeUnits = options.Units.all
    shapes: options.Shapes = None
    fallback: options.Fallback = None
    samples: options.Samples = None
    chip: options.Chip = None
    os: options.Os = None
    weights: options.Weights = None
    max_size: options.MaxSize = None
    max_delegate_size: options.MaxDelegateSize = None

    @property
    def device(self) -> Device:
        return Device.named(self.chip, self.os)

    @functools.cached_property
    def calls(self) -> list[Any] | None:
        """The calls returned by the --samples function, which runs only once."""
        if self.samples is None:
            return None
        from engine.backend.executorch.samples import listed

        if (made := call_function(self.samples)) is None:
            raise EngineError(f"--samples: {self.samples} returns nothing; it must return a list of calls")
        try:
            return listed(made)
        except EngineError:
            raise
        except Exception as error:  # A generator runs only now.
            raise EngineError(f"--samples: {self.samples} fails: {first_line(error)}") from error

    def given(self) -> dict[str, Any]:
        values = vars(self) | vars(self.device)  # A chip has many names.
        return {f.name: values[f.name] for f in fields(self) if values[f.name] not in (f.default, [])}

    def validate(self, model: str | None = None) -> None:
        """Raises for a mistake in the options or in MODEL, before torch is imported, and then for one in a rule."""
        # Both properties raise, and are cached since a command validates its options several times.
        _ = self._checked_variants
        if model is not None:
            require_model(model)
        _ = self._compiled_variants

    @functools.cached_property
    def _compiled_variants(self) -> list[RuleSet]:
        for given in self._checked_variants:
            if own := [rule for rule in given if not rule.bundled]:
                from engine.backend.coreml.early_errors import check_early

                check_early(given, own)
        return self._checked_variants

    @functools.cached_property
    def _checked_variants(self) -> list[RuleSet]:
        """The given rules for each target, once every option is known to be right for them."""
        self._shapes(), self.device
        named, max_size = parse_compression(self.weights, self.max_size)
        if self.max_delegate_size is not None:
            parse_size(self.max_delegate_size, "max_delegate_size")
        if self.samples is not None:
            if not names_a_function(self.samples):
                problem = f"--samples is written file.py:function or package.module:function, not {self.samples!r}"
                raise EngineError(problem)
            locate_function(self.samples)
        variants = list(split_by_target(self.rules or []).values())
        for given in variants:
            known = with_bundled(given, given.target or TARGETS[0])
            check_rule_ids(known, options.ids(self.ignore), options.ids(self.fix_rule))
            require_target(filter(None, [named]), max_size, given.target or TARGETS[-1])
        return variants

    def rule_ids(self, model: str, flag: str, given: list[str] | None) -> list[str]:
        """Returns the ids that an option lists, each of which must be a rule's or that of a finding of the engine."""
        if named := options.ids(given):
            variants = [RuleSet()] if is_saved_plan(model) else split_by_target(self.rules or []).values()
            known = [rule.id for each in variants for rule in with_bundled(each, each.target or TARGETS[0])]
            saved = read_saved_plan(Path(model)).rule_ids() if is_saved_plan(model) else ()
            check_ids(flag, named, [*known, *saved, *BUILT_IN])
        return named

    def allowed(self, model: str, allow: list[str] | None, fail_on: object) -> list[str]:
        if allow and not fail_on:
            raise EngineError("--allow lets a rule's findings pass --fail-on, which is not given")
        return self.rule_ids(model, "--allow", allow)

    def load(self, model: str, step: Step) -> dict[str, Any]:
        if is_saved_plan(model):
            raise EngineError(f"{model} is a saved plan, which holds no model; name the model itself")
        self.validate(model)
        step(f"loading {model}")
        from engine.backend.executorch.samples import read_samples
        from engine.driver.pipeline.models import load_model

        programs = load_model(model, self._shapes())
        read_samples(self.calls or [], programs)  # Report bad samples before the slow lowering starts.
        return programs

    def keywords(self) -> dict[str, Any]:
        """The options as `configure_lowering` takes them."""
        self.validate()
        return {
            "precision": self.precision.value,
            "compute_units": self.compute_units.value,
            "shapes": self._shapes(),
            "fallback": self.fallback,
            "fix": self.fix or options.ids(self.fix_rule),
            "ignore": options.ids(self.ignore),
            "trial": self.trial,
            "samples": self.calls,
            "chip": self.chip,
            "os": self.os,
            "weights": self.weights,
            "max_size": self.max_size,
            "max_delegate_size": self.max_delegate_size,
        }

    def lowering(self, programs: dict[str, Any], rules: RuleSet, explains: bool = False, stock: bool = False) -> Any:
        from engine.driver.pipeline.lowering import configure_lowering

        return configure_lowering(programs, rules, explains=explains, stock=stock, **self.keywords())

    def answers(self, model: str, step: Step, explains: bool = True) -> SavedPlan:
        """Reads a saved plan, or lowers the model to make one."""
        if is_saved_plan(model):
            return self.saved(model)
        rules = read_rules(self.rules)
        lowering = self.lowering(self.load(model, step), rules, explains)
        step("lowering")
        return lowering.answers(model, self.given())

    def saved(self, model: str) -> SavedPlan:
        saved = read_saved_plan(Path(model))
        for name, value in self.given().items():
            if saved.options.get(name) != value:
                flag = flag_of(name)
                raise EngineError(f"{model} was not planned with this {flag}; leave it out, or name the model itself")
        return saved

    def _shapes(self) -> dict[str, list[list[int]]]:
        found = {}
        for text in self.shapes or ():
            if not (match := _SHAPES.fullmatch(text)):
                raise EngineError(f"--shapes is written INPUT=1x16,1x64, not {text!r}")
            listed = [tuple(map(int, shape.lower().split("x"))) for shape in match[2].split(",") if shape.strip()]
            if len(set(listed)) < 2 or any(0 in shape for shape in listed):
                raise EngineError(f"--shapes: {match[1]} needs two or more different shapes, with no size of 0")
            found[match[1]] = [list(shape) for shape in listed]
        return found


def flag_of(choice: str) -> str:
    return "--no-trial" if choice == "trial" else f"--{choice.replace('_', '-')}"


def is_saved_plan(model: str) -> bool:
    return Path(model).suffix.lower() == ".json"


def with_choices(command: Callable[..., None]) -> Callable[..., None]:
    """Expands a command's `choices` parameter into one Typer option for each field of LoweringOptions."""

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(choices=LoweringOptions(**{f.name: given.pop(f.name) for f in fields(LoweringOptions)}), **given)

    hints = typing.get_type_hints(command, include_extras=True) | typing.get_type_hints(
        LoweringOptions, include_extras=True
    )
    own, shared = inspect.signature(command).parameters, inspect.signature(LoweringOptions).parameters
    listed = [
        each for name, parameter in own.items() for each in (shared.values() if name == "choices" else [parameter])
    ]
    run.__annotations__ = {p.name: hints[p.name] for p in listed}
    run.__signature__ = inspect.Signature([p.replace(annotation=hints[p.name]) for p in listed])  # type: ignore[attr-defined]
    return run
