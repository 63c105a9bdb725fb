"""Probes: inputs that a model can get besides its samples, to learn how large and how small its values become."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from engine.graph.inputs.generator import InputGenerator, is_mask, is_ordinary, is_whole
from engine.graph.inputs.input_roles import InputRole, roles_of
from engine.graph.inputs.shapes import DynamicSizes, Enumerated
from engine.graph.program import weights_of
from engine.numerics.thresholds import ATTENUATION, PROMISED_HEADROOM

# Pixels and sound samples, which may take any value of their dtype.
_RAW_DTYPES = (torch.uint8, torch.int8, torch.int16)
# A stand-in keeps this far from zero, since a model may divide by its input.
_SMALLEST_STAND_IN = 0.01
# In radians a sample. It is about 760 Hz at 16 kHz.
_TONE_STEP = 0.3
# A table of at most this many rows holds kinds, such as token types, which are often all the same.
_SMALLEST_VOCABULARY = 16


class InputSource(enum.Enum):
    """Where a call's inputs come from. Each value reads after "on"."""

    SAMPLES = "the sample inputs"
    STAND_IN = "random inputs that stand in for the example"
    LARGEST = "the example at the largest declared size"
    OTHER_IDS = "other token ids"
    AMPLIFIED = f"the example times {PROMISED_HEADROOM}"
    ATTENUATED = f"the example times {ATTENUATION}"
    SILENT = "the example times 0"
    FULL_SCALE = "a tone at full scale"


@dataclass(frozen=True)
class _StandIn:
    value: Tensor
    note: str


class Probes:
    def __init__(self, program: Any, calls: Sequence[list[Any]], enumerated: Enumerated) -> None:
        """`calls` are the inputs of the exported program's samples. There is at least one."""
        self._program, self._calls, self._enumerated = program, calls, enumerated
        self._roles, self._generator = roles_of(program), InputGenerator()
        self._seeded = torch.Generator().manual_seed(1)
        # The call that the probes are made from.
        self.largest_call = max(range(len(calls)), key=lambda number: self._peak(calls[number]))
        # What a reader of the plan should know about the probes that were made so far.
        self.notes: list[str] = []

    def of(self, source: InputSource) -> list[list[Any]]:
        """Returns the inputs of each such probe. There are none if the model has no input of that kind."""
        make: dict[InputSource, Callable[[], list[list[Any]]]] = {
            InputSource.STAND_IN: lambda: [self._example] * bool(self._stand_ins),
            InputSource.LARGEST: self._at_largest_size,
            InputSource.OTHER_IDS: self._with_other_ids,
            InputSource.AMPLIFIED: lambda: self._with_signals(lambda value: value * PROMISED_HEADROOM),
            InputSource.ATTENUATED: lambda: self._with_signals(lambda value: value * ATTENUATION),
            InputSource.SILENT: lambda: self._with_signals(torch.zeros_like),
            InputSource.FULL_SCALE: lambda: self._with_signals(_tone_like),
        }
        return make[source]()

    @cached_property
    def _example(self) -> list[Any]:
        found, given = self._stand_ins, self._calls[self.largest_call]
        self.notes += [stand_in.note for stand_in in found.values()]
        return [found[n].value if n in found else value for n, value in enumerate(given)]

    @cached_property
    def _stand_ins(self) -> dict[int, _StandIn]:
        """Replaces the inputs that hold one value in every sample, unless they may be a mask or an initial state."""
        given = self._calls[self.largest_call]
        data = [n for n, role in enumerate(self._roles) if _is_data(given[n], role)]
        uniform = [n for n in data if _is_uniform([call[n] for call in self._calls])]
        main = max((n for n in data if not self._roles[n].vocabulary), key=lambda n: given[n].numel(), default=None)
        chosen = [n for n in uniform if self._roles[n].vocabulary or not given[n].isfinite().any()]
        if main in uniform and not given[main].any():
            chosen += [n for n in uniform if not given[n].any()]
        elif main in uniform and uniform == data:
            chosen.append(main)
        return {n: self._stand_in(given[n], self._roles[n]) for n in sorted(chosen)}

    def _stand_in(self, value: Tensor, role: InputRole) -> _StandIn:
        first = value.flatten()[0].item()
        if role.vocabulary:
            drawn = self._frequent_ids(value, role)
        elif first and value.is_floating_point() and value.isfinite().all():
            drawn = self._generator.in_range(value, role)
        elif value.is_floating_point():
            normal = torch.randn(value.shape, generator=self._seeded)
            drawn = normal.abs().clamp(min=_SMALLEST_STAND_IN).copysign(normal)
        else:
            limits = torch.iinfo(value.dtype)
            drawn = torch.randint(limits.min, limits.max + 1, value.shape, generator=self._seeded)
        held = f"{first:g}".replace("nan", "NaN")
        note = (
            f"The example's `{role.name}` is {held} everywhere, which tells nothing about float16, so random values "
            "stood in for it. Give a real example, or samples= (--samples)."
        )
        return _StandIn(torch.empty_like(value).copy_(drawn), note)

    def _at_largest_size(self) -> list[list[Any]]:
        largest = DynamicSizes(self._program).largest(self._enumerated)
        self.notes += [f"For float16, {largest.shortfall}."] * bool(largest.shortfall)
        return [self._generator.at_shapes(self._example, self._roles, largest.shapes)] if largest.shapes else []

    def _with_other_ids(self) -> list[list[Any]]:
        pairs = list(zip(self._example, self._roles, strict=True))
        if not any(_is_ids(*pair) for pair in pairs):
            return []
        draws = (self._frequent_ids, self._frequent_ids, _first_and_last_ids, self._extreme_ids)
        return [[draw(*pair) if _is_ids(*pair) else pair[0] for pair in pairs] for draw in draws]

    def _frequent_ids(self, value: Tensor, role: InputRole) -> Tensor:
        """Draws ids about as often as a text has them, since a vocabulary lists the frequent tokens first.

        A transformer's largest values arise at such tokens, and uniform ids would miss them by a factor of 100.
        """
        drawn = (role.vocabulary or 1) ** torch.rand(value.shape, generator=self._seeded, dtype=torch.float64)
        return torch.empty_like(value).copy_((drawn.long() - 1).clamp(max=torch.iinfo(value.dtype).max))

    def _extreme_ids(self, value: Tensor, role: InputRole) -> Tensor:
        """Returns the ids of the table's largest rows and, at every fourth place, of its smallest."""
        signature = self._program.graph_signature
        names = signature.inputs_to_parameters | signature.inputs_to_buffers
        table = weights_of(self._program).get((names | signature.inputs_to_lifted_tensor_constants).get(role.table, ""))
        if type(table) not in (Tensor, torch.nn.Parameter) or table is None or not table.is_floating_point():
            return self._generator.in_range(value, role)
        order = table.detach().norm(dim=-1).argsort(descending=True)
        return torch.empty_like(value).copy_(order[_from_both_ends(value) % len(order)])

    def _with_signals(self, change: Callable[[Tensor], Tensor]) -> list[list[Any]]:
        pairs = list(zip(self._example, self._roles, strict=True))
        changed = [change(value) if _is_signal(value, role) else value for value, role in pairs]
        return [changed] * any(_is_signal(*pair) for pair in pairs)

    def _peak(self, inputs: list[Any]) -> float:
        signals = [value for value, role in zip(inputs, self._roles, strict=True) if _is_signal(value, role)]
        return max(map(_finite_peak, signals), default=0.0)


