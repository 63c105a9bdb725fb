"""Plants faults in converted checkpoints, one at a time, and counts those that `verify` catches.

    python -m tools.plant_faults [--models minilm,resnet18] [--faults 40] [--seed 0]

A fault is planted in the MIL that the lowering saved. It counts if it moves the example's output by more than ten times
what float16 does. Each unchanged model must pass. The checkpoints are downloaded from Hugging Face.
"""

from __future__ import annotations

import argparse
import contextlib
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from engine import RulesPartitioner
from engine.driver.pipeline.lowering import Lowering
from engine.numerics.interpreter import execution
from engine.numerics.interpreter.kernels import KERNELS
from engine.numerics.tolerance import Tolerance
from engine.process_settings import silence
from engine.runtime.execution.edge import EdgeRunner
from engine.runtime.verification.verifier import Verifier

CLEARLY = 10
TEXT = "The ferry left the harbour an hour late, because fog had hidden the buoys since dawn."
SWAPS = {"add": "sub", "sub": "add", "mul": "add", "gelu": "relu", "relu": "silu", "tanh": "sigmoid", "silu": "relu"}
Arguments = dict[str, Any]


class _First(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]


def _text_model(name: str, kind: str, **config: Any) -> tuple[Any, torch.Tensor]:
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :12].clone()
    return _First(getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **config)), ids


def _smooth_noise(*shape: int) -> torch.Tensor:
    return torch.nn.functional.interpolate(torch.randn(1, shape[0], 10, 10), shape[1:], mode="bicubic")


def _resnet() -> tuple[Any, torch.Tensor]:
    import huggingface_hub
    import safetensors.torch
    import torchvision

    model = torchvision.models.resnet18()
    weights = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model.load_state_dict(safetensors.torch.load_file(weights))
    return model, _smooth_noise(3, 128, 128)


def _whisper() -> tuple[Any, torch.Tensor]:
    """The encoder, on two seconds of sound."""
    import transformers

    encoder, frames = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder, 100
    encoder.config.max_source_positions = frames
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:frames].clone())
    return _First(encoder), 0.5 * _smooth_noise(1, 80, 2 * frames)[0]


