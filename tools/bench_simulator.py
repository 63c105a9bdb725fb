"""Times one decoding step of SmolLM2 on ExecuTorch's runtime with simulated Core ML, and in eager PyTorch.

The file is the model.pte that `engine export` wrote. Eager is the published model in float32, with its default cache.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch
import transformers

from engine.backend.coreml.pte_files import read_pte
from engine.runtime.execution.native import NativeProgram
from tools.bench_export import SMOLLM2

PROMPT_LENGTH = 32
GOAL = 3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args()
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    start = time.process_time()
    program = NativeProgram(read_pte(args.file))
    loading, tokens = time.process_time() - start, torch.arange(PROMPT_LENGTH)[None] + 100
    for position in range(PROMPT_LENGTH):
        program("forward", tokens[:, position : position + 1], torch.tensor([position]))
    times = []
    with torch.no_grad():
        result = model(tokens, use_cache=True)
        for position in range(PROMPT_LENGTH, PROMPT_LENGTH + args.tokens):
            # Alternating the two exposes both to the same background load.
            token, start = result.logits[:, -1:].argmax(-1), time.process_time()
            result = model(token, past_key_values=result.past_key_values, use_cache=True)
            middle = time.process_time()
            program("forward", token, torch.tensor([position]))
            times.append((middle - start, time.process_time() - middle))
    eager, runtime = (statistics.median(column) for column in zip(*times, strict=True))
    print(f"SmolLM2, {model.config.num_hidden_layers} layers; one thread; CPU time, median of {args.tokens} tokens")
    print(f"eager    {eager * 1e3:7.1f} ms a token")
    print(
        f"runtime  {runtime * 1e3:7.1f} ms a token ({runtime / eager:.2f} times eager), with {program.coreml} Core ML"
    )
    print(f"loading  {loading:7.1f} s")
    return int(runtime > GOAL * eager)


if __name__ == "__main__":
    sys.exit(main())
