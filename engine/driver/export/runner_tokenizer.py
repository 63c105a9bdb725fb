"""Makes a `tokenizer.json` with which ExecuTorch's LLM runner gives the published tokens and text, if there is one."""

from __future__ import annotations

import contextlib
import copy
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.driver.export.manifest import TOKENIZER
from engine.driver.export.tokenizer_probe import Prompt, echoed_pieces

Settings = dict[str, Any]

_TEXTS = (
    "Hello, world! It's 2024; I'D've paid $12345.60 (or 7%).",
    "  two  spaces,\n\n\ta tab \n and an end  ",
    "def f(x):\n    return x_1  # y\r\n",
    " Grüße, élève, cafe\u0301, Việt",
    "Привет, κόσμε",
    "你好。こんにちは 안녕",
    "مرحبا ١٢٣ नमस्ते ไทย",
    "\U0001f600\U0001f469\u200d\U0001f467 ½\u00a0ﬁ",
)
_TURNS = [{"role": role, "content": text} for role, text in [("user", "Hi."), ("assistant", "Yes?"), ("user", "Go on")]]
# transformers reads a file of this name in place of tokenizer.json, if tokenizer_config.json lists it.
_PUBLISHED = "tokenizer.5.0.0.json"
# Marks the start of a text while it is normalized. Unicode reserves it for such uses.
_START = "\ufdd0"
_LOAD_FAILURE = "the LLM runner cannot load this tokenizer"


@dataclass(frozen=True)
class RunnerTokenizer:
    # The runner's `num_bos` for a prompt that has no chat template.
    bos_count: int = 0
    # What replaces the published settings, if they do not serve as they are.
    rewritten: Settings | None = None
    problem: str | None = None

    def save(self, folder: Path, tokenizer: Any) -> None:
        """The folder has the published tokenizer already, and transformers must still find that one."""
        config = folder / "tokenizer_config.json"
        # transformers does not save this setting, which decides where a text gets spaces.
        settings = json.loads(config.read_bytes()) | ({"legacy": True} if getattr(tokenizer, "legacy", None) else {})
        if self.rewritten:
            (folder / TOKENIZER).rename(folder / _PUBLISHED)
            (folder / TOKENIZER).write_bytes(json.dumps(self.rewritten, ensure_ascii=False).encode())
            settings["fast_tokenizer_files"] = [_PUBLISHED]
        config.write_text(json.dumps(settings, indent=2))


def runner_tokenizer(tokenizer: Any) -> RunnerTokenizer:
    if not tokenizer.is_fast:
        return RunnerTokenizer(problem=f"the LLM runner reads a {TOKENIZER}, and this tokenizer has none")
    published = json.loads(tokenizer.backend_tokenizer.to_str())
    bos_count = int(tokenizer("a")["input_ids"] != tokenizer("a", add_special_tokens=False)["input_ids"])
    prompts = [(text, 0) for text in (*_TEXTS, *_with_special_tokens(tokenizer))] + [(_TEXTS[0], bos_count)] * bos_count
    problem = None
    for settings in _forms(published):
        if not (problem := _difference(tokenizer, settings, prompts)):
            return RunnerTokenizer(bos_count, None if settings == published else settings)
    return RunnerTokenizer(bos_count, problem=problem)


def _with_special_tokens(tokenizer: Any) -> Iterator[str]:
    if end := tokenizer.eos_token:
        yield from (f"a{end}b {end} c", f"{end}\nd")
    with contextlib.suppress(Exception):  # There may be no template, or it may want other turns.
        yield tokenizer.apply_chat_template(_TURNS, add_generation_prompt=True, tokenize=False)


def _difference(tokenizer: Any, settings: Settings, texts: list[tuple[str, int]]) -> str | None:
    """Runs the runner twice. Without a decoder, its pieces are the names of the tokens."""
    wanted = [tokenizer(text, add_special_tokens=bool(starts))["input_ids"] for text, starts in texts]
    prompts = [Prompt(*text, len(ids) + 1) for text, ids in zip(texts, wanted, strict=True)]
    if not (names := echoed_pieces(json.dumps(settings | {"decoder": None}), len(tokenizer), prompts)):
        return _LOAD_FAILURE
    for prompt, ids, got in zip(prompts, wanted, names, strict=True):
        if got != [name.encode() for name in tokenizer.convert_ids_to_tokens([*ids, 0])]:
            return f"the LLM runner splits {prompt.text[:60]!a} into other tokens than the published tokenizer does"
    if not (pieces := echoed_pieces(json.dumps(settings), len(tokenizer), prompts)):
        return _LOAD_FAILURE
    # An answer continues a text, and only a text's first word may lose its space.
    before = tokenizer("a", add_special_tokens=False)["input_ids"]
    for ids, got in zip(wanted, pieces, strict=True):
        start, whole = (tokenizer.decode(each, clean_up_tokenization_spaces=False) for each in (before, before + ids))
        if (text := b"".join(got[:-1]).decode(errors="replace")) != (want := whole.removeprefix(start)):
            return f"the LLM runner writes {text[:60]!a} for the published tokenizer's {want[:60]!a}"
    return None


def _forms(published: Settings) -> Iterator[Settings]:
    """Settings that mean the same as the published ones, in the parts that the runner has. The plainest comes first."""
    settings = copy.deepcopy(published) | {"decoder": _decoder_of_pieces(published["decoder"])}
    splitters = _parts(published["pre_tokenizer"], "pretokenizers")
    if not (spaces := next((each for each in splitters if each["type"] == "Metaspace"), None)):
        yield settings
        return
    mark, scheme = spaces["replacement"], spaces["prepend_scheme"]
    words = [_split(f"{mark}[^{mark}]*|[^{mark}]+")] * spaces["split"]
    splitters = [part for each in splitters for part in (words if each is spaces else [each])]
    normalizers = [*_parts(published["normalizer"], "normalizers"), _replace({"String": " "}, mark)]

    def form(before_start: list[Settings], first_splitters: list[Settings]) -> Settings:
        starts = [{"type": "Prepend", "prepend": _START}, *before_start, _replace({"Regex": f"{_START}{mark}?"}, mark)]
        steps = first_splitters + splitters
        return settings | {
            "normalizer": {"type": "Sequence", "normalizers": normalizers + starts * (scheme != "never")},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps} if steps else None,
        }

    if scheme != "first" or not (added := {each["content"]: each["id"] for each in published["added_tokens"]}):
        yield form([], [])
        return
    # The runner would mark the text after each added token too, so those become words that are split off later.
    names = "|".join(re.escape(name) for name in sorted(added, key=len, reverse=True))
    model = published["model"] | {"vocab": dict(published["model"]["vocab"]) | added, "ignore_merges": True}
    unmarked = [_replace({"Regex": f"{_START}(?={names})"}, "")]
    yield form(unmarked, [_split(rf"{names}|[\s\S]+?(?={names}|\z)")]) | {"added_tokens": [], "model": model}


def _decoder_of_pieces(decoder: Settings | None) -> Settings | None:
    """The runner decodes each token alone, so a step that strips the first space of a text would strip them all."""
    parts = _parts(decoder, "decoders")
    kept = [
        _replace({"String": each["replacement"]}, " ") if each["type"] == "Metaspace" else each
        for each in parts
        if each["type"] != "Strip"
    ]
    return decoder if kept == parts else {"type": "Sequence", "decoders": kept}


def _parts(step: Settings | None, key: str) -> list[Settings]:
    return [] if step is None else step.get(key, [step])


def _replace(pattern: Settings, content: str) -> Settings:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _split(regex: str) -> Settings:
    """The runner drops any text that the expression does not match."""
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