MODELS: dict[str, Callable[[], tuple[Any, torch.Tensor]]] = {
    "minilm": lambda: _text_model("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "resnet18": _resnet,
    "whisper": _whisper,
    "distilgpt2": lambda: _text_model("distilbert/distilgpt2", "AutoModelForCausalLM", use_cache=False),
}


@dataclass(frozen=True)
class Fault:
    kind: str
    op: Any
    # What the op computes instead, from its arguments.
    compute: Callable[[Arguments], list[torch.Tensor]]


def faults_of(op: Any) -> Iterator[Fault]:
    own = KERNELS.get(op.op_type)
    if own is None or op.op_type.startswith("const") or op.blocks:
        return
    if other := SWAPS.get(op.op_type):
        yield Fault("swapped op", op, lambda given: KERNELS[other]({k: given[k] for k in "xy" if k in given}))
    if op.op_type == "softmax":
        yield Fault("swapped axis", op, lambda given: own(given | {"axis": torch.tensor(-2)}))
    if op.op_type == "conv" and op.weight.shape[-1] > 1:
        square = op.weight.rank == 4
        turn = (lambda weight: weight.mT) if square else (lambda weight: weight.flip(-1))
        yield Fault("swapped axis", op, lambda given: own(given | {"weight": turn(given["weight"])}))
    if op.op_type == "linear" and op.weight.shape[0] == op.weight.shape[1]:
        yield Fault("swapped axis", op, lambda given: own(given | {"weight": given["weight"].T}))
    for bias in {"bias", "beta"} & op.inputs.keys() if op.op_type in ("linear", "conv", "layer_norm") else ():
        yield Fault("dropped bias", op, lambda given, bias=bias: own(given | {bias: 0 * given[bias]}))  # type: ignore[misc]
    if "epsilon" in op.inputs:
        yield Fault("epsilon", op, lambda given: own(given | {"epsilon": torch.tensor(1e-2)}))
    if op.op_type in ("linear", "conv", "matmul", "mul", "layer_norm", "softmax", "scaled_dot_product_attention"):
        yield Fault("scale", op, lambda given: [1.1 * result for result in own(given)])


@contextlib.contextmanager
def planted(fault: Fault) -> Iterator[None]:
    """Injects the fault into every run of the saved program, with or without rounding."""
    compute = execution.Interpreter._compute

    def faulty(self: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        if op is not fault.op:
            return compute(self, op, *args, **kwargs)
        kernel = mock.Mock(side_effect=fault.compute, takes=KERNELS[op.op_type].takes)
        with mock.patch.object(execution, "KERNELS", {op.op_type: kernel}):
            return compute(self, op, *args, **kwargs)

    with mock.patch.object(execution.Interpreter, "_compute", faulty):
        yield


def choose(function: Any, count: int, seed: int) -> list[Fault]:
    """Picks `count` faults, spread as evenly over the kinds as the model allows."""
    faults = [fault for op in function.operations for fault in faults_of(op)]
    random.Random(seed).shuffle(faults)
    seen: Counter[str] = Counter()
    turns = []
    for fault in faults:
        seen[fault.kind] += 1
        turns.append(seen[fault.kind])
    return [fault for _, fault in sorted(zip(turns, faults, strict=True), key=lambda pair: pair[0])][:count]


def try_model(name: str, module: Any, example: torch.Tensor, count: int, seed: int) -> Counter[str]:
    programs = {"forward": torch.export.export(module.eval(), (example,))}
    runner = EdgeRunner({"forward": Lowering(programs, RulesPartitioner("ios18")).edge.exported_program()})
    unchanged = Verifier(programs, runner, Tolerance("fp16")).run()
    if not unchanged.passed:
        print(unchanged)
    with torch.no_grad():
        want = module(example)
    right = runner.restart()("forward", [example])[0]
    noise, tally = float((right - want).norm()), Counter({"false alarms": int(not unchanged.passed)})
    function = max((d.saved.function for d in runner.delegates["forward"].values()), key=lambda f: len(f.operations))
    perturbed_runners: dict[int, Any] = {}
    for fault in choose(function, count, seed):
        with planted(fault):
            moved = float((runner.restart()("forward", [example])[0] - right).norm().nan_to_num(torch.inf)) / noise
            # Without seeded inputs, which could only catch more, and without the search for a culprit.
            verifier = Verifier(programs, runner.restart(), Tolerance("fp16"), thorough=False)
            verifier.reruns.perturbed_runners = (
                perturbed_runners  # Each fault is tried on the same call, so eager need not run again.
            )
            caught = verifier.run().status == "failed"
        size = "clear" if moved > CLEARLY else "slight"
        tally.update([size, *[f"{size} caught"] * caught])
        if size == "clear" and not caught:
            print(f"  missed: {fault.kind} at {fault.op.name}, {moved:.0f} times float16's error")
    print(f"{name}: unchanged {unchanged.status} at {unchanged.outputs[0].snr_db} dB; {summary(tally)}", flush=True)
    return tally


def summary(tally: Counter[str]) -> str:
    clear, slight = (f"{tally[f'{size} caught']} of {tally[size]}" for size in ("clear", "slight"))
    return f"caught {clear} clear faults, and {slight} slighter ones"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", default=",".join(MODELS), help=f"some of {', '.join(MODELS)}")
    parser.add_argument("--faults", type=int, default=40, help="for each model")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if unknown := set(args.models.split(",")) - MODELS.keys():
        parser.error(f"there is no model {unknown.pop()!r}")
    torch.set_num_threads(1)
    total: Counter[str] = Counter()
    for name in args.models.split(","):
        torch.manual_seed(args.seed)
        with silence():
            total += try_model(name, *MODELS[name](), args.faults, args.seed)
    print(f"in all: {summary(total)}; {total['false alarms']} false alarms")
    return int(bool(total["false alarms"]) or total["clear caught"] < 0.99 * total["clear"])


if __name__ == "__main__":
    sys.exit(main())
