"""Compresses published checkpoints, beside torchao, and measures size against loss on inputs that neither saw.

    python -m tools.compression_table [NAME ...] [--rows ROW ...]

Prints a Markdown table. Each file is run in the reference interpreter and compared with the float32 model. Texts come
from Python's own manual, and pictures are synthetic.
"""

from __future__ import annotations

import argparse
import copy
import functools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import timm
import torch
import transformers
from executorch.exir import to_edge_transform_and_lower
from torch import Tensor, nn
from torchao.quantization import IntxWeightOnlyConfig, PerAxis, PerGroup, quantize_

import engine
from engine.process_settings import silence
from engine.terminal import size_in_bytes
from tools import varied_inputs
from tools.checkpoints import decibels
from tools.measuring import measure
from tools.published import MainOutput

_TOKENS, _SAMPLES, _UNSEEN = 64, 24, 8
_GROUP = 32
ROWS = ("torchao", "same-size", "int8", "palette6", "int4", "palette4")


@dataclass(frozen=True)
class Subject:
    module: nn.Module
    samples: list[Tensor]
    unseen: list[Tensor]
    predicts_tokens: bool = False


def _text(name: str, loader: Any, **keywords: Any) -> Subject:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def windows(page: str, count: int) -> list[Tensor]:
        ids = tokenizer(" ".join(topics[page].split()[:2000])).input_ids[: _TOKENS * count]
        return [row.clone() for row in torch.tensor(ids).reshape(count, 1, _TOKENS)]

    module = MainOutput(loader.from_pretrained(name, dtype=torch.float32), keywords)
    return Subject(module, windows("types", _SAMPLES), windows("compound", _UNSEEN), bool(keywords))


def _vision(name: str) -> Subject:
    pictures = varied_inputs.pictures()
    return Subject(MainOutput(timm.create_model(f"hf_hub:{name}", pretrained=True), {}), pictures[::2], pictures[1::2])


SUBJECTS: dict[str, Callable[[str], Subject]] = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": lambda n: _text(n, transformers.AutoModelForCausalLM, use_cache=False),
    "sentence-transformers/all-MiniLM-L6-v2": lambda name: _text(name, transformers.AutoModel),
    "timm/resnet18.a1_in1k": _vision,
}


def _by_torchao(module: nn.Module) -> nn.Module:
    """Int4 in groups of 32, or by channel where that does not divide a layer's inputs. A tied weight stays tied."""
    module = copy.deepcopy(module)
    layers = [each for each in module.modules() if isinstance(each, nn.Linear | nn.Embedding | nn.Conv2d)]
    sources = [layer.weight for layer in layers]
    for layer, source in zip(layers, sources, strict=True):
        if (first := layers[[each is source for each in sources].index(True)]) is not layer:
            layer.weight = first.weight
        else:
            granularity = PerAxis(0) if source.shape[1] % _GROUP else PerGroup(_GROUP)
            quantize_(layer, IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=granularity), lambda *_: True)
    return module


def _measured(subject: Subject, row: str, size: int) -> tuple[int, str]:
    options: dict[str, Any] = {"samples": [(sample,) for sample in subject.samples]}
    options = {} if row == "torchao" else options | ({"max_size": size} if row == "same-size" else {"weights": row})
    module = _by_torchao(subject.module) if row == "torchao" else subject.module
    with silence():
        partitioner = engine.RulesPartitioner("ios18", fix=True, **options)
        edge = to_edge_transform_and_lower(
            torch.export.export(module, (subject.samples[0],)), partitioner=[partitioner]
        )
        file = engine.to_executorch(edge).buffer
    run = engine.interpret(file)
    with torch.no_grad():
        got, want = (torch.cat(list(map(f, subject.unseen))) for f in (lambda x: run("forward", x)[0], subject.module))
    divergence = (want.softmax(-1) * (want.log_softmax(-1) - got.log_softmax(-1))).sum(-1).mean()
    agreement = (got.argmax(-1) == want.argmax(-1)).float().mean()
    tokens = f"{divergence:.3f} | {math.floor(100 * agreement)}%" if subject.predicts_tokens else " | "
    stays = not any("leave" in weight.neural_engine for weight in partitioner.plan.weights)
    return len(file), f"{size_in_bytes(len(file))} | {decibels(got, want):.1f} | {tokens} | {'yes' if stays else 'no'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="parts of the checkpoints' names; all of them by default")
    parser.add_argument("--rows", nargs="+", default=ROWS[1:], choices=ROWS[1:], help="torchao's row is always made")
    args = parser.parse_args()
    # A forked process cannot use threads that its parent has started.
    torch.set_num_threads(1)
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    print("| checkpoint | weights | size | dB | KL | top-1 | suits the Neural Engine | CPU time |\n|" + " --- |" * 8)
    for name in (name for name in SUBJECTS if not args.names or any(part in name for part in args.names)):
        subject, size = SUBJECTS[name](name), 0
        for row in ("torchao", *args.rows):
            outcome = measure(functools.partial(_measured, subject, row, size))
            size = size or outcome.result[0]
            print(f"| `{name}` | {row} | {outcome.result[1]} | {outcome.seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
