"""Decides the format of each weight of a program: from `weights`, from rules, or to meet `max_size`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from engine.backend.compression.allocation import Option, allocate
from engine.backend.compression.calibration import Calibration, storage_of
from engine.backend.compression.quantizers import Rounded, Rounder
from engine.backend.compression.weight_matrix import LearnedWeight
from engine.backend.executorch.samples import Sample
from engine.errors import EngineError, first_line, near_matches
from engine.graph.program import weights_of
from engine.language.rules.compiled_rule import module_matches
from engine.language.rules.rule_file import Rule
from engine.language.rules.weight_formats import BLOCKWISE_TARGET, FLOAT16, FORMATS, WeightFormat, require_target
from engine.terminal import size_in_bytes

# Each trial lowering measures the file's size for one choice of formats.
_MOST_TRIALS = 4
# A first guess at the file's bytes for each node, beside the weights.
_BYTES_A_NODE = 700
# A weight's format changes the size of the graph around it by at most this much.
_BYTES_A_CHANGE = 640


@dataclass(frozen=True)
class CompressionRequest:
    format: WeightFormat | None = None
    max_size: int | None = None
    rules: Sequence[Rule] = ()
    # Whether Core ML may not use the GPU, so that a format must suit the Neural Engine.
    neural_engine_only: bool = False

    def __bool__(self) -> bool:
        return bool(self.format or self.max_size or self.rules)

    @property
    def _named(self) -> list[WeightFormat]:
        return [*filter(None, [self.format]), *(FORMATS[str(rule.spec.weights)] for rule in self.rules)]

    @property
    def best_target(self) -> int:
        """The oldest target that loses nothing. An older one has one palette for a whole weight, and no int4."""
        if self.max_size or any(each.kind == "palette" for each in self._named):
            return BLOCKWISE_TARGET
        return max((each.ios for each in self._named), default=0)

    def require_target(self, ios: int) -> None:
        require_target(self._named, self.max_size, ios)


@dataclass
class Compression:
    # By the identity of each weight that is not left as floats.
    rounded: dict[int, Rounded] = field(default_factory=dict)
    # What `max_size` chose, by each weight's name.
    chosen_formats: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def by_name(self, exported: Any) -> dict[str, Rounded]:
        parameters, tensors = exported.graph_signature.parameters, weights_of(exported)
        keys = {name: storage_of(tensors[name]) for name in parameters}
        return {name: self.rounded[key] for name, key in keys.items() if key in self.rounded}


class Compressor:
    def __init__(
        self,
        request: CompressionRequest,
        programs: Mapping[str, Any],
        samples: Sequence[Sample],
        measures: bool,
        ios: int,
    ) -> None:
        """`programs` and `samples` are for calibration. They need only share their weights with those to lower."""
        self._request, self._ios, self._nodes = request, ios, sum(len(p.graph.nodes) for p in programs.values())
        calibration = Calibration(programs, samples, measures)
        self._sensitivities, self._rounded = calibration.weights, dict[tuple[LearnedWeight, WeightFormat], Rounded]()
        if not samples:
            raise EngineError("weights are found by running the model, and it has no example inputs; give samples")
        self._notes = self._unmatched_patterns()
        if calibration.problem:
            self._notes.append(
                f"The model fails on a sample, so weights may be missed: {first_line(calibration.problem)}"
            )
        elif not calibration.weights:
            self._notes.append("Nothing was compressed, since the model has no large float weights.")

    def as_asked(self) -> Compression:
        return self._compression({weight: self._named_format(weight) or FLOAT16 for weight in self._sensitivities})

    def to_size(self, max_size: int, size_with: Callable[[Compression], tuple[int, bool]]) -> Compression:
        """`size_with` makes a trial lowering. It returns the size, and whether each weight is stored only once."""
        options = {weight: self._options(weight) for weight in self._sensitivities}
        budget, slope = float(max_size - _BYTES_A_NODE * self._nodes), 1.0
        # The file's size by the bytes of its weights, with the choice that gave it.
        tried: dict[int, tuple[int, dict[LearnedWeight, Option]]] = {}
        for _ in range(_MOST_TRIALS):
            choice = allocate(options, budget)
            if (spent := sum(option.bytes for option in choice.values())) in tried:
                break
            size, is_linear = size_with(self._for_choice(choice))
            for earlier, (earlier_size, _) in list(tried.items())[-1:]:
                slope = max((size - earlier_size) / (spent - earlier), 1.0)
            tried[spent] = size, choice
            if is_linear and (final := _adjusted(options, choice, max_size - size)):
                return self._for_choice(final)
            budget = spent + (max_size - size) / slope - _BYTES_A_CHANGE
        if not any(size <= max_size for size, _ in tried.values()):
            choice = allocate(options, 0)
            spent = sum(option.bytes for option in choice.values())
            tried[spent] = tried.get(spent) or (size_with(self._for_choice(choice))[0], choice)
        if fitting := [spent for spent, (size, _) in tried.items() if size <= max_size]:
            return self._for_choice(tried[max(fitting)][1])
        smallest = min(size for size, _ in tried.values())
        raise EngineError(
            f"the file cannot be made as small as {max_size:,} bytes; "
            f"the smallest that it can be is {smallest:,} bytes ({size_in_bytes(smallest)})"
        )

    def _options(self, weight: LearnedWeight) -> list[Option]:
        formats = [f for f in FORMATS.values() if weight.can_be(f, self._ios)]
        formats = [f for f in formats if f.suits_neural_engine or not self._request.neural_engine_only]
        rounder, named = Rounder(weight, self._sensitivities[weight], self._ios), self._named_format(weight)
        # A weight that no gradient reached is taken to matter as much as an error of that share of its own size would.
        unit = 1 if self._sensitivities[weight].is_known else float(weight.as_matrix().square().sum(1).mean()) or 1
        return [
            Option(each, weight.bytes_as(each, self._ios), rounder.estimated_loss(each) / unit)
            for each in ([named] if named else formats)
        ]

    def _named_format(self, weight: LearnedWeight) -> WeightFormat | None:
        """The last rule that names the weight wins."""
        rules = [rule for rule in self._request.rules if _names(rule.spec.modules, weight)]
        named = FORMATS[str(rules[-1].spec.weights)] if rules else self._request.format
        return FLOAT16 if named and not weight.can_be(named, self._ios) else named

    def _for_choice(self, choice: Mapping[LearnedWeight, Option]) -> Compression:
        compression = self._compression({weight: option.format for weight, option in choice.items()})
        compression.chosen_formats = {weight.names[0]: option.format.name for weight, option in choice.items()}
        return compression

    def _compression(self, formats: Mapping[LearnedWeight, WeightFormat]) -> Compression:
        wanted = [(weight, chosen) for weight, chosen in formats.items() if chosen.kind != "float"]
        self._rounded = {
            (weight, chosen): self._rounded.get((weight, chosen))
            or Rounder(weight, self._sensitivities[weight], self._ios).rounded(chosen)
            for weight, chosen in wanted
        }
        rounded = {storage_of(weight.tensor): each for (weight, _), each in self._rounded.items()}
        return Compression(rounded, notes=self._notes)

    def _unmatched_patterns(self) -> list[str]:
        modules = {weight.module for weight in self._sensitivities}
        return [
            f"Rule {rule.id} ({rule.place}): {pattern!r} matches no weight{near_matches(pattern, modules) or '.'}"
            for rule in self._request.rules
            for pattern in rule.spec.modules
            if not any(_names([pattern], weight) for weight in self._sensitivities)
        ]


def _names(patterns: Sequence[str], weight: LearnedWeight) -> bool:
    return any(module_matches(name, pattern) for name in weight.names for pattern in patterns)


def _adjusted(
    options: Mapping[LearnedWeight, Sequence[Option]], measured: Mapping[LearnedWeight, Option], spare: int
) -> dict[LearnedWeight, Option] | None:
    """Returns a choice that uses the spare bytes and is sure to fit, or None if there is none."""
    budget, allowance = sum(option.bytes for option in measured.values()) + spare, 0
    while True:
        choice = allocate(options, budget - allowance)
        needed = _BYTES_A_CHANGE * sum(choice[weight] != measured[weight] for weight in choice)
        if sum(option.bytes for option in choice.values()) + needed <= budget:
            return choice
        if needed <= allowance:
            return None
        allowance = needed
