"""Times whole lowerings, from exported program to .pte bytes, beside the stock partitioner. The trial conversion is on.

python -m tools.bench_lowering [MODEL ...] [--fix]
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import os
from collections.abc import Callable
from typing import Any

import torch
import torchvision
import transformers
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir import to_edge_transform_and_lower

from engine import RulesPartitioner
from engine.backend.coreml import internals
from engine.process_settings import silence
from tools.measuring import fastest, measure


def export(model: Any, *inputs: Any) -> Any:
    return torch.export.export(model.eval(), inputs)


def vision(name: str) -> Any:
    return export(torchvision.models.get_model(name), torch.rand(1, 3, 224, 224))


def bert() -> Any:
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_hidden_layers": 6}
    return export(transformers.BertModel(transformers.BertConfig(**sizes)), torch.ones(1, 64, dtype=torch.long))


def smollm2() -> Any:
    """8 layers with their real weights, on 20 tokens. With a cache, the stock partitioner cannot lower it."""
    options = {"dtype": torch.float32, "num_hidden_layers": 8, "use_cache": False}
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", **options)
    return export(model, torch.arange(20)[None] * 97 + 1)


def linears(count: int, width: int) -> Any:
    layers = [layer for _ in range(count) for layer in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    return export(torch.nn.Sequential(*layers), torch.rand(1, width))


MODELS: dict[str, Callable[[], Any]] = {
    "mlp": lambda: linears(3, 64),
    "resnet18": lambda: vision("resnet18"),
    "mobilenet_v3_small": lambda: vision("mobilenet_v3_small"),
    "bert": bert,
    "smollm2": smollm2,
    "500mb": lambda: linears(30, 2048),
}


def lower(program: Any, partitioner: Any) -> None:
    """Making the partitioner is part of the work."""
    specs = CoreMLBackend.generate_compile_specs(minimum_deployment_target=internals.opset(18))
    with silence(), contextlib.redirect_stderr(io.StringIO()):
        to_edge_transform_and_lower(program, partitioner=[partitioner(compile_specs=specs)]).to_executorch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--fix", action="store_true", help="time the rules with fix=True")
    args = parser.parse_args()
    # A forked process cannot use threads that its parent has started.
    torch.set_num_threads(1)
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    ours = functools.partial(RulesPartitioner, fix=args.fix)
    smallest = linears(1, 2)
    lower(smallest, CoreMLPartitioner)  # Pays for the libraries' lazy imports.
    first = measure(lambda: lower(smallest, RulesPartitioner))
    lower(smallest, RulesPartitioner)
    later = measure(lambda: lower(smallest, RulesPartitioner))
    print(f"loading the rules, once a process: {first.seconds - later.seconds:.2f} s")
    for name in args.models:
        with_partitioner = functools.partial(functools.partial, lower, MODELS[name]())
        stock, rules = fastest(
            args.runs, stock=with_partitioner(CoreMLPartitioner), rules=with_partitioner(ours)
        ).values()
        print(
            f"{name}: {stock.seconds:.2f} s stock, {rules.seconds:.2f} s rules ({rules.seconds / stock.seconds:.2f}x); "
            f"peak {stock.peak_mb:.0f} MB, {rules.peak_mb:.0f} MB ({rules.peak_mb / stock.peak_mb:.2f}x)",
            flush=True,
        )


if __name__ == "__main__":
    main()