def _first_and_last_ids(value: Tensor, role: InputRole) -> Tensor:
    """Returns ids from both ends of the vocabulary, where the special tokens are."""
    return torch.empty_like(value).copy_(_from_both_ends(value) % (role.vocabulary or 1))


def _from_both_ends(value: Tensor) -> Tensor:
    """Returns 0, 1, 2, -1, 3, 4, 5, -2 and so on, in the value's shape."""
    places = torch.arange(value.numel()).reshape(value.shape)
    return torch.where(places % 4 == 3, -1 - places // 4, places - places // 4)


def _finite_peak(value: Tensor) -> float:
    return float(value.detach().nan_to_num(0, 0, 0).abs().max())


def _is_ids(value: Any, role: InputRole) -> bool:
    return is_ordinary(value) and bool(role.vocabulary) and not role.is_position


def _is_signal(value: Any, role: InputRole) -> bool:
    """Whether it holds floats that another call may have at another level."""
    if not (is_ordinary(value) and value.is_floating_point()):
        return False
    keeps_all = value.numel() > 1 and bool((value == 1).all())  # A mask that hides nothing, whatever its name.
    return not (keeps_all or is_mask(value, role) or _is_labels(value))


def _is_labels(value: Tensor) -> bool:
    """Whether the floats are a few whole numbers, unlike pixels or sound samples."""
    return is_whole(value) and _finite_peak(value) < 10


def _is_data(value: Any, role: InputRole) -> bool:
    if not is_ordinary(value) or value.numel() < 2 or role.is_position:
        return False
    if role.vocabulary:
        return role.vocabulary > _SMALLEST_VOCABULARY
    is_raw = value.dtype in _RAW_DTYPES and not role.is_constrained
    return (value.is_floating_point() or is_raw) and not is_mask(value, role)


def _is_uniform(values: list[Tensor]) -> bool:
    first = values[0].flatten()[0]
    return all(bool(((value == first) | value.isnan()).all()) for value in values)


def _tone_like(value: Tensor) -> Tensor:
    """Returns a sine along the longest axis. No other signal of its peak has more power in one frequency."""
    axis = max(range(value.dim()), key=value.size, default=None)
    if axis is None:
        return value
    tone = torch.sin(_TONE_STEP * torch.arange(value.shape[axis])) * max(1.0, _finite_peak(value))
    return torch.empty_like(value).copy_(tone.reshape(-1, *[1] * (value.dim() - axis - 1)))
