"""SmolLM2-135M as published, from the hub to a .pte with a prefill and a decode method. Needs transformers.

    python examples/smollm2.py smollm2.pte

It then decodes greedily with the file, in the reference interpreter, and compares each token with eager's.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from executorch.exir import to_edge_transform_and_lower
from transformers.integrations.executorch import convert_and_export_with_cache

import engine

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 128
QUESTION = "Why is the sky blue?"
# A choice between logits that are closer than this is a near tie: bfloat16 has steps of 0.125 from 16 to 32.
NEAR_TIE = 0.25


def load(dtype: Any, **config: int) -> Any:
    cache = {"batch_size": 1, "max_cache_len": CONTEXT}
    generation = transformers.GenerationConfig(use_cache=True, cache_implementation="static", cache_config=cache)
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype, generation_config=generation, **config)


def export(model: Any, prompt: torch.Tensor) -> dict[str, Any]:
    length = torch.export.Dim("length", min=1, max=CONTEXT - 1)
    sizes = {"input_ids": {1: length}, "cache_position": {0: length}}
    return {
        "prefill": convert_and_export_with_cache(model, prompt, torch.arange(prompt.shape[1]), sizes, strict=True),
        "decode": convert_and_export_with_cache(model, prompt[:, :1], torch.arange(1), strict=True),
    }


def decode_greedily(path: Path, prompt: torch.Tensor, count: int) -> torch.Tensor:
    program, tokens = engine.interpret(path), prompt
    (logits,) = program("prefill", prompt, torch.arange(prompt.shape[1]))
    for position in range(prompt.shape[1], prompt.shape[1] + count):
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
        (logits,) = program("decode", tokens[:, -1:], torch.tensor([position]))
    return tokens


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    prompt, length = prompt["input_ids"], prompt["input_ids"].shape[1]
    methods = export(load("auto", num_hidden_layers=args.layers), prompt)

    samples = [("prefill", (prompt, torch.arange(length))), ("decode", (prompt[:, -1:], torch.tensor([length])))]
    partitioner = engine.RulesPartitioner(rules="ios18", fix=True, samples=samples)
    edge = to_edge_transform_and_lower(methods, partitioner=[partitioner])
    args.output.write_bytes(engine.to_executorch(edge).buffer)
    print(*partitioner.plans, sep="\n\n")
    report = engine.verify(methods, lowered=args.output, samples=samples)
    print(report)

    tokens = decode_greedily(args.output, prompt, args.tokens)
    with torch.no_grad():
        eager = load(torch.float32, num_hidden_layers=args.layers)(tokens[:, :-1], use_cache=False).logits
    eager, chosen = eager[0, length - 1 :], tokens[0, length:]
    behind = eager.amax(-1) - eager.gather(-1, chosen[:, None])[:, 0]
    print(repr(tokenizer.decode(chosen)))
    print(f"{int((behind == 0).sum())} of {len(chosen)} tokens are eager's; the worst is {behind.max():.3f} behind")
    return 0 if report.passed and behind.max() <= NEAR_TIE else 1


if __name__ == "__main__":
    sys.exit(main())
