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

from engine.terminal import share
from tools.measuring import measure

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPOKEN = "The weather is cold today, so please close the window before you leave."
REVIEWS = "A warm, funny film that I would gladly see again.", "Two hours that I will never get back."
PASSAGE = "My name is Ingrid Solberg, and I moved from Bergen to Munich to work for Siemens."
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


def spoken(folder: Path) -> Path:
    """The sentence as a phone records it: AAC in an M4A file."""
    import av

    subprocess.run(["espeak-ng", "-s", "140", "-w", wav := folder.with_suffix(".wav"), SPOKEN], check=True)
    with av.open(wav) as source, av.open(m4a := folder.with_suffix(".m4a"), "w") as target:
        stream = target.add_stream("aac", 48000, layout="mono")
        for frame in (*source.decode(audio=0), None):
            target.mux(stream.encode(frame))
    return m4a


def photographs(folder: Path) -> list[str]:
    """One of 640 by 427 pixels, and one that is cut to 320 by 427."""
    import sklearn.datasets
    from PIL import Image

    wide, flower = sklearn.datasets.load_sample_images().filenames
    Image.open(flower).crop((160, 0, 480, 427)).save(tall := folder.with_suffix(".png"))
    return [str(wide), str(tall)]


def transcript(name: str, folder: Path) -> Verdict:
    import transformers

    import engine
    from engine.driver.export.inputs import read_sound

    published, sound = transformers.pipeline("automatic-speech-recognition", name), spoken(folder)
    greedy = {"num_beams": 1} if published.model.can_generate() else {}
    want = published(read_sound(sound, 16000).numpy(), generate_kwargs=greedy)["text"]
    got = engine.run(folder, input=sound).text
    return got == want.strip(), f"{got!r} (published: {want!r})"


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
    from sentence_transformers import SentenceTransformer

    import engine

    want = SentenceTransformer(name).encode(SPOKEN, convert_to_tensor=True)
    distance = float(torch.dist(torch.tensor(engine.run(folder, SPOKEN).embedding), want))
    return distance < 0.02, f"{distance:.4f} from the published unit vector"


def image_embedding(name: str, folder: Path) -> Verdict:
    import torch
    import transformers

    import engine

    published, paths = transformers.pipeline("image-feature-extraction", name), photographs(folder)
    got = torch.tensor([engine.run(folder, input=path).embedding for path in paths])
    least = float(torch.cosine_similarity(got, torch.tensor(published(paths, pool=True))[:, 0]).min())
    return least > 0.999, f"a cosine similarity of at least {least:.5f}"


def entities(name: str, folder: Path) -> Verdict:
    import transformers

    import engine

    want = transformers.pipeline("token-classification", name, aggregation_strategy="simple")(PASSAGE)
    got = engine.run(folder, PASSAGE).entities or []
    same = [(e.label, e.start, e.end) for e in got] == [(e["entity_group"], e["start"], e["end"]) for e in want]
    error = max(abs(ours.score - theirs["score"]) for ours, theirs in zip(got, want, strict=False))
    return same and error < 0.02, f"{[(each.label, each.text) for each in got]}, scores within {error:.4f}"


def answers(name: str, folder: Path) -> Verdict:
    import transformers

    import engine

    tokenizer, same, found = transformers.AutoTokenizer.from_pretrained(name), True, []
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    for question in ("Where did Ingrid move from?", "Who does she work for?"):
        result = model(**(tokens := tokenizer(question, PASSAGE, return_tensors="pt")))
        want = tokenizer.decode(tokens.input_ids[0, result.start_logits.argmax() : result.end_logits.argmax() + 1])
        found.append(got := engine.run(folder, question, pair=PASSAGE).text)
        same &= got == want
    return same, repr(found)


def boxes(name: str, folder: Path) -> Verdict:
    """Each photograph's five best boxes, whatever their scores."""
    import transformers

    import engine

    published, pixels, scores = transformers.pipeline("object-detection", name), 0.0, 0.0
    for path in photographs(folder):
        got = engine.run(folder, input=path, threshold=0).objects or []
        for want in sorted(published(path, threshold=0), key=lambda each: -each["score"])[:5]:
            errors = [
                (max(abs(a - b) for a, b in zip(each.box, want["box"].values(), strict=True)), each.score)
                for each in got
                if each.label == want["label"]
            ]
            distance, score = min(errors, default=(float("inf"), 0.0))
            pixels, scores = max(pixels, distance), max(scores, abs(score - want["score"]))
    return pixels < 3 and scores < 0.02, f"boxes within {pixels:.1f} pixels, scores within {scores:.4f}"


def labels(name: str, folder: Path) -> Verdict:
    import transformers

    import engine

    task = json.loads((folder / "export.json").read_text())["task"]
    published, same, found = transformers.pipeline(task, name), True, []
    for given in REVIEWS if task == "text-classification" else photographs(folder):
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
    "smollm2": Case(SMOLLM2, chat, most_gb=6),
    "smollm2-80mb": Case(SMOLLM2, most_seconds=900, most_gb=8, flags=("--max-size", "80MB")),
    "whisper": Case("openai/whisper-tiny", transcript),
    "t5": Case("google-t5/t5-small", translation),
    "minilm": Case("sentence-transformers/all-MiniLM-L6-v2", embedding),
    "sst2": Case("distilbert/distilbert-base-uncased-finetuned-sst-2-english", labels),
    "resnet": Case("microsoft/resnet-50", labels),
    "ner": Case("dslim/bert-base-NER", entities),
    "squad": Case("distilbert/distilbert-base-cased-distilled-squad", answers),
    "dinov2": Case("facebook/dinov2-small", image_embedding),
    "detr": Case("facebook/detr-resnet-50", boxes),
    "wav2vec2": Case("facebook/wav2vec2-base-960h", transcript),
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
