"""Seeded random programs of several steps, for faults that show only when ops meet.

They are the fuzzer's programs, so each prints as an example that a rule can take over.
"""

from __future__ import annotations

import random
from dataclasses import replace
from typing import Any

import torch

from engine.authoring.examples.builder import ExampleModel
from engine.authoring.fuzz.arguments import ArgumentSource
from engine.authoring.fuzz.builder import evaluate, run_steps, values_of
from engine.authoring.fuzz.programs import Ref, Setting, SmallProgram
from engine.authoring.fuzz.recorder import ProgramRecorder, value_of
from engine.authoring.fuzz.variations import grown
from engine.graph.evaluation.eager import repeatable
from engine.language.expressions.parser import Source
from engine.numerics.notation import Input
from tools.step_templates import ANY_STEP, CHAINS, STAGES

# No fixed size is 5, so a dynamic one is never mistaken for it.
_DYNAMIC_SIZE, _DYNAMIC_BOUNDS = 5, (2, 16)
_TRIES_A_STAGE = 20


def random_program(seed: int, setting: Setting) -> SmallProgram:
    """Of 5 to 12 steps. It returns each value that no step reads, and a few of the others."""
    rng = random.Random(seed)
    shape, is_dynamic = [rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.choice([2, 3, 4, 4]))], rng.random() < 0.3
    tensor = ArgumentSource(rng, []).tensor([_DYNAMIC_SIZE, *shape[1:]] if is_dynamic else shape, torch.float32)
    growing = GrowingProgram(rng, setting, Input(tensor, "input", {0: _DYNAMIC_BOUNDS} if is_dynamic else {}))
    length = rng.randint(5, 12)
    while len(growing.results) <= length:
        recent = rng.choices(growing.results, [2**n for n in range(len(growing.results))])[0]
        growing.extend(rng.choice(ANY_STEP), recent)
    read = {ref for step in growing.program.steps.values() for ref in step.refs()}
    outputs = tuple(ref for ref in growing.results[1:] if ref not in read or rng.random() < 0.15)
    return replace(growing.program, outputs=outputs).pruned()


def chain_for(mil_pass: str, rng: random.Random, setting: Setting) -> SmallProgram:
    """A stage that fits in none of its forms is left out."""
    shape = [rng.choice([1, 2, 4, 4]) for _ in range(rng.choice([3, 4, 4]))]
    tensor = _positive(ArgumentSource(rng, []).tensor(shape, torch.float32))
    growing = GrowingProgram(rng, setting, Input(tensor, "input", {}))
    for stage in CHAINS[mil_pass].split():
        forms = STAGES[rng.choice(stage.split("|"))]
        for _ in range(_TRIES_A_STAGE if forms else 0):
            if growing.extend(rng.choice(forms), growing.results[-1]):
                break
    return replace(growing.program, outputs=(growing.results[-1],)).pruned()


def as_model(program: SmallProgram) -> ExampleModel:
    def compute(inputs: dict[str, Any]) -> list[Any]:
        values = run_steps(program, inputs, _call)
        return [values[ref.name] for ref in program.outputs]

    return ExampleModel(compute, program.inputs)


