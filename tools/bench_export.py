"""Exports published checkpoints with `engine export`, and compares what their folders answer with the published models.

Each export is a process of its own on one thread, so its CPU time includes the imports. No input here is one that the
export saw. The speech needs espeak-ng. Exits 1 if an answer differs or a budget is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.text import share
from tools.measuring import measure

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPOKEN = "The weather is cold today, so please close the window before you leave."
REVIEWS = "A warm, funny film that I would gladly see again.", "Two hours that I will never get back."
# Whether the folder agrees with the published model, and what it answered.
Verdict = tuple[bool, str]


def chat(name: str, folder: Path) -> Verdict:
    import transformers

    import engine

    turn = {"role": "user", "content": "Why is the sky blue?"}
    prompt = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        [turn], add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    want = model.generate(**prompt, do_sample=False, max_new_tokens=32)[0, prompt["input_ids"].shape[1] :].tolist()
    got = engine.run(folder, turn["content"], max_new_tokens=32)
    same = sum(ours == theirs for ours, theirs in zip(got.tokens or [], want, strict=False))
    return got.tokens == want, f"{same} of {len(want)} tokens are eager's: {got.text!r}"


def transcript(name: str, folder: Path) -> Verdict:
    import transformers

    import engine
    from engine.hub.inputs import read_sound

    subprocess.run(["espeak-ng", "-s", "140", "-w", sound := folder.with_suffix(".wav"), SPOKEN], check=True)
    processor = transformers.AutoProcessor.from_pretrained(name)
    features = processor(read_sound(sound, 16000).numpy(), sampling_rate=16000, return_tensors="pt")
    tokens = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name).generate(**features, task="transcribe")
    got = engine.run(folder, input=sound).text
    return got == processor.decode(tokens[0], skip_special_tokens=True).strip(), repr(got)


def translation(name: str, folder: Path) -> Verdict:
    import transformers

    import engine

    text, tokenizer = f"translate English to German: {SPOKEN}", transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokens = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=64, num_beams=1)
    got = engine.run(folder, text, max_new_tokens=64).text
    return got == tokenizer.decode(tokens[0], skip_special_tokens=True).strip(), repr(got)


def embedding(name: str, folder: Path) -> Verdict:
    import torch
    import transformers

    import engine

    tokens = transformers.AutoTokenizer.from_pretrained(name)(SPOKEN, return_tensors="pt")
    mean = transformers.AutoModel.from_pretrained(name)(**tokens)[0][0].mean(0).detach()
    distance = float(torch.dist(torch.tensor(engine.run(folder, SPOKEN).embedding), mean / mean.norm()))
    return distance < 0.02, f"{distance:.4f} from the published unit vector"


def labels(name: str, folder: Path) -> Verdict:
    import sklearn.datasets  # ExecuTorch depends on it, and it has two photographs.
    import transformers

    import engine

    task = json.loads((folder / "export.json").read_text())["task"]
    photographs = [str(path) for path in sklearn.datasets.load_sample_images().filenames]
    published, same, found = transformers.pipeline(task, name), True, []
    for given in REVIEWS if task == "text-classification" else photographs:
        answer = engine.run(folder, given) if given in REVIEWS else engine.run(folder, input=given)
        got, want = (answer.labels or [])[0], published(given)[0]
        same &= got.label == want["label"] and abs(got.score - want["score"]) < 0.02
        found.append(f"{got.label} {got.score:.3f} (published: {want['score']:.3f})")
    return same, "; ".join(found)


def save_llama_1b(folder: Path) -> None:
    """Llama-3.2-1B's shape, with random weights and SmolLM2's tokenizer."""
    import torch
    import transformers

    torch.manual_seed(0)
    widths = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "head_dim": 64}
    counts = {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**widths, **counts, tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)


@dataclass(frozen=True)
class Case:
    # A name on the hub, or a function that saves a checkpoint.
    source: str | Callable[[Path], None]
    judge: Callable[[str, Path], Verdict] | None = None
    most_seconds: float = float("inf")
    most_gb: float = float("inf")
    flags: tuple[str, ...] = ()


CASES = {
    "smollm2": Case(SMOLLM2, chat, most_seconds=300, most_gb=5),
    "smollm2-80mb": Case(SMOLLM2, most_seconds=900, most_gb=8, flags=("--max-size", "80MB")),
    "whisper": Case("openai/whisper-tiny", transcript),
    "t5": Case("google-t5/t5-small", translation),
    "minilm": Case("sentence-transformers/all-MiniLM-L6-v2", embedding),
    "sst2": Case("distilbert/distilbert-base-uncased-finetuned-sst-2-english", labels),
    "resnet": Case("microsoft/resnet-50", labels),
    "llama-1b": Case(save_llama_1b, most_gb=20),
}


def exported(source: str, folder: Path, flags: tuple[str, ...]) -> tuple[dict[str, Any], float, float]:
    """The command's JSON, its CPU seconds and its peak memory in GB."""
    command = [sys.executable, "-m", "engine", "export", source, "-o", str(folder), "--format", "json", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"the export of {source} failed")
    return json.loads(output), usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def run_case(name: str, case: Case, scratch: Path) -> bool:
    source, folder = case.source, scratch / name
    if callable(save := source):
        source = str(scratch / f"{name}-checkpoint")
        measure(lambda: save(Path(source)))
    assert isinstance(source, str)
    result, seconds, peak = exported(source, folder, case.flags)
    delegates = " + ".join(str(method["delegates"]) for method in result["methods"])
    shares = " + ".join(share(method["neural_engine_share"], 1) for method in result["methods"])
    print(
        f"{name}: {seconds:.0f} CPU s, {peak:.1f} GB; {result['bytes'] / 1e6:,.0f} MB, delegates: {delegates}, "
        f"Neural Engine (predicted): {shares}, {result['snr_db']:.0f} dB",
        flush=True,
    )
    holds = seconds <= case.most_seconds and peak <= case.most_gb
    if judge := case.judge:
        agrees, answer = measure(lambda: judge(source, folder)).result
        print(f"  {'agrees' if agrees else 'DIFFERS'}: {answer}", flush=True)
        holds &= agrees
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; default: all")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="an existing folder to leave the exports in")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        held = [run_case(name, CASES[name], args.keep or Path(scratch)) for name in args.cases or CASES]
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
