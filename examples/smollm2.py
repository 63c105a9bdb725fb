"""SmolLM2-135M as published, from the hub to a .pte for ExecuTorch's LLM runner. Needs transformers.

    python examples/smollm2.py smollm2.pte

It writes the tokenizer beside the file, lets the stock runner answer a question, and compares the answer with eager's.
The runner shares no memory between methods, so one `forward` of dynamic length takes the prompt and each new token.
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
# Export requires the dynamic length to stay below the cache's.
LONGEST = CONTEXT - 1
QUESTION = "Why is the sky blue?"
# Rounding may decide a choice between two logits that are closer than this: bfloat16 has steps of 0.125 from 16 to 32.
NEAR_TIE = 0.25


def load(dtype: Any, **config: int) -> Any:
    cache = {"batch_size": 1, "max_cache_len": CONTEXT}
    generation = transformers.GenerationConfig(use_cache=True, cache_implementation="static", cache_config=cache)
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype, generation_config=generation, **config)


def export(model: Any, prompt: torch.Tensor) -> Any:
    length = torch.export.Dim("length", min=1, max=LONGEST)
    sizes = {"input_ids": {1: length}, "cache_position": {0: length}}
    return convert_and_export_with_cache(model, prompt, torch.arange(prompt.shape[1]), sizes, strict=True)


def runner_metadata(tokenizer: Any) -> dict[str, Any]:
    """If the context were longer than the longest call, the runner would take the cache for a ring buffer."""
    lengths = {"get_max_seq_len": LONGEST, "get_max_context_len": LONGEST}
    return lengths | {"enable_dynamic_shape": True, "use_kv_cache": True, "get_eos_ids": [tokenizer.eos_token_id]}


def generate(pte: Path, tokenizer_file: Path, prompt: str, count: int) -> list[str]:
    """The text of each new token, decoded greedily by the stock runner."""
    engine.simulate()  # It does nothing on a Mac.
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    pieces: list[str] = []
    config = GenerationConfig(echo=False, max_new_tokens=count, temperature=0.0)
    TextLLMRunner(str(pte), str(tokenizer_file)).generate(prompt, config, pieces.append)
    return pieces


def agrees_with_eager(model: Any, tokenizer: Any, prompt: torch.Tensor, pieces: list[str]) -> bool:
    """Whether each of the runner's tokens is float32 eager's choice, or nearly tied with it."""
    tokens, same = prompt, 0
    for piece in pieces:
        with torch.no_grad():
            logits = model(tokens, use_cache=False).logits[0, -1]
        ranked = logits.argsort(descending=True)[: int((logits >= logits.max() - NEAR_TIE).sum())]
        chosen = next((token for token in ranked if tokenizer.decode(token) == piece), None)
        if chosen is None:
            print(f"the runner wrote {piece!r} where eager writes {tokenizer.decode(ranked[0])!r}")
            return False
        tokens, same = torch.cat([tokens, chosen.view(1, 1)], dim=1), same + int(chosen == ranked[0])
    print(f"{same} of {len(pieces)} tokens are eager's choice, and {len(pieces) - same} are nearly tied with it")
    return bool(pieces)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--verify", action="store_true", help="also run engine.verify on the file, which is slow")
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    chat = [{"role": "user", "content": QUESTION}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)  # The runner applies none.
    prompt = tokenizer(text, return_tensors="pt")["input_ids"]
    program, length = export(load("auto", num_hidden_layers=args.layers), prompt), prompt.shape[1]

    samples = [(prompt, torch.arange(length)), (prompt[:, -1:], torch.tensor([length]))]
    partitioner = engine.RulesPartitioner(rules="ios18", fix=True, samples=samples)
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner], constant_methods=runner_metadata(tokenizer))
    args.output.write_bytes(engine.to_executorch(edge).buffer)
    tokenizer_file = args.output.with_suffix(".tokenizer.json")
    tokenizer.backend_tokenizer.save(str(tokenizer_file))
    print(partitioner.plan)
    if args.verify:
        print(report := engine.verify(program, lowered=args.output, samples=samples))
        if not report.passed:
            return 1

    pieces = generate(args.output, tokenizer_file, text, args.tokens)
    print(repr("".join(pieces)))
    return 0 if agrees_with_eager(load(torch.float32, num_hidden_layers=args.layers), tokenizer, prompt, pieces) else 1


if __name__ == "__main__":
    sys.exit(main())
