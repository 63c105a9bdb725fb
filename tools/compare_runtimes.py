"""Checks `engine.interpret`, our model of ExecuTorch's runtime, against that runtime on seeded random programs.

Each program has several methods, mutable buffers and ops outside Core ML. Both sides use the MIL interpreter for the
delegates, so a difference lies in memory, instructions, kernels or the checks on inputs. A file that
`engine.to_executorch` made must also agree with eager.
"""

from __future__ import annotations

import argparse
import functools
import random
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir import to_edge_transform_and_lower

import engine
from engine.authoring.examples.builder import ExampleModel, compile_call
from engine.authoring.export_cache import many_small_programs
from engine.backend.coreml.pte_files import read_pte
from engine.backend.coreml.specs import specs_for
from engine.language.expressions.parser import Source
from engine.numerics.notation import Input
from engine.numerics.tolerance import Tolerance
from engine.process_settings import silence
from engine.runtime.execution.native import NativeProgram

WIDTH, ROWS, CALLS = 8, 4, 8
# Each step is an example's call on `x`, of shape [rows, WIDTH], and on the buffers. Its result is the next `x`.
IN_COREML = [
    "aten.tanh(x)",
    "aten.matmul(x, weight)",
    "aten.mul.Tensor(aten.cos(x), 2)",
    "aten.add(aten.softmax(x, -1), x)",
    "aten.sub(x, aten.mean(x, [0]))",
]
ON_THE_CPU = [
    "aten.asinh(x)",
    f"aten.reshape(aten.asinh(aten.reshape(x, [-1, 2])), [-1, {WIDTH}])",
    "cond(aten.eq(aten.remainder(count, 2), 0), 'aten.sin', 'aten.abs', x)",
]
_CACHE_WRITE = f"aten.index_put_(cache, [aten.view(aten.remainder(count, {ROWS}), [1])], aten.slice(x, 0, 0, 1))"
WITH_STATE = [
    "aten.add(x, aten.add_(total, aten.mean(x, [0])))",
    "aten.mul(x, aten.add_(aten.mul_.Tensor(gain, 0.5), aten.sigmoid(aten.amax(x, [0]))))",
    "aten.add(x, aten.mul.Tensor(aten.add_.Tensor(count, 1), 0.25))",
    f"aten.add(x, aten.sum({_CACHE_WRITE}, [0]))",
    "[aten.copy_(total, aten.sin(aten.select(x, 0, 0))), x][1]",
    "aten.sub(x, total)",
    "aten.mul(x, gain)",
]


@dataclass
class RandomProgram:
    # Each method's steps.
    methods: dict[str, list[str]]
    buffers: dict[str, torch.Tensor]
    # The methods whose number of rows is dynamic, from 2 to 6.
    dynamic: set[str]
    rules: str
    # Whether the file is made by `engine.to_executorch`. Otherwise its methods may overwrite each other's buffers.
    saved_by_engine: bool

    def run(self, method: str, values: dict[str, torch.Tensor]) -> torch.Tensor:
        """`values` has `x` and the buffers, which it changes in place."""
        for step in self.methods[method]:
            values = values | {"x": compile_call(Source.loose(step), values)(values)}
        return values["x"]

    def _export(self, method: str) -> Any:
        inputs = {name: Input(tensor, "state", {}) for name, tensor in self.buffers.items()}
        inputs["x"] = Input(torch.ones(ROWS, WIDTH), "input", {0: (2, 6)} if method in self.dynamic else {})
        return ExampleModel(functools.partial(self.run, method), inputs).export()

    def lower(self) -> bytes:
        programs = {method: self._export(method) for method in self.methods}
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
    methods: dict[str, list[str]] = {}
    for name in ("first", "second", "third")[: rng.randint(2, 3)]:
        steps = [rng.choice(IN_COREML), rng.choice(ON_THE_CPU), *rng.sample(WITH_STATE, rng.randint(not methods, 2))]
        methods[name] = rng.sample(steps, len(steps))
    dynamic = {name for name in methods if rng.random() < 0.4}
    return RandomProgram(methods, buffers, dynamic, rng.choice(["ios17", "ios18"]), rng.random() < 0.75)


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
            found["eager"] = program.run(name, program.buffers | {"x": x})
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
                print(f"seed {seed}: {problem}\n  {generate(seed).methods}", flush=True)
            outcomes[problem is None] += 1
    print(f"{outcomes[True]} of {args.count} programs agree")
    return int(outcomes[False] > 0)


if __name__ == "__main__":
    sys.exit(main())
