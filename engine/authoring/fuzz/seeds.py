"""The programs that a search starts from: a rule's examples, and PyTorch's own samples of its ops."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Collection, Iterator
from typing import Any

import torch

from engine import torch_internals
from engine.authoring.examples.builder import BuiltExample
from engine.authoring.fuzz.builder import values_of
from engine.authoring.fuzz.operator_samples import is_comparable, samples_of
from engine.authoring.fuzz.programs import Ref, Setting, SmallProgram, Step
from engine.authoring.fuzz.recorder import ProgramRecorder
from engine.errors import LimitError
from engine.graph import ops
from engine.graph.facts.nodes import literal
from engine.numerics.notation import Input

_SAMPLES_AN_OP = 12
_MOST_SAMPLE_ELEMENTS = 4000


def from_example(example: BuiltExample) -> SmallProgram | None:
    """None for one that cannot be written as steps, such as one with state or control flow."""
    setting = Setting(example.ios, example.precision, example.chip, example.spec.os)
    recorder = ProgramRecorder(SmallProgram(setting, dict(example.inputs)), example.is_mil)
    names = {name: recorder.symbol(Ref(name), given.tensor) for name, given in example.inputs.items()}
    try:
        outputs = recorder.record(example.call, names)
    except LimitError:
        raise
    except Exception:  # The example's own test reports a mistake in it.
        return None
    program = SmallProgram(setting, recorder.program.inputs, recorder.program.steps, outputs).pruned()
    return None if any(given.role == "state" for given in program.inputs.values()) else program


class _CallsOf(torch_internals.TorchDispatchMode):
    """Collects the calls of some ops, also among the pieces of composite ones."""

    def __init__(self, wanted: Collection[str] | None) -> None:
        super().__init__()
        self._wanted = wanted
        self.calls: list[tuple[str, dict[str, Any]]] = []

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (self._wanted is None or str(op) in self._wanted) and not torch_internals.schema(op).is_mutable:
            self.calls.append((str(op), ops.bind(str(op), tuple(args), kwargs or {})))
        with self:
            result = op.decompose(*args, **(kwargs or {}))
        return op(*args, **(kwargs or {})) if result is NotImplemented else result


def from_operator_samples(
    wanted: Collection[str] | None, setting: Setting, rng: random.Random
) -> Iterator[SmallProgram]:
    """Calls of the wanted overloads, or of any for None, as PyTorch's OpInfo samples make them."""
    infos = list(filter(is_comparable, torch_internals.operator_infos()))
    stems = {op.split(".")[1].strip("_").removesuffix("_copy") for op in wanted or ()}
    chosen = [info for info in infos if _related(info, stems)] if wanted else rng.sample(infos, 40)
    for info in chosen:
        dtypes = [dtype for dtype in (torch.float32, torch.int64, torch.complex64) if info.supports_dtype(dtype, "cpu")]
        with torch.random.fork_rng(devices=[]), contextlib.suppress(Exception):
            torch.manual_seed(rng.getrandbits(31))
            samples = samples_of(info, dtypes[0])
            found = _CallsOf(wanted)
            for sample in rng.sample(samples, min(len(samples), _SAMPLES_AN_OP)):
                # Only in inference mode do composite ops reach the recorder whole.
                with contextlib.suppress(Exception), torch.inference_mode(), found:
                    sample.op(*sample.args, **sample.kwargs)
            programs = [program for op, arguments in found.calls if (program := _of_call(op, arguments, setting))]
            yield from filter(values_of, programs[: 2 * _SAMPLES_AN_OP])


def _related(info: Any, stems: Collection[str]) -> bool:
    """By name, since an OpInfo is for a function, which may call an op of a slightly different name."""
    names = {info.name.rpartition(".")[2], info.name.replace(".", "_"), info.aten_name or ""} - {""}
    return any(name == stem or (len(name) > 4 and name in stem) for name in names for stem in stems) or (
        "interpolate" in names and any("upsample" in stem for stem in stems)
    )


def _of_call(op: str, arguments: dict[str, Any], setting: Setting) -> SmallProgram | None:
    inputs: dict[str, Input] = {}

    def written(leaf: Any) -> Any:
        if not torch.is_tensor(leaf):
            return literal(leaf)
        inputs[name := f"x{len(inputs)}"] = Input(leaf.clone(memory_format=torch.contiguous_format), "input", {})
        return Ref(name)

    tensors = [leaf for leaf in torch_internals.tree_leaves(arguments) if torch.is_tensor(leaf)]
    if any(t.layout != torch.strided or not 0 < t.numel() <= _MOST_SAMPLE_ELEMENTS for t in tensors):
        return None
    kept = {name: value for name, value in arguments.items() if name not in ("device", "layout", "pin_memory")}
    lists = {name: list(value) if isinstance(value, tuple) else value for name, value in kept.items()}
    step = Step(op, torch_internals.tree_map(written, lists))
    return SmallProgram(setting, inputs, {"t0": step}, (Ref("t0"),))
