"""Measures SmolLM2's folder in ExecuTorch's own LLM runner, and the stock partitioner's lowering of the same method.

All times are CPU times on one thread. Core ML is simulated, so they say nothing about a device.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import engine
from engine.driver.export.checkpoint import Checkpoint
from engine.driver.export.exporter import _traced
from engine.driver.export.manifest import MODEL, TOKENIZER, read_manifest
from engine.driver.export.tasks.base import Method, Sizes
from engine.driver.export.tasks.task_detection import load_task
from engine.driver.export.tasks.text_generation import DEFAULT_CHUNK
from engine.driver.pipeline.lowering import configure_lowering
from engine.language.rules.loader import read_rules
from tools.measuring import measure

PROMPT_TOKENS, NEW_TOKENS, TIMED_TOKENS = 200, 32, 256
SPEEDUP_GOAL = 8


def prompt_of(source: str, length: int) -> str:
    """From a page of Python's manual that the export does not read."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return tokenizer.decode(tokenizer(" ".join(topics["exceptions"].split())).input_ids[:length])


def in_the_runner(folder: Path, prompt: str, count: int) -> tuple[str, float]:
    """The new text, and the seconds that it took once the file was loaded."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # The runner prints each token and its timings.
    engine.simulate()
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    runner, pieces = TextLLMRunner(str(folder / MODEL), str(folder / TOKENIZER)), list[str]()
    runner.generate("a", GenerationConfig(max_new_tokens=1))
    runner.reset()
    start = time.process_time()
    runner.generate(prompt, GenerationConfig(echo=False, max_new_tokens=count, temperature=0.0), pieces.append)
    return "".join(pieces), time.process_time() - start


def gives_eagers_tokens(folder: Path, source: str) -> bool:
    prompt, tokenizer = prompt_of(source, PROMPT_TOKENS), transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    given = tokenizer(prompt, return_tensors="pt")
    want = model.generate(**given, do_sample=False, max_new_tokens=NEW_TOKENS)[0, given.input_ids.shape[1] :]
    got, _ = measure(lambda: in_the_runner(folder, prompt, NEW_TOKENS)).result
    same = got == tokenizer.decode(want)
    print(f"after {given.input_ids.shape[1]} tokens, {len(want)} {'are' if same else 'are NOT'} eager's: {got!r}")
    return same


def seconds_to_read(folder: Path, source: str) -> float:
    _, seconds = measure(lambda: in_the_runner(folder, prompt_of(source, TIMED_TOKENS), 1)).result
    print(f"--prefill {read_manifest(folder).prefill} reads {TIMED_TOKENS} tokens in {seconds:.1f} s", flush=True)
    return seconds


def stock_lowering(source: str) -> str:
    """Loads, traces and lowers the method that `engine export` makes, and checks nothing.

    The stock partitioner fails on the padding of a dynamic length, so it gets a full chunk. The cache's writes stay
    outside Core ML, as they do in our file.
    """
    task = load_task(Checkpoint(source), None, Sizes())
    full = (torch.arange(DEFAULT_CHUNK)[None], torch.arange(DEFAULT_CHUNK))
    programs = {"forward": _traced(Method(task.methods["forward"].module, full), source, in_float16=True)}
    options = task.lowering_options({"skip_ops_for_coreml_delegation": ["aten.index_put.default"]})
    lowering = configure_lowering(programs, read_rules(["ios18"]), stock=True, **options)
    return f"{len(lowering.pte.buffer) / 1e6:,.0f} MB"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="an export with the defaults")
    parser.add_argument("--by-token", type=Path, metavar="FOLDER", help="one with --prefill token, to compare with")
    parser.add_argument("--stock", action="store_true", help="time only the stock partitioner's lowering")
    args = parser.parse_args()
    torch.set_num_threads(1)
    source = read_manifest(args.folder).source
    if args.stock:
        imports, found = time.process_time(), measure(lambda: stock_lowering(source))
        print(f"stock: {imports + found.seconds:.0f} s with the imports, {found.peak_mb / 1e3:.1f} GB; {found.result}")
        return 0
    holds, seconds = gives_eagers_tokens(args.folder, source), seconds_to_read(args.folder, source)
    if args.by_token:
        print(f"chunks are {(ratio := seconds_to_read(args.by_token, source) / seconds):.1f} times as fast")
        holds &= ratio >= SPEEDUP_GOAL
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