class GrowingProgram:
    def __init__(self, rng: random.Random, setting: Setting, x: Input) -> None:
        self._rng, self._source = rng, ArgumentSource(rng, [])
        self.program = SmallProgram(setting, {"x": x})
        # The input, and the result of each step that was kept.
        self.results = [Ref("x")]
        self._order: list[int] = []

    def extend(self, template: str, x: Ref) -> bool:
        """Adds a step on `x`, and says whether it fits. tools/step_templates.py has the names that it may use."""
        values, recorder, y = evaluate(self.program), ProgramRecorder(self.program), self._rng.choice(self.results)
        names = {"X": recorder.symbol(x, values[x.name]), "Y": recorder.symbol(y, values[y.name])}
        names |= self._drawn_names(list(values[x.name].shape))
        try:
            (result,) = recorder.record(Source.loose(template), names, self._functions(recorder, names["R"]))
        except Exception:  # Most steps fit only some ranks and dtypes.
            return False
        program = replace(recorder.program, outputs=(*self.results, result)).pruned()
        is_dynamic = bool(program.inputs["x"].dynamic)
        if not _is_stable(program, result) or (is_dynamic and not _is_stable(grown(program), result)):
            return False
        self.program, self.results = program, [*self.results, result]
        return True

    def _drawn_names(self, shape: list[int]) -> dict[str, Any]:
        rng, sizes = self._rng, shape or [1]
        rank, channels = len(sizes), sizes[1 % len(sizes)]
        axis = rng.choice([1 % rank, rank - 1, rng.randrange(rank)])
        along = [(n if n > 1 else rng.choice([1, 3])) if dim == axis else 1 for dim, n in enumerate(sizes)]
        return {
            "R": rank,
            "L": sizes[-1],
            "C": channels,
            "D": rng.randrange(-rank, rank),
            "E": rng.randrange(rank),
            "K": rng.choice([0, 1, 2, 1.0, 0.5, -1.5]),
            "B": rng.random() < 0.5,
            "G": rng.choice([1, 1, 2, channels]),
            "N": rng.choice([1, 2, 3]),
            "W": rng.choice([1, 3]),
            "S": rng.choice([along, along, along[axis:], along[axis:], [], [1], [1, *along][-5:]]),
        }

    def _functions(self, recorder: ProgramRecorder, rank: int) -> dict[str, Any]:
        def weight(kind: str, sizes: list[Any]) -> Any:
            """Now and then it is one that an earlier step has."""
            shape = list(map(value_of, sizes))
            name = f"{kind}{'_'.join(map(str, shape))}"
            name = name if self._rng.random() < 0.3 else recorder.program.unused_name(f"{name}v")
            tensor = self._source.tensor(shape, torch.float32)
            return recorder.constant(_positive(tensor) if kind == "p" else tensor, name)

        def constant(values: Any, own_rank: int) -> Any:
            tensor = torch.tensor(value_of(values))
            shaped = tensor.reshape([1] * (own_rank - tensor.dim()) + list(tensor.shape))
            return recorder.constant(shaped, recorder.program.unused_name("c"))

        def order() -> list[int]:
            self._order = self._rng.sample(range(rank), rank)
            return self._order

        return {
            "w": lambda sizes: weight("w", sizes),
            "p": lambda sizes: weight("p", sizes),
            "constant": constant,
            "pick": self._rng.choice,
            "order": order,
            "order_back": lambda: [self._order.index(dim) if dim in self._order else dim for dim in range(rank)],
        }


def _positive(tensor: torch.Tensor) -> torch.Tensor:
    """Around 1, and so safe to divide by."""
    return tensor.sigmoid() + 0.5


def _call(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


def _is_stable(program: SmallProgram, result: Ref) -> bool:
    """Whether the result is small, and moves little when each output is rounded. If not, a right one may look wrong."""
    plain = values_of(program).get(result.name)
    if plain is None or not 0 < plain.numel() <= 4000 or plain.dim() > 5:
        return False
    values = {name: given.tensor for name, given in program.inputs.items()}
    with repeatable():
        for name, step in program.steps.items():
            run_steps(replace(program, steps={name: step}), values, _call)
            values[name] = _shaken(values[name]) if Ref(name) in program.outputs else values[name]
    peak = float(plain.double().abs().max())
    return peak < 1000 and float((plain.double() - values[result.name].double()).abs().max()) <= 3e-5 * peak


def _shaken(value: Any) -> Any:
    """A whole number is taken to be exact."""
    if not torch.is_tensor(value) or not value.is_floating_point() or not value.numel():
        return value
    return value + 1e-6 * value.nan_to_num(0, 0, 0).abs().max() * torch.randn_like(value) * (value != value.round())
