"""Checks `engine.interpret`, our model of ExecuTorch's runtime, against that runtime on seeded random programs.

Each program has several methods, mutable buffers and ops outside Core ML. Both sides use the MIL interpreter for the
delegates, so a difference lies in memory, instructions, kernels or the checks on inputs. A file that
`engine.to_executorch` made must also agree with eager.
"""

from __future__ import annotations

import argparse
import copy
import random
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir import to_edge_transform_and_lower

import engine
from engine.authoring.export_cache import many_small_programs
from engine.backend.coreml.pte_files import read_pte
from engine.backend.coreml.specs import specs_for
from engine.numerics.tolerance import Tolerance
from engine.process_settings import silence
from engine.runtime.execution.native import NativeProgram

WIDTH, ROWS, CALLS = 8, 4, 8
# Each step is a statement on `x`, of shape [rows, WIDTH], and on the buffers of `m`.
IN_COREML = ["x = x.tanh()", "x = x @ m.weight", "x = x.cos() * 2", "x = x.softmax(-1) + x", "x = x - x.mean(0)"]
ON_THE_CPU = [
    "x = x.asinh()",
    "x = x.reshape(-1, 2).asinh().reshape(-1, WIDTH)",
    "x = torch.cond(m.count % 2 == 0, lambda x: x.sin(), lambda x: x.abs(), (x,))",
]
WITH_STATE = [
    "x = x + m.total.add_(x.mean(0))",
    "x = x * m.gain.mul_(0.5).add_(x.amax(0).sigmoid())",
    "x = x + m.count.add_(1) * 0.25",
    "m.cache[(m.count % ROWS).view(1)] = x[:1]; x = x + m.cache.sum(0)",
    "m.total.copy_(x[0].sin())",
    "x = x - m.total",
    "x = x * m.gain",
]


class RandomMethod(torch.nn.Module):
    def __init__(self, steps: list[str], buffers: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.steps = steps
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        names = {"torch": torch, "m": self, "x": x, "WIDTH": WIDTH, "ROWS": ROWS}
        exec("\n".join(self.steps), names)
        return names["x"]


@dataclass
class RandomProgram:
    methods: dict[str, RandomMethod]
    # The methods whose number of rows is dynamic, from 2 to 6.
    dynamic: set[str]
    rules: str
    # Whether the file is made by `engine.to_executorch`. Otherwise its methods may overwrite each other's buffers.
    saved_by_engine: bool

    def lower(self) -> bytes:
        rows = ({0: torch.export.Dim("rows", min=2, max=6)},)
        programs = {
            name: torch.export.export(
                copy.deepcopy(method), (torch.ones(ROWS, WIDTH),), dynamic_shapes=rows if name in self.dynamic else None
            )
            for name, method in self.methods.items()
        }
        partitioner = engine.RulesPartitioner(self.rules, compile_specs=specs_for("fp32"), trial=False)
        edge = to_edge_transform_and_lower(programs, partitioner=[partitioner])
        return (engine.to_executorch(edge) if self.saved_by_engine else edge.to_executorch()).buffer


def generate(seed: int) -> RandomProgram:
    rng, values = random.Random(seed), torch.Generator().manual_seed(seed)
    buffers = {
        "weight": torch.randn(WIDTH, WIDTH, generator=values) / WIDTH,
        "total": torch.zeros(WIDTH),
        "gain": torch.rand(WIDTH, generator=values) + 0.5,
        "count": torch.tensor(rng.randrange(2)),
        "cache": torch.zeros(ROWS, WIDTH),
    }
    methods: dict[str, RandomMethod] = {}
    for name in ("first", "second", "third")[: rng.randint(2, 3)]:
        steps = [rng.choice(IN_COREML), rng.choice(ON_THE_CPU), *rng.sample(WITH_STATE, rng.randint(not methods, 2))]
        methods[name] = RandomMethod(rng.sample(steps, len(steps)), buffers)
    dynamic = {name for name in methods if rng.random() < 0.4}
    return RandomProgram(methods, dynamic, rng.choice(["ios17", "ios18"]), rng.random() < 0.75)


def first_difference(seed: int) -> str | None:
    program, rng, values = generate(seed), random.Random(seed), torch.Generator().manual_seed(seed)
    file = program.lower()
    interpreted, runtime = engine.interpret(file), NativeProgram(read_pte(file))
    for number in range(CALLS + 1):
        name, rows = rng.choice(list(program.methods)), rng.randint(2, 6)
        if number == CALLS:  # The last call may be refused, and then by both.
            rows = rng.choice([1, 7])
        x = torch.randn(rows if name in program.dynamic or number == CALLS else ROWS, WIDTH, generator=values)
        want = _result(runtime, name, x)
        if want == "refused" and number < CALLS:
            return f"call {number}, to {name}: the runtime refuses it"
        found = {"interpret": _result(interpreted, name, x)}
        if program.saved_by_engine and number < CALLS:
            found["eager"] = program.methods[name](x)
        for source, got in found.items():
            difference = Tolerance("fp32", reference="the runtime").compare(got, want)
            if not difference.passed:
                return f"call {number}, to {name}: {source} has {difference.problem}"
    return None


def _result(program: Callable[..., list[Any]], method: str, x: torch.Tensor) -> Any:
    try:
        return program(method, x)[0]
    except engine.EngineError:
        return "refused"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    args = parser.parse_args()
    torch.set_num_threads(1)
    outcomes = Counter[bool]()
    with silence(), many_small_programs():
        for seed in range(args.seed, args.seed + args.count):
            if problem := first_difference(seed):
                steps = {name: method.steps for name, method in generate(seed).methods.items()}
                print(f"seed {seed}: {problem}\n  {steps}", flush=True)
            outcomes[problem is None] += 1
    print(f"{outcomes[True]} of {args.count} programs agree")
    return int(outcomes[False] > 0)


if __name__ == "__main__":
    sys.exit(main())
